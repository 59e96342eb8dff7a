"""Tombstones, which keep an erased prompt out until an admin lifts them.

The log says which artifacts have one. Its marks are in a table, since the log is for every reader and
for ever, and a mark confirms a guess at the whole prompt.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import Erased
from kvgraft.formats import log_format
from kvgraft.formats.log_format import Entry
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import paging, transparency_log
from kvgraft_registry.catalog.database import Transaction, upsert
from kvgraft_registry.catalog.records import LogRow
from kvgraft_registry.catalog.schema import IS_NOTICE, log_entries, marks, open_erasures


def standing(db: Transaction, namespace: str, digest: str) -> list[Entry]:
    """List an artifact's tombstones that are still in force."""
    notices = transparency_log.about(db, namespace, digest, event=log_format.OTHER_NOTICE)
    if not notices:
        return []
    ends = transparency_log.about(db, namespace, digest, event=log_format.LIFT)
    # A stored log can have an artifact that was stored again without a lift.
    ends += transparency_log.about(db, namespace, digest, event="publish")
    last_end = max((entry.index for entry in ends), default=-1)
    return [entry for entry in notices if entry.erasure and entry.index > last_end]


def refusal(namespace: str, digest: str, what: str) -> Erased:
    return Erased(
        f"{what} was erased from {namespace}, so it may not be stored there: an admin can allow it with "
        f"`kvgraft tombstone lift {namespace}/{digest:.19}`"
    )


def require_none(db: Transaction, namespace: str, digest: Digest) -> None:
    """Raise `Erased` if an artifact has a tombstone."""
    if standing(db, namespace, digest):
        raise refusal(namespace, digest, "this artifact")


def page(db: Transaction, request: pb.ListTombstonesRequest) -> tuple[list[Entry], str]:
    """Return the standing tombstones in a page of the namespace's notices, and the next page's token."""
    namespace = request.namespace
    if request.digest:
        return standing(db, namespace, Digest(request.digest)), ""
    query = sa.select(log_entries).where(IS_NOTICE, log_entries.c.namespace == namespace)
    rows, next_token = paging.page(db, LogRow, query, log_entries.c.number, request)
    found = []
    for row in rows:
        entry = Entry.parse(row.number, row.leaf, row.body)
        if entry.body and entry.body.artifact and entry in standing(db, namespace, entry.body.artifact):
            found.append(entry)
    return found, next_token


def add_marks(db: Transaction, namespace: str, given: Iterable[pb.Mark]) -> None:
    """Keep the marks of tombstones, each once."""
    rows = {}
    for mark in given:
        data = pb.Mark(kind=mark.kind, runs=mark.runs).SerializeToString(deterministic=True)
        key = {"namespace": namespace, "artifact": Digest(mark.artifact), "digest": Digest.of(data)}
        rows[mark.artifact, data] = key | {"mark": data}
    upsert(db, marks, rows.values())


def marks_in(db: Transaction, namespace: str, artifact: Digest | None = None) -> list[pb.Mark]:
    """List the marks of a namespace's tombstones, or of one artifact's."""
    query = sa.select(marks.c.artifact, marks.c.mark).where(marks.c.namespace == namespace)
    if artifact:
        query = query.where(marks.c.artifact == artifact)
    found = []
    for row in db.execute(query):
        mark = pb.Mark.FromString(row.mark)
        mark.artifact = row.artifact
        found.append(mark)
    return found


def _twins(db: Transaction, namespace: str, digest: Digest) -> list[Digest]:
    """List the other artifacts that have one of this one's marks."""
    in_namespace = marks.c.namespace == namespace
    its_marks = sa.select(marks.c.digest).where(in_namespace, marks.c.artifact == digest)
    query = sa.select(marks.c.artifact).where(
        in_namespace, marks.c.artifact != digest, marks.c.digest.in_(its_marks)
    )
    return sorted(set(db.execute(query).scalars()))


def lift(db: Transaction, actor: str, namespace: str, digest: Digest) -> list[Digest]:
    """Lift an artifact's tombstones, and those that the same erasure left for the same prompt or files."""
    erasures = {entry.erasure for entry in standing(db, namespace, digest)}
    if not (erasures or marks_in(db, namespace, digest)):
        return []
    lifted = [digest]
    for twin in _twins(db, namespace, digest):
        if {entry.erasure for entry in standing(db, namespace, twin)} <= erasures:
            lifted.append(twin)
    for artifact in lifted:
        db.execute(sa.delete(marks).where(marks.c.namespace == namespace, marks.c.artifact == artifact))
        transparency_log.append(db, actor, log_format.LIFT, namespace, artifact=artifact)
    return lifted


def open_erasure(db: Transaction, namespace: str, erasure: str) -> None:
    """Note that an erasure has begun, so that one which is cut short can be found."""
    upsert(db, open_erasures, [{"namespace": namespace, "id": erasure}])


def close_erasure(db: Transaction, namespace: str, erasure: str) -> None:
    is_this = (open_erasures.c.namespace == namespace) & (open_erasures.c.id == erasure)
    db.execute(sa.delete(open_erasures).where(is_this))


def unfinished(db: Transaction, namespace: str) -> list[str]:
    """List the ids of the erasures that have yet to destroy their chunks."""
    query = sa.select(open_erasures.c.id).where(open_erasures.c.namespace == namespace)
    return list(db.execute(query).scalars())
