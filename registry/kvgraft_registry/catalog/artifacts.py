"""Finding, listing and removing artifacts."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import ImmutableTag, InvalidInput, NotFound
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import paging, totals, transparency_log
from kvgraft_registry.catalog.chunks import IS_LIVE
from kvgraft_registry.catalog.database import Transaction, has_table
from kvgraft_registry.catalog.schema import (
    artifact_chunks,
    artifacts,
    attestations,
    daily_totals,
    immutable_tags,
    log_entries,
    manifests,
    objects,
    tags,
)


def find(db: Transaction, namespace: str, prefix: str) -> Any:
    """The row of the artifact whose digest starts so, or None."""
    within = paging.starts_with(artifacts.c.digest, prefix)
    rows = db.execute(sa.select(artifacts).where(artifacts.c.namespace == namespace, within).limit(2)).all()
    if len(rows) > 1:
        raise InvalidInput(f"several artifacts start with {prefix}: give more digits")
    return rows[0] if rows else None


def require(db: Transaction, namespace: str, prefix: str) -> Any:
    row = find(db, namespace, prefix)
    if row is None:
        raise NotFound(f"there is no artifact {prefix:.19} in the namespace {namespace}")
    return row


def numbered(db: Transaction, number: int) -> Any:
    return db.execute(sa.select(artifacts).where(artifacts.c.id == number)).one()


def manifest(db: Transaction, number: int) -> bytes | None:
    return db.execute(sa.select(manifests.c.data).where(manifests.c.artifact == number)).scalar()


def envelopes(db: Transaction, number: int, signers: Collection[str] | None = None) -> list[bytes]:
    """All its attestations, or only those of `signers`."""
    query = sa.select(attestations).where(attestations.c.artifact == number)
    rows = db.execute(query.order_by(attestations.c.kind, attestations.c.signer))
    return [row.envelope for row in rows if signers is None or row.signer in signers]


def load(db: Transaction, number: int, signers: Collection[str] | None = None) -> pb.Artifact:
    return pb.Artifact(manifest=manifest(db, number), attestations=envelopes(db, number, signers))


def _usage(db: Transaction, numbers: list[int]) -> dict[int, dict[str, Any]]:
    ours, others = artifact_chunks, artifact_chunks.alias()
    shared = sa.exists().where(
        others.c.namespace == ours.c.namespace,
        others.c.digest == ours.c.digest,
        others.c.artifact != ours.c.artifact,
    )
    stored = sa.func.coalesce(objects.c.stored_size, 0)
    query = (
        sa.select(
            ours.c.artifact,
            sa.func.sum(stored).label("stored_bytes"),
            sa.func.sum(sa.case((shared, 0), else_=stored)).label("reclaimable_bytes"),
            (sa.func.count() - sa.func.count(objects.c.key)).label("damaged_chunks"),
        )
        .select_from(ours)
        .outerjoin(
            objects, (objects.c.namespace == ours.c.namespace) & (objects.c.digest == ours.c.digest) & IS_LIVE
        )
        .where(ours.c.artifact.in_(numbers))
        .group_by(ours.c.artifact)
    )
    return {
        row["artifact"]: {name: int(value) for name, value in row.items() if name != "artifact"}
        for row in db.execute(query).mappings()
    }


def unshared_bytes(db: Transaction, number: int) -> int:
    """The stored bytes of the live chunks that only this artifact refers to."""
    usage = _usage(db, [number])
    return int(usage[number]["reclaimable_bytes"]) if usage else 0


def _tags(db: Transaction, numbers: list[int]) -> list[Any]:
    """Each with whether it is `immutable`."""
    same = [tags.c[name] == immutable_tags.c[name] for name in ("namespace", "name", "tag")]
    query = sa.select(
        tags.c.artifact,
        tags.c.name,
        tags.c.tag,
        tags.c.fingerprint,
        tags.c.envelope,
        sa.exists().where(*same).label("immutable"),
    )
    return sorted(db.execute(query.where(tags.c.artifact.in_(numbers))), key=lambda row: (row.name, row.tag))


def _filters(request: pb.ListArtifactsRequest) -> Iterator[sa.ColumnElement[bool]]:
    tagged, attested = tags.c.artifact == artifacts.c.id, attestations.c.artifact == artifacts.c.id
    if request.name:
        yield sa.exists().where(tagged, tags.c.name == check_name(request.name, "name"))
    if request.fingerprint:
        yield artifacts.c.fingerprint == Digest(request.fingerprint)
    if request.digest:
        yield artifacts.c.digest == Digest(request.digest)
    if request.signed_by:
        key = str(KeyId(request.signed_by))
        yield sa.exists().where(attested, attestations.c.signer == key) | sa.exists().where(
            tagged, tags.c.signer == key
        )
    if request.not_replayed_by:
        by_key = attestations.c.signer == str(KeyId(request.not_replayed_by))
        yield ~sa.exists().where(attested, by_key, attestations.c.kind.in_(["replay", "dispute"]))


def list_page(db: Transaction, request: pb.ListArtifactsRequest) -> pb.ListArtifactsResponse:
    query = sa.select(artifacts).where(artifacts.c.namespace == request.namespace, *_filters(request))
    rows, more = paging.page(db, query, artifacts.c.id, request)
    numbers = [row.id for row in rows]
    usage, held = _usage(db, numbers), _tags(db, numbers)
    copied = ("digest", "kind", "fingerprint", "model", "tokens", "size", "created_at", "used_at")
    summaries = {
        row.id: pb.ArtifactSummary(**{name: getattr(row, name) for name in copied} | usage[row.id])
        for row in rows
    }
    for tag in held:
        summaries[tag.artifact].tags.append(f"{tag.name}:{tag.tag}")
        if tag.immutable:
            summaries[tag.artifact].immutable_tags.append(f"{tag.name}:{tag.tag}")
    return pb.ListArtifactsResponse(artifacts=summaries.values(), next_page_token=more)


def immutable(name: str, tag: str) -> ImmutableTag:
    return ImmutableTag(
        f"the tag {name}:{tag} is immutable: an admin can undo that with `kvgraft tag --mutable`"
    )


def remove(db: Transaction, actor: str, row: Any, why: str = "") -> None:
    """Remove an artifact and its tags. The log has `why` as the detail of each entry."""
    for tag in _tags(db, [row.id]):
        if tag.immutable:
            raise immutable(tag.name, tag.tag)
        transparency_log.append(
            db,
            actor,
            "untag",
            row.namespace,
            artifact=row.digest,
            tag=transparency_log.tag_name(tag),
            fingerprint=tag.fingerprint,
            detail=why,
        )
    transparency_log.append(db, actor, "delete", row.namespace, artifact=row.digest, detail=why)
    db.execute(sa.update(tags).where(tags.c.artifact == row.id).values(artifact=None))
    freed = unshared_bytes(db, row.id)
    db.execute(sa.delete(artifacts).where(artifacts.c.id == row.id))
    totals.add(db, row.namespace, {totals.ARTIFACTS: -1, totals.NEEDED_BYTES: -freed})


def names_in(db: Transaction, *tables: sa.Table, after: str = "") -> Iterator[str]:
    """The namespaces in some tables, in order. One probe for each, where DISTINCT would read every row."""
    later = sa.bindparam("after", type_=sa.Text)
    firsts = (
        sa.select(sa.func.min(t.c.namespace).label("name")).where(t.c.namespace > later) for t in tables
    )
    query = sa.select(sa.func.min(sa.union_all(*firsts).subquery().c.name))
    while after := db.execute(query, {"after": after}).scalar() or "":
        yield after


def namespaces(
    db: Transaction,
    after: str,
    grants: Collection[str],
    most: int = limits.BATCH,
    *,
    with_stats: bool = False,
) -> Sequence[str]:
    """By the log as well, so that an audit notices a namespace that has been emptied behind its back."""
    tables = [artifacts, log_entries]
    if with_stats and has_table(db, daily_totals):
        tables.append(daily_totals)
    names = names_in(db, *tables, after=after)
    return list(islice((n for n in names if n != EVERY and (EVERY in grants or n in grants)), most))
