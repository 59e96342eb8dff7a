"""The verified library: solutions that are checked before they are stored, and corpora cut into pages."""

from kvgraft_worker.library.library import Library
from kvgraft_worker.library.matching.alignment import Slot
from kvgraft_worker.library.problems import Problem
from kvgraft_worker.library.programs.sandbox import Rejected, Sandbox
from kvgraft_worker.library.programs.verifiers import CommandVerifier, Verifier
from kvgraft_worker.library.results import (
    Answer,
    CheckedAnswer,
    Citation,
    Indexed,
    Outcome,
    StoredEntry,
    StoredFile,
)
from kvgraft_worker.library.scoring.receipts import Score, Scores

__all__ = [
    "Answer",
    "CheckedAnswer",
    "Citation",
    "CommandVerifier",
    "Indexed",
    "Library",
    "Outcome",
    "Problem",
    "Rejected",
    "Sandbox",
    "Score",
    "Scores",
    "Slot",
    "StoredEntry",
    "StoredFile",
    "Verifier",
]
