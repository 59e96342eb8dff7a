"""Which artifacts retention lets go."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa

from kvgraft.formats.reference import LIBRARY_PREFIX
from kvgraft_registry.catalog import reads
from kvgraft_registry.catalog.database import now
from kvgraft_registry.catalog.schema import artifacts, immutable_tags, names, tags


def _newest(db: sa.Connection, namespace: str, count: int) -> tuple[set[int], set[int]]:
    """The artifacts that have ever had a name, and those among the newest `count` of some name."""
    query = sa.select(names.c.name, artifacts.c.fingerprint, artifacts.c.id).join(artifacts)
    versions = defaultdict(list)
    for row in db.execute(query.where(artifacts.c.namespace == namespace).order_by(names.c.change.desc())):
        versions[row.name, row.fingerprint].append(row.id)
    return {n for found in versions.values() for n in found}, {
        n for found in versions.values() for n in found[:count]
    }


def expired(db: sa.Connection, namespace: str, keep_last: int, unused_seconds: float) -> list[Any]:
    """The rows that no rule keeps. Immutable tags, libraries and plain data are always kept."""
    if not keep_last and not unused_seconds:
        return []
    same_tag = [tags.c[name] == immutable_tags.c[name] for name in ("namespace", "name", "tag")]
    query = sa.select(artifacts.c.id, artifacts.c.namespace, artifacts.c.digest).where(
        artifacts.c.namespace == namespace,
        artifacts.c.kind == "state",
        ~sa.exists().where(tags.c.artifact == artifacts.c.id, *same_tag),
        ~sa.exists().where(
            tags.c.artifact == artifacts.c.id,
            sa.func.substr(tags.c.name, 1, len(LIBRARY_PREFIX)) == LIBRARY_PREFIX,
        ),
    )
    if unused_seconds:
        query = query.where(artifacts.c.used_at < now(db) - unused_seconds - reads.RESOLUTION)
    rows = db.execute(query.order_by(artifacts.c.id)).all()
    if not keep_last:
        return list(rows)
    named, newest = _newest(db, namespace, keep_last)
    # An artifact that never had a name is no version of anything, so only its age can end it.
    return [row for row in rows if row.id not in newest and (row.id in named or unused_seconds)]


def namespaces(db: sa.Connection) -> list[str]:
    return list(db.execute(sa.select(artifacts.c.namespace).distinct()).scalars())
