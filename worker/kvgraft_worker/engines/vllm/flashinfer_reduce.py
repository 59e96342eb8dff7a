"""Turning off FlashInfer's all-reduce, which sums the ranks' shares in no fixed order.

A deposit never uses it, and nor does an `exact` server. Any other server may, and describes itself as if it
did not, so that it still finds those deposits.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.base import environment

OFF = "0"
_ATTRIBUTES = ("fi_ar_comm", "fi_pcie_ipc_ar_comm")
_FUSED_WITH_A_NORM = "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm"


def switches_on(config: Any) -> list[str]:
    """Return the environment variables that must be `OFF`, and are not."""
    if config.device_config.device_type != "cuda" or environment.batch_invariant():
        return []
    ranks = config.parallel_config.tensor_parallel_size
    if ranks == 1:
        return []
    from vllm import envs
    from vllm.config import PassConfig

    # It is on by default, but vLLM uses it only with the GPUs and rank counts that it has sizes for.
    is_usable = bool(PassConfig.default_fi_allreduce_fusion_max_size_mb().get(ranks))
    switches = {
        "VLLM_ALLREDUCE_USE_FLASHINFER": is_usable and envs.VLLM_ALLREDUCE_USE_FLASHINFER,
        "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": envs.VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC,
    }
    return [name for name, is_on in switches.items() if is_on]


@contextmanager
def switched_off(config: Any) -> Iterator[None]:
    """Turn it off in the processes that vLLM starts meanwhile."""
    from vllm.utils.system_utils import set_env_var

    with ExitStack() as stack:
        for name in switches_on(config):
            stack.enter_context(set_env_var(name, OFF))
        yield


def keep_off(communicator: Any) -> None:
    """Make sure that this rank does not use it, given its tensor-parallel communicator."""
    for attribute in _ATTRIBUTES:
        found = getattr(communicator, attribute, None)
        if found is not None and not getattr(found, "disabled", False):
            raise UnsupportedModel(
                "FlashInfer's all-reduce has no fixed order, and is on in one of vLLM's ranks: "
                "set VLLM_ALLREDUCE_USE_FLASHINFER=0 and VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC=0 for each"
            )
    # Models such as DeepSeek V3.2 call a fused form whatever the variables say. vLLM leaves this name None
    # where FlashInfer is not installed, and they then use the ordinary all-reduce.
    if fused := sys.modules.get(_FUSED_WITH_A_NORM):
        vars(fused)["get_fi_ar_workspace"] = None
