"""Depositing a model whose experts are spread over data-parallel replicas.

The first replica computes the prompt. The others only lend it their experts, and to do so they run a dummy
batch beside each of its steps. That batch shares the experts' matrix products, so it must never vary.
"""

import argparse
import asyncio
import secrets
import threading
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

import torch

from kvgraft.errors import UnsupportedModel
from kvgraft.formats.fingerprint import Value

T = TypeVar("T")


def replicas(arguments: argparse.Namespace) -> int:
    """Return how many replicas a deposit runs. Without expert parallelism, that is always one."""
    return arguments.data_parallel_size if arguments.enable_expert_parallel else 1


def engine_arguments(count: int) -> dict[str, Any]:
    """Return vLLM's arguments for running this many replicas here, with each expert in a fixed place."""
    from vllm.config import EPLBConfig

    on_this_machine = {
        "data_parallel_size": count,
        "data_parallel_size_local": None,
        "data_parallel_rank": None,
        "data_parallel_start_rank": None,
        "data_parallel_external_lb": False,
        "data_parallel_hybrid_lb": False,
        "data_parallel_multi_port_external_lb": False,
        "enable_fault_tolerance": False,
    }
    if count == 1:
        return on_this_machine
    return on_this_machine | {
        "data_parallel_address": None,
        "data_parallel_backend": "mp",
        "enable_elastic_ep": False,
        "enable_eplb": False,
        "eplb_config": EPLBConfig(),
        "enable_dbo": False,
        "ubatch_size": 0,
    }


def require_one_machine(config: Any) -> None:
    from vllm.platforms import current_platform

    parallel = config.parallel_config
    needed = parallel.world_size_across_dp
    lacks_devices = config.device_config.device_type == "cuda" and current_platform.device_count() < needed
    if parallel.nnodes > 1 or lacks_devices:
        raise UnsupportedModel(
            f"with data and expert parallelism, a deposit needs all {needed} of vLLM's ranks on this machine"
        )


def fields(config: Any) -> dict[str, Value]:
    """Return the fingerprint's fields for how the experts are spread, if they are."""
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1 or not parallel.enable_expert_parallel:
        return {}
    return {
        "data_parallel": parallel.data_parallel_size,
        "all_to_all": str(parallel.all2all_backend),
        "expert_placement": str(parallel.expert_placement_strategy),
        "dummy_batch_tokens": 1 + config.num_speculative_tokens,
    }


def can_exchange_rows() -> bool:
    """Whether this rank can gather batches of different lengths. vLLM's CPU build starts without that."""
    from vllm.distributed import get_dp_group
    from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

    return type(get_dp_group().device_communicator).all_gatherv is not DeviceCommunicatorBase.all_gatherv


def zero_dummy_batches(config: Any) -> None:
    """On a rank of an idle replica, give the experts only zeros.

    A dummy batch skips attention, so its rows may be uninitialised memory, which would choose their experts.
    """
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    def zeroed(value: object) -> object:
        return torch.zeros_like(value) if isinstance(value, torch.Tensor) else value

    def zero_inputs(layer: object, positional: tuple[object, ...], named: dict[str, object]) -> Any:
        return tuple(map(zeroed, positional)), {name: zeroed(value) for name, value in named.items()}

    if config.parallel_config.data_parallel_rank:
        for layer in config.compilation_config.static_forward_context.values():
            if isinstance(layer, MoERunner):
                layer.register_forward_pre_hook(zero_inputs, with_kwargs=True)


def _stop(engine: Any, loop: asyncio.AbstractEventLoop) -> None:
    engine.shutdown()
    loop.call_soon_threadsafe(loop.stop)


class Replicas:
    """What a depositor needs of vLLM's `LLM`, which cannot run several replicas.

    `llm_engine` is the asynchronous engine of `vllm serve`, which can. It lives on `_loop`'s own thread.
    """

    def __init__(self, config: Any) -> None:
        from vllm.v1.engine.async_llm import AsyncLLM

        class Engine(AsyncLLM):
            def __del__(self) -> None:
                """`_stop` has done this. vLLM's own would fail while Python exits."""

        # Before the thread exists, since vLLM may fork here.
        self.llm_engine = Engine.from_vllm_config(config, disable_log_stats=True)
        self.model_config = self.llm_engine.model_config
        self.renderer = self.llm_engine.renderer
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="kvgraft-vllm", daemon=True).start()
        weakref.finalize(self, _stop, self.llm_engine, self._loop)
        if not all(self.collective_rpc("kvgraft_can_exchange_rows")):
            raise UnsupportedModel("this build of vLLM cannot run data and expert parallelism together")
        self.collective_rpc("kvgraft_zero_dummy_batches")

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def collective_rpc(self, method: str, args: tuple[object, ...] = ()) -> Any:
        """Call a method on every rank of every replica, and return the first replica's replies."""
        return self._wait_for(self.llm_engine.collective_rpc(method, args=args))

    def generate(self, prompt: object, sampling: object, *, use_tqdm: bool) -> list[Any]:
        async def last_output() -> list[Any]:
            outputs = self.llm_engine.generate(prompt, sampling, secrets.token_hex(8), data_parallel_rank=0)
            return [output async for output in outputs][-1:]

        return self._wait_for(last_output())
