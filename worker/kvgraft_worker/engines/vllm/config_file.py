"""The file that `vllm serve --config` reads."""

import argparse
import io
import json
import os
import tempfile
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from kvgraft.base import text
from kvgraft.errors import InvalidInput
from kvgraft.formats.schedule import check_step
from kvgraft_worker.base import environment
from kvgraft_worker.engines.vllm import moved, options, version


def _read(config: str | os.PathLike[str]) -> dict[str, Any]:
    import yaml

    try:
        found = yaml.safe_load(text.decode(text.read_file(Path(config)), str(config), compose=False))
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidInput(f"{config} is not valid YAML: {' '.join(str(error).split()):.300}") from None
    if not isinstance(found, dict) or not all(isinstance(name, str) for name in found):
        raise InvalidInput(f"{config} must map vLLM's flags to their values, as in `tensor-parallel-size: 2`")
    return found


def parse(config: str | os.PathLike[str] | None, model: str | None) -> argparse.Namespace:
    """Read a config file with vLLM's own parser. As in `vllm serve`, a named model wins over the file's."""
    given = _read(config) if config else {}
    given |= {"model": model} if model else {}
    if not given.get("model"):
        raise InvalidInput("vLLM needs a model: give --model, or `model:` in the file for --engine-config")
    # vLLM logs to standard output, where results go.
    environment.quieten_vllm()
    version.require_supported()
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = moved.cli_args().make_arg_parser(FlexibleArgumentParser())
    said = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(said):
        clean = Path(folder, "vllm.yaml")
        clean.write_text(json.dumps(given, default=str))
        try:
            # `vllm serve` reads the file with a parser that has no flags yet, and so ignores `flag: false`.
            flags = FlexibleArgumentParser().load_config_file(str(clean))
            arguments: argparse.Namespace = parser.parse_args(flags)
        except (SystemExit, ValueError) as error:
            cause = said.getvalue().rpartition("error: ")[2].strip() or error
            raise InvalidInput(f"vLLM does not accept {config or 'this model'}: {cause!s:.300}") from None
    return arguments


def step_of(arguments: argparse.Namespace, asked: int | None) -> int:
    """Return the step to deposit with.

    The file's connector may have a step of its own, and would find nothing of another.
    """
    extra = options.given_options(arguments.kv_transfer_config)
    step = options.ConnectorOptions.parse(extra).step
    if asked not in (None, step) and "step" in extra:
        raise InvalidInput(f"the step is {asked} here, and {step} in the file's kv-transfer-config")
    return check_step(step if asked is None else asked)
