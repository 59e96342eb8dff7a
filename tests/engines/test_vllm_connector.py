"""The connector's decisions that need no running engine."""

import os
import subprocess

from tests.support import engines, servers


def test_the_connector_against_vllms_own_classes():
    """In one process, since importing vLLM takes longer than all of them."""
    script = servers.ROOT / "tests/engines/vllm_checks.py"
    environment = os.environ | engines.ENVIRONMENT
    done = subprocess.run([engines.python("vllm"), script], capture_output=True, text=True, env=environment)
    assert done.stdout.endswith(f"{script.read_text().count('def check_')} passed\n"), done.stderr[-5000:]
