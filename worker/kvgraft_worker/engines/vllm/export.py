"""What a deposit plugs into vLLM, to learn which blocks a prompt was given and to read them."""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata

from kvgraft.base import canonical
from kvgraft.errors import KvgraftError
from kvgraft_worker.engines.vllm.base import PagedConnector


class ExportConnector(PagedConnector):
    """Only one request runs, so its blocks stay as they are until the next one starts."""

    def start_load_kv(self, forward_context: Any, **more: Any) -> None:
        pass

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        pass

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return KVConnectorMetadata()

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any]]:
        return False, {"blocks": list(block_ids)}


class Extension:
    """vLLM adds these methods to each rank's worker."""

    def kvgraft_describe(self) -> bytes:
        try:
            return canonical.encode(get_kv_transfer_group().describe())
        except KvgraftError as error:
            return canonical.encode(str(error))

    def kvgraft_read(self, blocks: Sequence[int]) -> bytes:
        connector = get_kv_transfer_group()
        content: bytes = connector.pages.read(blocks, connector.writer)
        return content
