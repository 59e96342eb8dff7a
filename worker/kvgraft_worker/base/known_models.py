"""The models that this machine has loaded, so that a search finds their tokenizers without being told.

A deposit names a local model only by its last part, since a path means nothing to a colleague.
"""

import os
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection
from kvgraft.errors import StorageError
from kvgraft_worker.base.prompt import Tokenizer

_in_use: WeakKeyDictionary[Connection, WeakKeyDictionary[Tokenizer, str]] = WeakKeyDictionary()


def note_tokenizer(connection: Connection, tokenizer: Tokenizer | None, model: str) -> None:
    """Remember a worker's tokenizer, for as long as it and the connection live."""
    if tokenizer is not None:
        _in_use.setdefault(connection, WeakKeyDictionary())[tokenizer] = model


def tokenizers(connection: Connection) -> dict[Tokenizer, str]:
    """Return the tokenizers of the workers on a connection, each with its model's name."""
    return dict(_in_use.get(connection, {}))


def _folder(home: Home, name: str) -> Path:
    return home.path / "models" / Digest.of(name.encode(errors="replace")).hex[:16]


def note_path(home: Home, model: str | os.PathLike[str]) -> None:
    """Remember where a local model is. A hub's name is ignored, and so is a home that cannot be written."""
    with suppress(OSError, StorageError):
        path = files.expanded(model).resolve(strict=True)
        spelled = os.fsencode(path)
        for name in {path.name, Path(model).name}:
            note = _folder(home, os.fsencode(name).decode(errors="replace")) / Digest.of(spelled).hex[:16]
            if not note.exists():
                files.write(note, spelled, durable=False)


def paths(home: Home, name: str) -> list[str]:
    """Where this home has loaded a model of this name, if it is still there."""
    notes = sorted(_folder(home, name).glob("[0-9a-f]*"))
    found = [os.fsdecode(files.read(note) or b"") for note in notes]
    return [path for path in found if path and Path(path).exists()]
