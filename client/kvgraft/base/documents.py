"""A text file, and the prompt that it becomes."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvgraft.base import text
from kvgraft.base.digest import Digest

STANDARD_INPUT = "-"


@dataclass(frozen=True, slots=True)
class Document:
    """A text file that has been read and normalised."""

    name: str
    digest: Digest
    """The digest of the file as it is on disk."""
    text: str
    """Its text, without blank lines at either end."""
    ends_line: bool
    """Whether the file's last line has a line end."""


def read_one(path: str, name: str, encoding: str | None) -> Document:
    """Read a file, or standard input. `name` is what its attestation will call it."""
    if path == STANDARD_INPUT:
        path = "standard input"
        name = path
        data = text.read_stream(sys.stdin.buffer, path)
    else:
        data = text.read_file(Path(path))
    whole = text.decode(data, path, encoding)
    ends_line = "\n" in whole[len(whole.rstrip()) :]
    return Document(os.fsencode(name).decode(errors="replace"), Digest.of(data), text.trim(whole), ends_line)


def sources(documents: Sequence[Document]) -> dict[str, str]:
    """Return each file's digest by its name, for the attestation. Two files of one name are both kept."""
    found: dict[str, str] = {}
    for number, document in enumerate(documents, 1):
        name = f"{document.name} ({number})" if document.name in found else document.name
        found[name] = document.digest
    return found


def as_messages(documents: Sequence[Document]) -> list[dict[str, Any]]:
    """Make one system message of the documents."""
    return [{"role": "system", "content": "\n\n".join(document.text for document in documents)}]


def as_segments(documents: Sequence[Document]) -> list[str]:
    """Make a raw segment of each document. A prompt goes on where it stops, so its last line end counts."""
    return [f"{document.text}\n" if document.ends_line else document.text for document in documents]
