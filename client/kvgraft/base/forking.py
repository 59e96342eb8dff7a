"""Surviving a fork. A child has none of its parent's threads, and must not use its sockets or locks."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value that each process makes for itself, when it first needs it.

    A child keeps its parent's value without using it, since freeing that could close the parent's sockets.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_process: dict[int, T] = {}

    def get(self) -> T:
        """Return this process's value. Two threads that race may both make one, and get the same."""
        process = os.getpid()
        if process not in self._by_process:
            self._by_process.setdefault(process, self._make())
        return self._by_process[process]

    def existing(self) -> T | None:
        """Return this process's value, if it has made one."""
        return self._by_process.get(os.getpid())
