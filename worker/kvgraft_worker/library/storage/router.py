"""Finding the entries and the page that a question is nearest to, by embeddings and by BM25.

The search structures are derived from the signed index, and kept on disk so that memory does not grow with
the corpus. They only propose: the text that reaches a model is always read from what is signed.
"""

import math
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft_worker.library.storage.embedder import Embedder
from kvgraft_worker.library.storage.index import Index, Shelf
from kvgraft_worker.library.storage.search_file import SearchFile

_Items = Sequence[tuple[str, Sequence[bytes]]]

_SCHEMA = """
CREATE TABLE IF NOT EXISTS shelves (
    id INTEGER PRIMARY KEY AUTOINCREMENT, digest TEXT UNIQUE, kind TEXT, owners BLOB, vectors BLOB);
CREATE VIRTUAL TABLE IF NOT EXISTS pages USING fts5(text, tokenize='porter unicode61');
CREATE VIRTUAL TABLE IF NOT EXISTS entries USING fts5(text, tokenize='porter unicode61');
PRAGMA synchronous = OFF;
PRAGMA temp_store = MEMORY;
CREATE VIRTUAL TABLE temp.sentences USING fts5(text, tokenize='porter unicode61');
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
_SENTENCE_END = re.compile(r"\n\s*\n|(?<=[.!?])\s+|(?<=[。！？])|\n(?=\s*[-*|#])")
_SENTENCES = 16
_SENTENCE_WEIGHT = 2.0
_SENTENCE_COSINE = 3.0


@dataclass(frozen=True, slots=True)
class SearchHit:
    """An entry or a page that a search proposes, by its shelf and its place there."""

    shelf: Digest
    place: int
    cosine: float
    coverage: float
    """The share of the question's words that it has, each weighted by its rarity."""


class Router:
    """Searches a library's entries or pages, in tables that it first brings up to date with the index.

    It remembers the digest of the last index's entries, which is slow to work out.
    """

    def __init__(self, file: SearchFile, read_shelf: Callable[[Digest], Shelf]) -> None:
        self._file = file
        self._read_shelf = read_shelf
        self._entries: tuple[Index, Digest] | None = None

    def nearest(self, index: Index, question: str, embedder: Embedder, kind: str) -> list[SearchHit]:
        """List the candidates for a question, best first.

        `kind` is `entries`, where a place counts in the index's order, or `pages`.
        """

        def search(db: sqlite3.Connection) -> list[SearchHit]:
            db.executescript(_SCHEMA)
            self._sync(db, index, kind)
            return _search(db, kind, question, embedder)

        return self._file.use(search)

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
    """Yield each text's row, and the cosine of its nearest window. One shelf is in memory at a time."""
    asked = np.frombuffer(vector, np.int8).astype(np.float32)
    asked /= max(float(np.linalg.norm(asked)), 1.0)
    for number, owners, blob in db.execute("SELECT id, owners, vectors FROM shelves WHERE kind = ?", (kind,)):
        vectors = np.frombuffer(blob, np.int8).reshape(-1, len(asked)).astype(np.float32)
        lengths = np.sqrt(np.maximum(np.einsum("ij,ij->i", vectors, vectors), 1))
        starts = np.flatnonzero(np.diff(np.frombuffer(owners, np.int32), prepend=-1))
        best = np.maximum.reduceat(np.einsum("ij,j->i", vectors, asked) / lengths, starts)
        yield from enumerate(best.tolist(), number << _PLACE_BITS)


def _cosine(first: bytes, second: bytes) -> float:
    a, b = (np.frombuffer(vector, np.int8).astype(np.float32) for vector in (first, second))
    return float(a @ b / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1.0))


def _having(db: sqlite3.Connection, table: str, word: str) -> list[int]:
    return [row for (row,) in db.execute(f"SELECT rowid FROM {table} WHERE {table} MATCH ?", (word,))]


def _coverage(having: Mapping[str, Iterable[int]], rarity: Mapping[str, float]) -> defaultdict[int, float]:
    """Work out each row's share of the question's words, each weighted by its rarity."""
    covered: defaultdict[int, float] = defaultdict(float)
    total = sum(rarity.values())
    for word, rows in having.items():
        for row in rows:
            covered[row] += rarity[word] / total
    return covered


def _best_sentences(
    db: sqlite3.Connection,
    rows: Iterable[int],
    rarity: Mapping[str, float],
    vector: bytes,
    embedder: Embedder,
) -> Iterator[tuple[int, float, float]]:
    """Yield the row, cosine and coverage of the best sentences in these pages.

    Sentences count because a page can have every word of a question, and none of them together.
    """
    texts = (
        (row, db.execute("SELECT text FROM pages WHERE rowid = ?", (row,)).fetchone()[0]) for row in rows
    )
    sentences = [(row, sentence) for row, text in texts for sentence in _SENTENCE_END.split(text)]
    db.executemany("INSERT INTO sentences (rowid, text) VALUES (?, ?)", enumerate(s for _, s in sentences))
    covered = _coverage({word: _having(db, "sentences", word) for word in rarity}, rarity)
    best = sorted(covered, key=lambda number: (-covered[number], number))[:_SENTENCES]
    for number, theirs in zip(best, embedder.openings([sentences[n][1] for n in best]), strict=True):
        yield sentences[number][0], _cosine(vector, theirs), covered[number]


def _search(db: sqlite3.Connection, kind: str, question: str, embedder: Embedder) -> list[SearchHit]:
    vector = embedder.embed(question)[0]
    cosines = dict(_cosines(db, kind, vector))
    # Each word is quoted, so that none is read as query syntax.
    found = dict.fromkeys(re.findall(r"[^\W_]+", question.lower()))
    words = [f'"{word}"' for word in found if word not in _STOP_WORDS.split()][:_MOST_WORDS]
    ranked = f"SELECT rowid, -rank FROM {kind} WHERE {kind} MATCH ? ORDER BY rank LIMIT {_CANDIDATES}"
    lexical = dict(db.execute(ranked, (" OR ".join(words),))) if words else {}
    rows = {*lexical, *sorted(cosines, key=cosines.__getitem__)[-_CANDIDATES:]}

    having = {word: _having(db, kind, word) for word in words}
    rarity = {w: math.log(1 + (len(cosines) - len(h) + 0.5) / (len(h) + 0.5)) for w, h in having.items()}
    covered = _coverage({word: rows.intersection(held) for word, held in having.items()}, rarity)
    top = max(lexical.values(), default=0) or 1
    scores = {
        row: _LEXICAL_WEIGHT * (lexical.get(row, 0) / top + covered[row]) / 2
        + (1 - _LEXICAL_WEIGHT) * cosines[row]
        for row in rows
    }
    sharpest = defaultdict[int, float](float)
    if kind == "pages":
        for row, cosine, coverage in _best_sentences(db, sorted(rows), rarity, vector, embedder):
            sharpest[row] = max(sharpest[row], _SENTENCE_COSINE * cosine + coverage)
            cosines[row] = max(cosines[row], cosine)

    digests = dict(db.execute("SELECT id, digest FROM shelves"))
    return [
        SearchHit(Digest(digests[row >> _PLACE_BITS]), row % (1 << _PLACE_BITS), cosines[row], covered[row])
        for row in sorted(rows, key=lambda row: (-scores[row] - _SENTENCE_WEIGHT * sharpest[row], row))
    ]
