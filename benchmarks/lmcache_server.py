"""LMCache's multiprocess server on loopback, as the store that several `vllm serve` processes share.

with LmcacheServer(folder / "store", 32) as store, store.vllm(folder / "first", config) as first:
    first.complete(prompt)
"""

import json
import signal
from pathlib import Path

import urllib3

from tests.support import engines, servers

BIN = servers.ROOT / ".peers/lmcache-vllm/bin"
VLLM = [BIN / "python", "-m", "vllm.entrypoints.cli.main"]
"""The tests' vLLM, in an environment that has LMCache too."""
ENVIRONMENT = engines.ENVIRONMENT | {"LMCACHE_TRACK_USAGE": "false"}


class LmcacheServer(servers._Process):
    """It keeps state in `gigabytes` of shared memory, and begins to evict when 80% of that is used.

    `chunk` must be a multiple of vLLM's block size, which on the CPU is a multiple of 32.
    """

    quit_signal = signal.SIGTERM

    def __init__(self, folder, chunk, *flags, gigabytes=1):
        super().__init__(folder)
        self.port, http_port = servers.free_port(), servers.free_port()
        self.url, self._pool = f"http://127.0.0.1:{http_port}", f"lmcache_l1_pool_{self.port}"
        self._flags = [
            *("--host", "127.0.0.1", "--port", self.port),
            *("--http-host", "127.0.0.1", "--http-port", http_port),
            *("--chunk-size", chunk, "--l1-size-gb", gigabytes, "--eviction-policy", "LRU"),
            *("--max-workers", 4),  # It advises a thread for each client, and a restart makes a new one.
            # On the CPU, vLLM's worker does the copying. Without a named pool it would send pickles.
            *("--supported-transfer-mode", "engine_driven", "--shm-name", self._pool, "--no-l1-use-lazy"),
            *flags,
        ]

    def start(self):
        self._spawn([BIN / "lmcache", "server", *self._flags], **ENVIRONMENT)
        servers.wait_until(lambda: self.process.poll() is not None or self._healthy(), 400)
        if self.process.poll() is not None:
            raise RuntimeError(self.log.read_text()[-20_000:])

    def stop(self, how=None):
        try:
            return super().stop(how)
        finally:
            Path("/dev/shm", self._pool).unlink(missing_ok=True)  # A killed server leaves it behind.

    def _healthy(self):
        return urllib3.request("GET", f"{self.url}/healthcheck", retries=False).status == 200

    def transfer_config(self, **options):
        """`options` are the connector's, without their prefix. By default it stores no replies."""
        options = {"host": "tcp://127.0.0.1", "port": self.port, "save_decode_cache": True} | options
        return {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {f"lmcache.mp.{name}": value for name, value in options.items()},
        }

    def vllm(self, folder, config, *flags, options=None, **environment):
        """A `VllmServer` that uses this store, not yet started."""
        connector = ["--kv-transfer-config", json.dumps(self.transfer_config(**options or {}))]
        return _VllmWithLmcache(folder, config, *connector, *flags, **ENVIRONMENT | environment)


class _VllmWithLmcache(engines.VllmServer):
    def _spawn(self, command, **environment):
        super()._spawn([*VLLM, *command[1:]], **environment)
