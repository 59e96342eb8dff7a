"""Deposit a model's state, and graft it. Only the names in `__all__` are public."""

from kvgraft_worker.library.library import Library
from kvgraft_worker.library.problems import Problem
from kvgraft_worker.library.results import Answer
from kvgraft_worker.library.sandbox import Rejected, Sandbox
from kvgraft_worker.library.verifiers import CommandVerifier, Verifier
from kvgraft_worker.prompt import Prompt
from kvgraft_worker.results import Generation, Prefill, Replayed
from kvgraft_worker.worker import Worker

__all__ = [
    "Answer",
    "CommandVerifier",
    "Generation",
    "Library",
    "Prefill",
    "Problem",
    "Prompt",
    "Rejected",
    "Replayed",
    "Sandbox",
    "Verifier",
    "Worker",
]
