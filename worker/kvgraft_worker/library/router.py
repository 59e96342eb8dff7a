"""Finding the entries and the page that a question is nearest to, by embeddings and by BM25.

The search structures are derived from the signed index, and kept on disk so that memory does not grow with
the corpus. They only propose: the text that reaches a model is always read from what is signed.
"""

import math
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from kvgraft import canonical, files
from kvgraft.digest import Digest
from kvgraft.errors import StorageError
from kvgraft_worker.library.index import Index, Shelf

_Items = Sequence[tuple[str, Sequence[bytes]]]

_SCHEMA = """
CREATE TABLE IF NOT EXISTS shelves (
    id INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT UNIQUE, kind TEXT, owners BLOB, vectors BLOB);
CREATE VIRTUAL TABLE IF NOT EXISTS pages USING fts5(text, tokenize='porter unicode61');
CREATE VIRTUAL TABLE IF NOT EXISTS entries USING fts5(text, tokenize='porter unicode61');
PRAGMA synchronous = OFF;
"""
# A text's row is its shelf's id, and then its place on the shelf.
_PLACE_BITS = 20
_CANDIDATES = 32
_MOST_WORDS = 64
_STOP_WORDS = (
    "a about an and are as at be by can did do does for from had has have how i if in is it its me my of on "
    "or s that the their there this to was we were what when where which who whom whose why will with you"
)
_LEXICAL_WEIGHT = 0.7


@dataclass(frozen=True, slots=True)
class Candidate:
    shelf: Digest
    place: int
    cosine: float
    coverage: float
    """The share of the question's words that it has, each weighted by its rarity."""


class Router:
    def __init__(self, folder: Path, read_shelf: Callable[[Digest], Shelf]) -> None:
        self._path = folder / "routes.db"
        self._read_shelf = read_shelf
        self._entries: tuple[Index, Digest] | None = None

    def nearest(self, index: Index, question: str, vector: bytes, kind: str) -> list[Candidate]:
        """Best first. `kind` is `entries`, where a place counts in the index's order, or `pages`."""
        files.make_folder(self._path.parent)
        with FileLock(self._path.with_suffix(".lock"), mode=0o600):
            for last in (False, True):
                try:
                    with closing(sqlite3.connect(self._path)) as db:
                        db.executescript(_SCHEMA)
                        self._sync(db, index, kind)
                        return _search(db, kind, question, vector)
                except (sqlite3.Error, ValueError, LookupError) as error:
                    if last:
                        raise StorageError(f"cannot search {self._path}: {error}") from None
                    self._path.unlink(missing_ok=True)
        raise AssertionError

    def _entries_digest(self, index: Index) -> Digest:
        if not self._entries or self._entries[0] is not index:
            self._entries = index, Digest.of(canonical.encode([index.embedder, list(index.entries)]))
        return self._entries[1]

    def _sync(self, db: sqlite3.Connection, index: Index, kind: str) -> None:
        wanted = set(index.shelves()) if kind == "pages" else {self._entries_digest(index)}
        held = dict(db.execute("SELECT digest, id FROM shelves WHERE kind = ?", (kind,)))
        for digest in held.keys() - wanted:
            first = held[digest] << _PLACE_BITS
            with db:
                db.execute("DELETE FROM shelves WHERE id = ?", (held[digest],))
                db.execute(
                    f"DELETE FROM {kind} WHERE rowid >= ? AND rowid < ?", (first, first + (1 << _PLACE_BITS))
                )
        for digest in sorted(wanted - held.keys()):
            if kind == "pages":
                items = [(page.text, page.vectors) for page in self._read_shelf(digest).pages]
            else:
                items = [(entry.question, entry.vectors) for entry in index.entries.values()]
            with db:
                _insert(db, kind, digest, items)


def _insert(db: sqlite3.Connection, kind: str, digest: Digest, items: _Items) -> None:
    owners = np.array([place for place, (_, vectors) in enumerate(items) for _ in vectors], np.int32)
    row = (str(digest), kind, owners.tobytes(), b"".join(v for _, vectors in items for v in vectors))
    number = db.execute("INSERT INTO shelves VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0
    texts = [((number << _PLACE_BITS) + place, text) for place, (text, _) in enumerate(items)]
    db.executemany(f"INSERT INTO {kind} (rowid, text) VALUES (?, ?)", texts)


def _cosines(db: sqlite3.Connection, kind: str, vector: bytes) -> Iterator[tuple[int, float]]:
    """Each text's row, and the cosine of its nearest window. One shelf is in memory at a time."""
    asked = np.frombuffer(vector, np.int8).astype(np.float32)
    asked /= max(float(np.linalg.norm(asked)), 1.0)
    for number, owners, blob in db.execute("SELECT id, owners, vectors FROM shelves WHERE kind = ?", (kind,)):
        vectors = np.frombuffer(blob, np.int8).reshape(-1, len(asked)).astype(np.float32)
        lengths = np.sqrt(np.maximum(np.einsum("ij,ij->i", vectors, vectors), 1))
        starts = np.flatnonzero(np.diff(np.frombuffer(owners, np.int32), prepend=-1))
        best = np.maximum.reduceat(np.einsum("ij,j->i", vectors, asked) / lengths, starts)
        yield from enumerate(best.tolist(), number << _PLACE_BITS)


def _search(db: sqlite3.Connection, kind: str, question: str, vector: bytes) -> list[Candidate]:
    cosines = dict(_cosines(db, kind, vector))
    # Each word is quoted, so that none is read as query syntax.
    found = dict.fromkeys(re.findall(r"[^\W_]+", question.lower()))
    words = [f'"{word}"' for word in found if word not in _STOP_WORDS.split()][:_MOST_WORDS]
    matching = f"FROM {kind} WHERE {kind} MATCH ?"
    ranked = f"SELECT rowid, -rank {matching} ORDER BY rank LIMIT {_CANDIDATES}"
    lexical = dict(db.execute(ranked, (" OR ".join(words),))) if words else {}
    rows = {*lexical, *sorted(cosines, key=cosines.__getitem__)[-_CANDIDATES:]}

    covered, total = dict.fromkeys(rows, 0.0), 1e-9
    for word in words:
        having = [row for (row,) in db.execute(f"SELECT rowid {matching}", (word,))]
        rarity = math.log(1 + (len(cosines) - len(having) + 0.5) / (len(having) + 0.5))
        total += rarity
        for row in rows.intersection(having):
            covered[row] += rarity

    top = max(lexical.values(), default=0) or 1

    def score(row: int) -> float:
        words = (lexical.get(row, 0) / top + covered[row] / total) / 2
        return float(_LEXICAL_WEIGHT * words + (1 - _LEXICAL_WEIGHT) * cosines[row])

    digests = dict(db.execute("SELECT id, digest FROM shelves"))
    return [
        Candidate(
            Digest(digests[row >> _PLACE_BITS]), row % (1 << _PLACE_BITS), cosines[row], covered[row] / total
        )
        for row in sorted(rows, key=lambda row: (-score(row), row))
    ]
