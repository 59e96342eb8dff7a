"""Deposit a model's state, and graft it. Only the names in `__all__` are public."""

from kvgraft_worker.library.library import Library
from kvgraft_worker.library.problems import Problem
from kvgraft_worker.library.receipts import Score, Scores
from kvgraft_worker.library.results import Answer, Citation, Indexed, Outcome
from kvgraft_worker.library.sandbox import Rejected, Sandbox
from kvgraft_worker.library.verifiers import CommandVerifier, Verifier
from kvgraft_worker.prompt import Prompt
from kvgraft_worker.results import Generation, Prefill, Replayed
from kvgraft_worker.worker import Worker

__all__ = [
    "Answer",
    "Citation",
    "CommandVerifier",
    "Generation",
    "Indexed",
    "Library",
    "Outcome",
    "Prefill",
    "Problem",
    "Prompt",
    "Rejected",
    "Replayed",
    "Sandbox",
    "Score",
    "Scores",
    "Verifier",
    "Worker",
]
