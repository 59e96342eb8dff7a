"""What a library stores beside state: its index, the shelves of pages that the index lists, and notes.

All are signed `data` artifacts. See docs/format.md.
"""

import json
from collections.abc import Container, Iterator
from typing import Any

from kvgraft.base import canonical
from kvgraft.base.canonical import Record
from kvgraft.base.digest import Digest
from kvgraft.formats import library_tags
from kvgraft_worker.library.problems import Problem

FORMAT = 1
SECTIONS_FORMAT = 2
"""The format of a shelf whose pages name their sections."""
INDEX_TYPE = "application/vnd.kvgraft.library.index+json"
SHELF_TYPE = "application/vnd.kvgraft.library.shelf+json"
CORRECTIONS_TYPE = "application/vnd.kvgraft.library.corrections+json"
ORIGINS_TYPE = "application/vnd.kvgraft.library.origins+json"

MOST_ENTRIES = 10_000
MOST_CORRECTIONS = 10_000
MOST_FILES = 100_000
SHELF_PAGES = 128


def entry_id(question: str) -> str:
    return Digest.of(" ".join(question.split()).encode()).hex[:12]


class LibraryEntry(Record, frozen=True):
    """A question with a verified program, its arguments and its answer."""

    question: str
    program: str
    arguments: str
    """A JSON list, as text: canonical JSON has no floats."""
    answer: str
    examples: str
    """A JSON list of arguments and answers, likewise."""
    verifiers: tuple[str, ...]
    transfers: bool
    """Whether the program may answer the same question with other values."""
    author: str
    """The model that wrote the program, if one did."""
    vectors: tuple[bytes, ...]

    @property
    def id(self) -> str:
        return entry_id(self.question)

    @property
    def values(self) -> list[Any]:
        return list(json.loads(self.arguments))

    @property
    def is_general(self) -> bool:
        """Whether the program may be right for other values. One right answer by a model does not show it."""
        return not self.author or any(given != self.values for given, _ in json.loads(self.examples))

    @property
    def problem(self) -> Problem:
        examples = tuple((tuple(arguments), answer) for arguments, answer in json.loads(self.examples))
        return Problem(self.question, self.program, tuple(self.values), self.answer, examples)

    def digests(self) -> dict[str, Digest]:
        """Return the digests that a verification attestation signs."""
        texts = {"question": self.question, "program": self.program, "arguments": self.arguments}
        return {name: Digest.of(text.encode()) for name, text in (texts | {"output": self.answer}).items()}

    @property
    def tag(self) -> str:
        return library_tags.entry_tag(Digest.of(canonical.encode([self.digests(), self.verifiers])))


class Page(Record, frozen=True, omit_defaults=True):
    """A piece of a file, with its place there and its embeddings."""

    text: str
    first_line: int
    last_line: int
    vectors: tuple[bytes, ...]
    section: str = ""


class Shelf(Record, frozen=True):
    """A run of one file's pages. Asking reads one shelf, however large the corpus."""

    format: int
    library: str
    file: str
    pages: tuple[Page, ...]


class File(Record, frozen=True):
    """An indexed file, with the digests of the shelves that hold its pages."""

    digest: Digest
    """The digest of its text."""
    page_size: int
    pages: int
    shelves: tuple[Digest, ...]


class Wording(Record, frozen=True):
    """A caller's word that a question is an entry's, with these arguments."""

    entry: str
    question: str
    arguments: str
    program: Digest
    """The correction counts only while the entry has this program."""

    @property
    def values(self) -> list[Any]:
        return list(json.loads(self.arguments))


class NearMiss(Record, frozen=True):
    """A caller's word that a question is not an entry's, however alike they look."""

    entry: str
    question: str


class Corrections(Record, frozen=True):
    """All that callers have said of which questions ask for which entries."""

    format: int = FORMAT
    wordings: tuple[Wording, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()

    def without(self, entries: Container[str]) -> "Corrections":
        wordings = tuple(each for each in self.wordings if each.entry not in entries)
        return Corrections(
            FORMAT, wordings, tuple(each for each in self.near_misses if each.entry not in entries)
        )


class Origins(Record, frozen=True):
    """The path from which each file was read."""

    format: int = FORMAT
    paths: dict[str, str] = {}  # noqa: RUF012


class EmbedderId(Record, frozen=True):
    """The embedder that made a library's vectors."""

    name: str
    revision: str
    digest: Digest


class Index(Record, frozen=True):
    """A library's root record: its embedder, its entries by id, and its files by name."""

    format: int
    embedder: EmbedderId
    entries: dict[str, LibraryEntry]
    files: dict[str, File]

    def shelves(self) -> Iterator[Digest]:
        return (digest for file in self.files.values() for digest in file.shelves)
