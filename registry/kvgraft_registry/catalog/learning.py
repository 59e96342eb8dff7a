"""Which namespaces learn, and the artifacts that they have learned."""

from dataclasses import dataclass

import sqlalchemy as sa

from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.database import Transaction, fetch_all, select_fields, upsert
from kvgraft_registry.catalog.records import ArtifactUse
from kvgraft_registry.catalog.schema import artifacts, learned, learning, tags, wanted
from kvgraft_registry.catalog.totals import DAY
from kvgraft_registry.catalog.usage import reads

KEEP_SECONDS = 7 * DAY


@dataclass(frozen=True, slots=True)
class UnusedArtifact(ArtifactUse):
    """A learned artifact that has not been used for as long as its namespace keeps one."""

    keep_seconds: float
    cutoff: float
    """A use at this time or later would have kept it."""


def get(db: Transaction, namespace: str, *, lock: bool = False) -> pb.Learning:
    query = sa.select(learning).where(learning.c.namespace == namespace)
    if lock:
        query = query.with_for_update()
    if row := db.execute(query).first():
        return pb.Learning(enabled=row.enabled, keep_seconds=row.keep_seconds)
    return pb.Learning(enabled=False, keep_seconds=KEEP_SECONDS)


def change(db: Transaction, actor: str, namespace: str, enabled: bool, keep_seconds: float) -> pb.Learning:
    """Turn a namespace's learning on or off. Zero `keep_seconds` leaves that as it was."""
    keep_seconds = keep_seconds or get(db, namespace).keep_seconds
    detail = f"{'on' if enabled else 'off'}, keeping what is unused for {keep_seconds:.0f} s"
    transparency_log.append(db, actor, "learning", namespace, detail=detail)
    row = {"namespace": namespace, "enabled": enabled, "keep_seconds": keep_seconds}
    upsert(db, learning, [row], "enabled", "keep_seconds")
    if not enabled:
        db.execute(sa.delete(wanted).where(wanted.c.namespace == namespace))
    return get(db, namespace)


def mark(db: Transaction, artifact: int) -> None:
    """Note that an artifact was learned, so that it is collected when it falls out of use."""
    upsert(db, learned, [{"artifact": artifact}])


def unused(db: Transaction, time: float) -> list[UnusedArtifact]:
    """List the learned artifacts that have no tag, and have fallen out of use by `time`."""
    cutoff = time - reads.RESOLUTION - learning.c.keep_seconds
    query = (
        select_fields(ArtifactUse, artifacts)
        .add_columns(cutoff.label("cutoff"), learning.c.keep_seconds)
        .join(learned, learned.c.artifact == artifacts.c.id)
        .join(learning, learning.c.namespace == artifacts.c.namespace)
        .where(artifacts.c.used_at < cutoff, ~sa.exists().where(tags.c.artifact == artifacts.c.id))
        .order_by(artifacts.c.id)
    )
    return fetch_all(db, UnusedArtifact, query)
