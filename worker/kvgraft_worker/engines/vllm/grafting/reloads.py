"""Noticing that a rank's weights were replaced while it served. vLLM does not tell a connector."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def watch(worker_class: Any, before: Callable[[], None]) -> None:
    """Have vLLM's worker call `before` whenever it is about to reload its weights."""
    reload = worker_class.reload_weights

    @wraps(reload)
    def telling(*arguments: Any, **more: Any) -> Any:
        before()
        return reload(*arguments, **more)

    worker_class.reload_weights = telling
