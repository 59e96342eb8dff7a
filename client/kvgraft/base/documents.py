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
    name: str
    digest: Digest
    """Of the file as it is on disk."""
    text: str
    """Without blank lines at its ends."""
    ends_line: bool


def read_one(path: str, name: str, encoding: str | None) -> Document:
    if path == STANDARD_INPUT:
        name = path = "standard input"
        data = text.read_stream(sys.stdin.buffer, path)
    else:
        data = text.read_file(Path(path))
    whole = text.decode(data, path, encoding)
    ends_line = "\n" in whole[len(whole.rstrip()) :]
    return Document(os.fsencode(name).decode(errors="replace"), Digest.of(data), text.trim(whole), ends_line)


def sources(documents: Sequence[Document]) -> dict[str, str]:
    """Names and digests, for the attestation. Files of one name from two folders are both kept."""
    found: dict[str, str] = {}
    for number, document in enumerate(documents, 1):
        found[f"{document.name} ({number})" if document.name in found else document.name] = document.digest
    return found


def as_messages(documents: Sequence[Document]) -> list[dict[str, Any]]:
    return [{"role": "system", "content": "\n\n".join(document.text for document in documents)}]


def as_segments(documents: Sequence[Document]) -> list[str]:
    """Raw text goes on where the file stops, so whether it ends its last line matters."""
    return [document.text + "\n" * document.ends_line for document in documents]
