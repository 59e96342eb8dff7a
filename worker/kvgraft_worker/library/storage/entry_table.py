"""Looking entries up by their question, in a time that does not grow with the library.

The table is a copy of one version of the index. The registry is asked each time which version is current,
and an entry answers only after its own signed verification has been checked.
"""

import sqlite3

import msgspec

from kvgraft.base.digest import Digest
from kvgraft_worker.library.matching import wording
from kvgraft_worker.library.storage import index
from kvgraft_worker.library.storage.index import LibraryEntry
from kvgraft_worker.library.storage.search_file import SearchFile
from kvgraft_worker.library.storage.store import LibraryStore

# The number in the names changes when `wording.shape` does.
_SCHEMA = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS version_1 (digest TEXT);
CREATE TABLE IF NOT EXISTS entries_1 (id TEXT PRIMARY KEY, shape INTEGER, entry BLOB);
CREATE INDEX IF NOT EXISTS shapes_1 ON entries_1 (shape);
"""


class EntryTable:
    """A library's entries in SQLite, by their id and by their question's shape. They lack their vectors."""

    def __init__(self, file: SearchFile, store: LibraryStore) -> None:
        self._file = file
        self._store = store

    def with_question(self, version: Digest, question: str) -> list[LibraryEntry]:
        return self._select(version, "id", index.entry_id(question))

    def of_the_same_shape(self, version: Digest, question: str) -> list[LibraryEntry]:
        """List the entries that may be this question with other values."""
        return self._select(version, "shape", wording.shape(question))

    def _select(self, version: Digest, column: str, value: str | int) -> list[LibraryEntry]:
        def search(db: sqlite3.Connection) -> list[LibraryEntry]:
            db.executescript(_SCHEMA)
            if db.execute("SELECT digest FROM version_1").fetchone() != (version,):
                self._fill(db)
            rows = db.execute(f"SELECT entry FROM entries_1 WHERE {column} = ? ORDER BY rowid", (value,))
            return [msgspec.json.decode(entry, type=LibraryEntry) for (entry,) in rows]

        return self._file.use(search)

    def _fill(self, db: sqlite3.Connection) -> None:
        version, current = self._store.load_with_version()
        rows = (
            (name, wording.shape(e.question), msgspec.json.encode(msgspec.structs.replace(e, vectors=())))
            for name, e in current.entries.items()
        )
        with db:
            db.execute("DELETE FROM version_1")
            db.execute("DELETE FROM entries_1")
            db.execute("INSERT INTO version_1 VALUES (?)", (str(version),))
            db.executemany("INSERT INTO entries_1 VALUES (?, ?, ?)", rows)
