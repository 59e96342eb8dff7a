"""The module that `kv_connector_module_path` can name. This path is public."""

from kvgraft_worker.engines.vllm import plugin, version

version.require_supported()  # First, since another vLLM may lack what the connector imports.
plugin.register()  # VLLM_PLUGINS may have left the plugin out.

from kvgraft_worker.engines.vllm.grafting.connector import KvgraftConnector  # noqa: E402

__all__ = ["KvgraftConnector"]
