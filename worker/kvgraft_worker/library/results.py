"""What a library returns."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from kvgraft_worker.library.matching.alignment import Slot
from kvgraft_worker.library.problems import Problem

Mode: TypeAlias = Literal["recurrence", "transfer", "matched", "adapted", "page", "unverified"]


@dataclass(frozen=True, slots=True)
class Citation:
    """The page that an answer was read from, and its place in its file."""

    file: str
    first_line: int
    last_line: int
    text: str = field(repr=False)
    section: str | None = None
    """A PDF's `page 3`, or a heading of HTML or Word. Their lines count in the text that was taken out."""

    def __str__(self) -> str:
        if self.section:
            return f"{self.file}, {self.section}"
        return f"{self.file}:{self.first_line}-{self.last_line}"


@dataclass(frozen=True, slots=True)
class Answer:
    """A library's answer to a question, with how it was found and what it cost."""

    answer: str
    mode: Mode
    entry: str | None
    """The entry's id, or a page's file and lines."""
    citation: Citation | None
    reason: str | None
    """Why it is not verified. A match by meaning and a page never are, and have none."""
    decode_tokens: int
    tokens_grafted: int
    tokens_computed: int
    """Like the two before, summed over every attempt."""
    seconds_to_first_token: float
    """From the routed prompt, as are the next three, in the attempt that gave the answer."""
    artifact: str | None
    prompt_sha256: str
    logits_sha256: str
    """Empty if no model ran, as is `prompt_sha256`. `artifact` is then the entry's."""
    confidence: float | None = None
    """For `matched`: how sure the judge is that the entry asks the same thing."""
    alignment: tuple[Slot, ...] = ()
    """For `matched`: where the question gives each argument."""
    receipt: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    """If a program gave the answer: JSON for `Library.check_answer`."""
    accepted: bool = False
    """For `adapted`: whether your verifiers passed it. `entry` is then new, and otherwise the example."""
    date: str | None = None
    """The date that the model was told, if it ran and its chat template states one."""

    @property
    def verified(self) -> bool:
        """Whether the question is proved to be a checked program's, with evidence for these values."""
        return (self.mode in ("recurrence", "transfer") and self.reason is None) or self.accepted


@dataclass(frozen=True, slots=True)
class CheckedAnswer:
    """What an answer's receipt shows."""

    question: str
    answer: str
    mode: Mode
    entry: str | None
    """The id of the entry whose program gave it."""
    verified: bool
    trusted: bool
    """Whether keys that this home trusts vouch for it. Anyone can make a receipt that is not trusted."""
    signer: str | None
    """The key that signed the receipt. None for one from before receipts were signed."""
    verifier: str | None
    """The key that verified the entry."""
    unchecked: tuple[str, ...]
    """What an unsigned receipt cannot show."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one problem or entry."""

    status: Literal["added", "unchanged", "rejected", "unsolved", "passed", "withdrawn", "unchecked"]
    entry: str | None = None
    line: int | None = None
    reason: str | None = None
    decode_tokens: int = 0

    @property
    def ok(self) -> bool:
        return self.status in ("added", "unchanged", "passed")


@dataclass(slots=True)
class Indexed:
    """What indexing read and computed, and which files it left out."""

    files: int = 0
    pages: int = 0
    pages_computed: int = 0
    tokens_computed: int = 0
    removed: list[str] = field(default_factory=list)
    """Files that are no longer in their folder."""
    skipped: list[str] = field(default_factory=list)
    """For each file that could not be read, a sentence that names it."""
    erased: list[str] = field(default_factory=list)
    """A sentence for each file that was refused, because it has text that was erased."""
    incomplete: list[str] = field(default_factory=list)
    """A sentence for each file that was indexed in part. It says what is left out or may be wrong."""


@dataclass(frozen=True, slots=True)
class StoredEntry:
    """A verified solution in a library."""

    id: str
    problem: Problem
    transfers: bool
    """Whether its program may answer the same question with other values."""
    verifiers: tuple[str, ...]
    author: str | None
    """The model that wrote the program, if one did."""


@dataclass(frozen=True, slots=True)
class StoredFile:
    """An indexed file in a library."""

    name: str
    pages: int
    digest: str
