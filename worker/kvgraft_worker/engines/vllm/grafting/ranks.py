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


def prepare_all(engine: Any) -> list[identity.Rank]:
    """Have each rank describe itself, and then start its half of the connector."""
    by_number = dict(engine.model_executor.collective_rpc(_describe_one))
    described = [by_number[number] for number in sorted(by_number)]
    engine.model_executor.collective_rpc(_prepare_one, args=(described,))
    return described


def calling_engine() -> Any:
    """vLLM's engine, which is calling the connector. vLLM gives a connector no other way to it."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if hasattr(caller, "model_executor"):
            return caller
        frame = frame.f_back
    raise UnsupportedModel("kvgraft cannot find this vLLM's ranks, and so cannot tell which model they hold")


def _own_connector() -> Any:
    outermost = get_kv_transfer_group()
    connectors = getattr(outermost, "sub_connectors", [outermost])
    [ours] = (each for each in connectors if isinstance(each, PagedConnector))
    return ours


def _describe_one(wrapper: Any) -> tuple[int, identity.Rank]:
    """Runs on a rank, where vLLM passes its wrapper around the worker."""
    ours = _own_connector()
    return ours.rank, ours.describe(wrapper.worker)


def _prepare_one(wrapper: Any, described: list[identity.Rank]) -> None:
    _own_connector().prepare(wrapper.worker, described)
