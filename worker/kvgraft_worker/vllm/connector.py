"""The module that `kv_connector_module_path` names. This path is public."""

from kvgraft_worker.engines.vllm.grafting.connector import KvgraftConnector

__all__ = ["KvgraftConnector"]
