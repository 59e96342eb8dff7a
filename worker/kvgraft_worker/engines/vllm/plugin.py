"""What vLLM runs in each of its processes, so that it knows the connector by name."""

from functools import cache

from kvgraft_worker.engines.vllm.options import CONNECTOR


@cache
def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector(CONNECTOR, "kvgraft_worker.vllm.connector", CONNECTOR)
