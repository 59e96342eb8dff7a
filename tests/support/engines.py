"""Each engine's own environment, and a real `vllm serve` on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import urllib3

from tests.support import preloaded, servers
from tests.support.servers import ROOT

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Each process takes several seconds to import vLLM.
}
ALL_PROCESSES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
"""vLLM's default: its scheduler and each of its ranks have a process of their own."""
ANOTHER_MACHINE = {
    "OMP_NUM_THREADS": "2",
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "TORCHDYNAMO_DISABLE": "1",  # torch cannot compile for that capability.
}
PARTNER = {"PYTHONPATH": str(ROOT / "tests/engines")}
"""Lets vLLM import the connector that `beside_a_partner` names."""
_FOLDERS = {"vllm": "vllm", "llama.cpp": "llamacpp", "oldest": "oldest"}


def python(engine):
    if engine in ("transformers", "numpy"):
        return sys.executable
    path = ROOT / ".engines" / _FOLDERS[engine] / "bin/python"
    if not path.exists():
        servers.unavailable(f"{engine} is not installed: run `make test-engines`")
    return str(path)


def default_transfer_config(**options):
    return {
        "kv_connector": "KvgraftConnector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": options,
    }


def transfer_config(**options):
    """Unless a test asks otherwise, the first stored prefix that it meets is grafted, however slowly."""
    return default_transfer_config(**{"decline_slow_loads": False, "self_check": False} | options)


def beside_a_partner(ours):
    partner = {
        "kv_connector": "PartnerConnector",
        "kv_connector_module_path": "partner",
        "kv_role": "kv_both",
    }
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"connectors": [ours, partner]},
    }


def pinned(step):
    return {
        "max-num-batched-tokens": step,
        "max-num-seqs": 1,
        "enforce-eager": True,
        "enable-prefix-caching": False,
    }


@cache
def _preloaded_vllm():
    modules = [
        "alembic.command",
        "kvgraft_registry.embedded",
        "kvgraft_worker.engines.torch.tokenizer",
        "kvgraft_worker.engines.vllm.engine",
        "vllm.entrypoints.launchers.api_server.entry",
        "vllm.entrypoints.llm",
        "vllm.v1.worker.cpu_worker",
    ]
    return preloaded.Interpreter(python("vllm"), modules, **ENVIRONMENT)


def _start_driver(engine, job, environment, **options):
    """Start a job's process, as a fork where that hides nothing, since vLLM is slow to import.

    A graft gets an ordinary process, so that it shares no hash seed or address with the depositor.
    """
    arguments = [ROOT / "tests/engines/driver.py", json.dumps({"engine": engine, **job})]
    variables = os.environ | ENVIRONMENT | {name: str(value) for name, value in environment.items()}
    if engine == "vllm" and job["do"] != "graft" and not environment:
        return _preloaded_vllm().popen(arguments, env=variables, **options)
    return subprocess.Popen([python(engine), *arguments], env=variables, **options)


def drive(engine, job, **environment):
    """Run a job of tests/engines/driver.py in a new process of the engine's environment."""
    with tempfile.TemporaryFile("w+") as said:
        # A file, and a group of its own: an engine's processes may outlive the driver and hold a pipe.
        driver = _start_driver(
            engine,
            job,
            environment,
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=said,
            start_new_session=True,
        )
        with suppress(subprocess.TimeoutExpired):
            driver.wait(400)
        _end_group(driver)
        said.seek(0)
        text = said.read()
    found = re.search(r"(?m)^RESULT (.*)$", text)
    assert found and driver.returncode == 0, text.partition("nanobind: leaked")[0][-8000:]
    return json.loads(found[1])


def _end_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(preloaded.pid_of(leader), signal.SIGKILL)
    leader.wait()


class VllmServer(servers._Process):
    quit_signal = signal.SIGTERM

    def __init__(self, folder, config, *flags, **environment):
        super().__init__(folder, ["setsid"])
        self.port, self._flags, self._environment = servers.free_port(), flags, environment
        self.config = self.folder / "vllm.yaml"
        self.config.write_text(json.dumps(config))
        self.url, self._http = (
            f"http://127.0.0.1:{self.port}",
            urllib3.PoolManager(retries=False, timeout=60, maxsize=16),
        )

    def start(self):
        program = Path(python("vllm")).with_name("vllm")
        address = ["--host", "127.0.0.1", "--port", self.port]
        self._spawn(
            [program, "serve", "--config", self.config, *address, *self._flags],
            **ENVIRONMENT | self._environment,
        )
        servers.wait_until(lambda: self.process.poll() is not None or self._get("/health").status == 200, 400)
        if self.process.poll() is not None:
            raise RuntimeError(self.log.read_text()[-20_000:])

    def stop(self, how=None):
        try:
            return super().stop(how)
        finally:
            _end_group(self.process)

    def _get(self, path):
        return self._http.request("GET", self.url + path)

    def post(self, path, **body):
        reply = self._http.request("POST", self.url + path, json=body, timeout=600)
        assert reply.status == 200, reply.data
        return reply.json() if reply.data.startswith(b"{") else {}

    def complete(self, prompt, **options):
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0} | options
        reply = self._http.request(
            "POST",
            f"{self.url}/v1/completions",
            json=body,
            timeout=600,
            preload_content=not body.get("stream"),
        )
        assert reply.status == 200, reply.data
        return reply if body.get("stream") else reply.json()

    def counts(self):
        """The connector's counters that are not zero, as `name` or `name:reason`."""
        found = {}
        for name, labels, value in re.findall(
            r"(?m)^vllm:kvgraft_(\w+)_total\{(.*)\} (.*)$", self._get("/metrics").data.decode()
        ):
            reason = re.search(r'reason="(.*?)"', labels)
            found[f"{name}:{reason[1]}" if reason else name] = int(float(value))
        return {name: count for name, count in found.items() if count}
