"""What the groups of calls share."""

import secrets
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from kvgraft.base import limits
from kvgraft.rpc.service import Service

T = TypeVar("T")


class CallGroup:
    """Some of a registry's calls, made through one service."""

    def __init__(self, service: Service) -> None:
        self._service = service


def new_id() -> str:
    """Name a request or a session, so that the registry knows it when it arrives twice."""
    return secrets.token_hex(16)


def batches(items: Sequence[T], size: int = limits.BATCH) -> Iterator[Sequence[T]]:
    """Cut a list into runs that each fit in one call."""
    return (items[start : start + size] for start in range(0, len(items), size))


def moment(seconds: float) -> datetime:
    """Convert one of the registry's times, which are seconds since 1970."""
    return datetime.fromtimestamp(seconds, UTC)
