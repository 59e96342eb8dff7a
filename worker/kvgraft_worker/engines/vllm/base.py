"""What the serving connector and the depositing one share."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

from kvgraft_worker.engines.torch.device import open_device
from kvgraft_worker.engines.torch.device_writer import DeviceWriter
from kvgraft_worker.engines.vllm import (
    cpu_warm_up,
    draft_layers,
    flashinfer_reduce,
    groups,
    identity,
    options,
    pages,
    settings,
)


class PagedConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one for its scheduler, and one for each rank. It has no work by layer."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.options = options.ConnectorOptions.parse(
            vllm_config.kv_transfer_config.kv_connector_extra_config
        )
        settings.require_supported_config(vllm_config)
        block_sizes = (group.block_size for group in groups.of(kv_cache_config))
        groups.require_whole_blocks(self.options.step, math.lcm(*block_sizes))

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        self._caches = dict(kv_caches)
        tensor_parallel = get_tp_group()
        self.rank: int = (
            get_pp_group().rank_in_group * tensor_parallel.world_size + tensor_parallel.rank_in_group
        )

    def describe(self, worker: Any) -> identity.Rank:
        """Get this rank ready and describe it, given vLLM's worker in its process."""
        cpu_warm_up.finish(self._vllm_config, worker)
        drafts = draft_layers.names(self._vllm_config, worker)
        self.pages = pages.of_groups(self._caches, self._kv_cache_config, drafts)
        device = self.pages[0].device
        # vLLM has taken the device's memory, and its own prefix cache keeps what is hot there.
        self.writer = DeviceWriter({device: open_device(device)}, budget=0)
        communicator = get_tp_group().device_communicator
        if self.options.exact:
            flashinfer_reduce.keep_off(communicator)
        return identity.describe(self._vllm_config, worker, self.pages, self.rank, communicator)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return False, None

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *arguments: Any, **more: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
