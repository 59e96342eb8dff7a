"""Deposit a model's state, and graft it. Only the names in `__all__` are public."""

from kvgraft_worker.prompt import Prompt
from kvgraft_worker.results import Generation, Prefill, Replayed
from kvgraft_worker.worker import Worker

__all__ = ["Generation", "Prefill", "Prompt", "Replayed", "Worker"]
