"""Deposit a model's state, and graft it. Only the names in `__all__`, here and in `library`, are public."""

from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.base.results import Generation, Prefill, Replayed
from kvgraft_worker.engines.llama import is_gguf
from kvgraft_worker.library import Library
from kvgraft_worker.worker import Worker

__all__ = ["Generation", "Library", "Prefill", "Prompt", "Replayed", "Worker", "is_gguf"]
