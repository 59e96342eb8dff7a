"""How the scheduler's connector learns what each rank is.

vLLM's handshake for connectors carries only one connector's part, so beside NIXL one of the two would get the
other's. kvgraft leaves that handshake to its partner, and asks the ranks itself.
"""

import inspect
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.engines.vllm import identity
from kvgraft_worker.engines.vllm.base import PagedConnector


def describe_all() -> list[identity.Rank]:
    described = dict(_calling_engine().model_executor.collective_rpc(_describe_one))
    return [described[number] for number in sorted(described)]


def _calling_engine() -> Any:
    """vLLM's engine, which is calling the connector. vLLM gives a connector no other way to it."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if hasattr(caller, "model_executor"):
            return caller
        frame = frame.f_back
    raise UnsupportedModel("kvgraft cannot find this vLLM's ranks, and so cannot tell which model they hold")


def _describe_one(wrapper: Any) -> tuple[int, identity.Rank]:
    """Runs on a rank, where vLLM passes its wrapper around the worker."""
    outermost = get_kv_transfer_group()
    connectors = getattr(outermost, "sub_connectors", [outermost])
    [ours] = (each for each in connectors if isinstance(each, PagedConnector))
    return ours.rank, ours.describe(wrapper.worker)
