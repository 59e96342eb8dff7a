"""Where a catalog is: an SQLite file, or a PostgreSQL URL."""

import re
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from kvgraft.base import files
from kvgraft.errors import InvalidInput


def parse(text: str) -> sa.URL:
    """Read a path or a URL that a user gave."""
    looks_like_a_url = "://" in text or "=" in text or re.match("postgres(ql)?:", text)
    if not looks_like_a_url:
        return sa.URL.create("sqlite", database=str(files.expanded(text)))
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(text)
        if _is_postgres(url):
            return url.set(drivername="postgresql+psycopg")
        if _is_sqlite_file(url):
            return url
    # Not quoted: it may hold a password.
    raise InvalidInput(
        "a database is an SQLite file, or postgresql://user:password@host:port/name (write @ as %40)"
    )


def _is_postgres(url: sa.URL) -> bool:
    if url.get_backend_name() not in ("postgres", "postgresql"):
        return False
    if "@" in f"{url.host}{url.database}":  # Part of a password has been taken for one of these.
        return False
    ports = str(url.query.get("port", 0)).split(",")
    return all(port.isdigit() for port in ports)


def _is_sqlite_file(url: sa.URL) -> bool:
    if url.drivername != "sqlite" or url.host or url.query:
        return False
    return url.database not in (None, "", ":memory:")


def sqlite_file(text: str) -> Path | None:
    """Return the file that a database's URL or path names, or None for PostgreSQL."""
    url = parse(text)
    if url.get_backend_name() != "sqlite":
        return None
    return Path(url.database or "")


def shown(text: str) -> str:
    """Return a database's name for messages, without its user, password or options."""
    if file := sqlite_file(text):
        return str(file)
    url = parse(text)
    return str(sa.URL.create("postgresql", host=url.host, port=url.port, database=url.database))
