"""What a library stores beside state: its index, and the shelves of pages that the index lists.

Both are signed `data` artifacts. See docs/format.md.
"""

import json
from collections.abc import Iterator
from typing import Any

from kvgraft.base import canonical
from kvgraft.base.canonical import Record
from kvgraft.base.digest import Digest
from kvgraft_worker.library.problems import Problem

FORMAT = 1
INDEX_TYPE = "application/vnd.kvgraft.library.index+json"
SHELF_TYPE = "application/vnd.kvgraft.library.shelf+json"

MOST_ENTRIES = 10_000
MOST_FILES = 100_000
SHELF_PAGES = 128


def _tag(kind: str, digest: Digest) -> str:
    return f"{kind}-{digest.hex[:32]}"


def entry_id(question: str) -> str:
    return Digest.of(" ".join(question.split()).encode()).hex[:12]


class Entry(Record, frozen=True):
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
    def problem(self) -> Problem:
        examples = tuple((tuple(arguments), answer) for arguments, answer in json.loads(self.examples))
        return Problem(self.question, self.program, tuple(self.values), self.answer, examples)

    def digests(self) -> dict[str, Digest]:
        """What a verification attestation signs."""
        texts = {"question": self.question, "program": self.program, "arguments": self.arguments}
        return {name: Digest.of(text.encode()) for name, text in (texts | {"output": self.answer}).items()}

    @property
    def tag(self) -> str:
        return _tag("entry", Digest.of(canonical.encode([self.digests(), self.verifiers])))


class Page(Record, frozen=True):
    text: str
    first_line: int
    last_line: int
    vectors: tuple[bytes, ...]


def page_tag(text: str) -> str:
    """By its text alone, so that a page which only moves is not computed again."""
    return _tag("page", Digest.of(text.encode()))


class Shelf(Record, frozen=True):
    """A run of one file's pages. Asking reads one shelf, however large the corpus."""

    format: int
    library: str
    file: str
    pages: tuple[Page, ...]


def shelf_tag(digest: Digest) -> str:
    return _tag("shelf", digest)


class File(Record, frozen=True):
    digest: Digest
    """Of its text."""
    page_size: int
    pages: int
    shelves: tuple[Digest, ...]


class EmbedderId(Record, frozen=True):
    name: str
    revision: str
    digest: Digest


class Index(Record, frozen=True):
    format: int
    embedder: EmbedderId
    entries: dict[str, Entry]
    files: dict[str, File]

    def shelves(self) -> Iterator[Digest]:
        return (digest for file in self.files.values() for digest in file.shelves)
