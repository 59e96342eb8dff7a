"""Transactions on the catalog, alike on SQLite and PostgreSQL."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

import kvgraft_migrations
from kvgraft import files
from kvgraft.errors import InvalidInput, KvgraftError, StorageError, Unreachable

T = TypeVar("T")

_WAIT_SECONDS = 120
_BATCH = 500


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Runs that fit in one statement's variables."""
    return (items[at : at + _BATCH] for at in range(0, len(items), _BATCH))


def now(db: sa.Connection) -> float:
    """The database's clock: replicas' and clients' clocks may disagree."""
    on_sqlite = "SELECT (julianday('now') - 2440587.5) * 86400.0"
    on_postgres = "SELECT extract(epoch FROM clock_timestamp())"
    return float(db.exec_driver_sql(on_sqlite if db.dialect.name == "sqlite" else on_postgres).scalar_one())


def upsert(db: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]], *update: str) -> None:
    """Insert rows. Where the primary key is taken, set the `update` columns, if any."""
    if not rows:
        return
    insert = sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)
    if update:
        values = {name: insert.excluded[name] for name in update}
        db.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values), rows)
    else:
        db.execute(insert.on_conflict_do_nothing(), rows)


def _prepare_sqlite(connection: Any, record: object) -> None:
    connection.isolation_level = None  # `_transaction` says BEGIN itself.
    connection.execute("PRAGMA foreign_keys = ON")


class Database:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._file = path
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            connect_args={"timeout": _WAIT_SECONDS},
            pool_timeout=_WAIT_SECONDS,
            hide_parameters=True,
        )
        sa.event.listen(self._engine, "connect", _prepare_sqlite)

    def close(self) -> None:
        self._engine.dispose()

    def read(self) -> AbstractContextManager[sa.Connection]:
        return self._transaction("BEGIN")

    def write(self) -> AbstractContextManager[sa.Connection]:
        # Taking SQLite's lock at once makes writers queue. Taken later, it would make one of them fail.
        return self._transaction("BEGIN IMMEDIATE")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as db:
                db.exec_driver_sql(begin)
                yield db
        except (sa.exc.IntegrityError, sa.exc.ProgrammingError):
            raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> KvgraftError:
        cause = str(getattr(error, "orig", "no connection came free")).strip().splitlines()[0]
        kind = StorageError if "full" in cause else Unreachable
        return kind(f"cannot use the catalog {self.name}: {cause}")

    def revision(self) -> str | None:
        with self.read() as db:
            return self._revision(db)

    def _revision(self, db: sa.Connection) -> str | None:
        if not sa.inspect(db).has_table("alembic_version"):
            return None
        found: str | None = db.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
        if found is not None and found not in kvgraft_migrations.REVISIONS:
            raise InvalidInput(
                f"the catalog {self.name} has schema {found}, and this kvgraft knows up to "
                f"{kvgraft_migrations.HEAD}: upgrade kvgraft"
            )
        return found

    def migrate(self) -> str | None:
        """Bring the schema up to date, and return the revision that it had. Several can run at once."""
        # Changing the journal mode does not wait for SQLite's own lock, so newcomers queue here.
        with files.explained(f"open {self._file}"), FileLock(f"{self._file}.lock", mode=0o600):
            if not self._file.exists():
                self._file.touch(mode=0o600)
            if self.revision() is None:
                with self._transaction("PRAGMA journal_mode = WAL"):
                    pass
        if self.revision() == kvgraft_migrations.HEAD:
            return kvgraft_migrations.HEAD
        with self.write() as db:
            before = self._revision(db)
            kvgraft_migrations.upgrade(db)
        return before
