"""Transactions on the catalog, alike on SQLite and PostgreSQL."""

import os
import re
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import sqlalchemy as sa
from filelock import FileLock

import kvgraft_migrations
from kvgraft.base import files
from kvgraft.errors import InvalidInput, KvgraftError, StorageError, Unreachable
from kvgraft_registry.base import reserve
from kvgraft_registry.catalog import schema

T = TypeVar("T")
Transaction: TypeAlias = sa.Connection

_WAIT_SECONDS = 120
_BATCH = 500
# By SQLite's name or PostgreSQL's code. Trying again will not help.
_DISK_TROUBLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", "53100")
_DAMAGE = ("SQLITE_NOTADB", "SQLITE_CORRUPT")
_MIGRATION_LOCK = int.from_bytes(b"kvgraft")


class _DiskTrouble(StorageError):
    """The catalog's disk is full, read-only or failing."""


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Runs that fit in one statement's variables."""
    return (items[at : at + _BATCH] for at in range(0, len(items), _BATCH))


def now(db: sa.Connection) -> float:
    """The database's clock: replicas' and clients' clocks may disagree."""
    on_sqlite = "SELECT (julianday('now') - 2440587.5) * 86400.0"
    on_postgres = "SELECT extract(epoch FROM clock_timestamp())"
    return float(db.exec_driver_sql(on_sqlite if db.dialect.name == "sqlite" else on_postgres).scalar_one())


def lock_catalog(db: sa.Connection) -> None:
    """Wait for every other change. A transaction that also locks objects must lock those first."""
    db.execute(sa.update(schema.catalog).values(changes=schema.catalog.c.changes + 1))


def identity(db: sa.Connection) -> Any:
    """The catalog's single row: its id, its count of changes, and its log's key and size."""
    return db.execute(sa.select(schema.catalog)).one()


def upsert(db: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]], *update: str) -> None:
    """Insert rows. Where the primary key is taken, set the `update` columns, if any."""
    if not rows:
        return
    insert = import_module(f"sqlalchemy.dialects.{db.dialect.name}").insert(table)
    if update:
        values = {name: insert.excluded[name] for name in update}
        db.execute(insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values), rows)
    else:
        db.execute(insert.on_conflict_do_nothing(), rows)


def _prepare_sqlite(connection: Any, record: object) -> None:
    connection.isolation_level = None  # `_transaction` says BEGIN itself.
    connection.execute("PRAGMA foreign_keys = ON")


def _url(text: str) -> sa.URL:
    if "://" not in text and "=" not in text and not re.match("postgres(ql)?:", text):
        return sa.URL.create("sqlite", database=str(files.expanded(text)))
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(text)
        port = str(url.query.get("port", 0))
        if (
            url.get_backend_name() in ("postgres", "postgresql")
            and "@" not in f"{url.host}{url.database}"
            and port.isdigit()
        ):
            return url.set(drivername="postgresql+psycopg")
        if (
            url.drivername == "sqlite"
            and not (url.host or url.query)
            and url.database not in (None, "", ":memory:")
        ):
            return url
    # Not quoted: it may hold a password.
    raise InvalidInput(
        "a database is an SQLite file, or postgresql://user:password@host:port/name (write @ as %40)"
    )


class Database:
    def __init__(self, url: str, connections: int) -> None:
        parsed = _url(url)
        self._file = Path(parsed.database or "") if parsed.get_backend_name() == "sqlite" else None
        shown = sa.URL.create("postgresql", None, None, parsed.host, parsed.port, parsed.database)
        self.name = str(self._file or shown)
        if self._file:
            files.make_folder(self._file.parent)
        elif not find_spec("psycopg"):
            raise KvgraftError(
                "PostgreSQL needs its driver: in a clone of kvgraft, run pip install '.[postgres]'"
            )
        self._engine = sa.create_engine(
            parsed,
            connect_args={"timeout": _WAIT_SECONDS} if self._file else {"connect_timeout": 10},
            pool_size=connections,
            max_overflow=0,
            pool_timeout=_WAIT_SECONDS,
            hide_parameters=True,
        )
        # A read sees one moment, as it does on SQLite.
        self._reader = (
            self._engine if self._file else self._engine.execution_options(isolation_level="REPEATABLE READ")
        )
        self._process = os.getpid()
        if self._file:
            sa.event.listen(self._engine, "connect", _prepare_sqlite)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with ExitStack() as stack:
            try:
                db = stack.enter_context(self._transaction(self._reader, "BEGIN", "PRAGMA schema_version"))
            except _DiskTrouble:
                db = stack.enter_context(self._transaction(self._frozen(), "BEGIN"))
            yield db

    def _frozen(self) -> sa.Engine:
        """On a disk that is full or read-only, SQLite cannot make the files that its readers share.

        Without a write-ahead log, the file is whole by itself and can be read as it is.
        """
        log = Path(f"{self._file}-wal")
        if not self._file or (log.exists() and log.stat().st_size):
            return self._reader
        url = f"{self._file.absolute().as_uri()}?immutable=1"
        return sa.create_engine(
            "sqlite://", creator=lambda: sqlite3.connect(url, uri=True), poolclass=sa.NullPool
        )

    def making_room(self) -> AbstractContextManager[None]:
        """Surrounds a call that frees space."""
        return reserve.released(self._file) if self._file else nullcontext()

    def write(self) -> AbstractContextManager[sa.Connection]:
        # Taking SQLite's lock at once makes writers queue. Taken later, it would make one of them fail.
        return self._transaction(self._engine, "BEGIN IMMEDIATE")

    @contextmanager
    def _transaction(self, engine: sa.Engine, *on_sqlite: str) -> Iterator[sa.Connection]:
        if os.getpid() != self._process:  # A forked child must not use its parent's connections.
            self._engine.dispose(close=False)
            self._process = os.getpid()
        try:
            with engine.begin() as db:
                for statement in on_sqlite if self._file else ():
                    db.exec_driver_sql(statement)
                yield db
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> KvgraftError:
        cause = str(getattr(error, "orig", "no connection came free")).strip().splitlines()[0]
        driver = getattr(error, "orig", None)
        code = getattr(driver, "sqlite_errorname" if self._file else "sqlstate", None) or ""
        if code.startswith(_DISK_TROUBLE):
            return _DiskTrouble(
                f"cannot use the catalog {self.name}: {cause}; its disk may be full or read-only"
            )
        kind = (
            StorageError
            if isinstance(error, sa.exc.ProgrammingError) or code.startswith(_DAMAGE)
            else Unreachable
        )
        return kind(f"cannot use the catalog {self.name}: {cause}")

    def revision(self) -> str | None:
        with self.read() as db:
            return self._revision(db)

    def _revision(self, db: sa.Connection) -> str | None:
        tables = kvgraft_migrations.REVISION_TABLE, kvgraft_migrations.ADDITION_TABLE
        found, added = (
            db.exec_driver_sql(f"SELECT version_num FROM {table}").scalar()
            if sa.inspect(db).has_table(table)
            else None
            for table in tables
        )
        if found is not None and found not in kvgraft_migrations.REVISIONS:
            raise InvalidInput(
                f"the catalog {self.name} has schema {found}, and this kvgraft knows up to "
                f"{kvgraft_migrations.HEAD}: upgrade kvgraft"
            )
        return max(filter(None, (found, added)), default=None)

    def migrate(self) -> str | None:
        """Bring the schema up to date, and return the revision that it had. Several can run at once."""
        if self._file:
            reserve.set_aside(self._file)
        before = self.revision() if not self._file or self._file.exists() else None
        if before and before >= kvgraft_migrations.HEAD:  # A later release's additions do no harm.
            return before
        try:
            return self._upgrade()
        except StorageError:
            # On a disk that is full or read-only, all works without the additions but what they add.
            if self._file and before == kvgraft_migrations.REVISIONS[-1]:
                return before
            raise

    def _upgrade(self) -> str | None:
        if self._file:
            self._create(self._file)
        with self.write() as db:
            if not self._file:
                db.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            before = self._revision(db)
            kvgraft_migrations.upgrade(db)
        return before

    def _create(self, file: Path) -> None:
        # Changing the journal mode does not wait for SQLite's own lock, so newcomers queue here.
        with (
            files.holding(FileLock(f"{file}.lock", mode=0o600), _WAIT_SECONDS),
            files.as_storage_error(f"open {file}"),
        ):
            if not file.exists():
                file.touch(mode=0o600)
            if self.revision() is None:
                with self._transaction(self._engine, "PRAGMA journal_mode = WAL"):
                    pass
