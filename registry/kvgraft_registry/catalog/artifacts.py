"""Finding, listing and removing artifacts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import ImmutableTag, InvalidInput, NotFound
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import paging, totals, transparency_log
from kvgraft_registry.catalog.conditions import IS_IMMUTABLE, IS_LIVE, REFERS
from kvgraft_registry.catalog.database import Condition, Transaction, fetch_all, fetch_one
from kvgraft_registry.catalog.records import ArtifactRow, ArtifactUse, TagRow
from kvgraft_registry.catalog.schema import (
    artifact_chunks,
    artifacts,
    attestations,
    daily_totals,
    learned,
    log_entries,
    manifests,
    objects,
    tags,
)


@dataclass(frozen=True, slots=True)
class _Space:
    """What an artifact takes up in the store."""

    artifact: int
    stored_bytes: int
    reclaimable_bytes: int
    """Those of the chunks that no other artifact lists."""
    damaged_chunks: int
    """How many of its chunks have no live object."""


@dataclass(frozen=True, slots=True)
class _CurrentTag(TagRow):
    """A tag that holds an artifact."""

    artifact: int
    immutable: bool


def find(db: Transaction, namespace: str, prefix: str) -> ArtifactRow | None:
    """Find the artifact whose digest starts so."""
    query = sa.select(artifacts).where(
        artifacts.c.namespace == namespace, paging.starts_with(artifacts.c.digest, prefix)
    )
    rows = fetch_all(db, ArtifactRow, query.limit(2))
    if len(rows) > 1:
        raise InvalidInput(f"several artifacts start with {prefix}: give more digits")
    return rows[0] if rows else None


def require(db: Transaction, namespace: str, prefix: str) -> ArtifactRow:
    """Return the artifact whose digest starts so, or raise `NotFound`."""
    row = find(db, namespace, prefix)
    if row is None:
        raise NotFound(f"there is no artifact {prefix:.19} in the namespace {namespace}")
    return row


def numbered(db: Transaction, number: int) -> ArtifactRow:
    return fetch_one(db, ArtifactRow, sa.select(artifacts).where(artifacts.c.id == number))


def manifest(db: Transaction, number: int) -> bytes | None:
    return db.execute(sa.select(manifests.c.data).where(manifests.c.artifact == number)).scalar()


def envelopes(db: Transaction, number: int, signers: Collection[str] | None = None) -> list[bytes]:
    """Return all of an artifact's attestations, or only those of `signers`."""
    query = sa.select(attestations).where(attestations.c.artifact == number)
    rows = db.execute(query.order_by(attestations.c.kind, attestations.c.signer))
    return [row.envelope for row in rows if signers is None or row.signer in signers]


def load(db: Transaction, number: int, signers: Collection[str] | None = None) -> pb.Artifact:
    return pb.Artifact(manifest=manifest(db, number), attestations=envelopes(db, number, signers))


def _spaces(db: Transaction, numbers: Collection[int]) -> dict[int, _Space]:
    others = artifact_chunks.alias()
    is_shared = sa.exists().where(
        others.c.namespace == artifact_chunks.c.namespace,
        others.c.digest == artifact_chunks.c.digest,
        others.c.artifact != artifact_chunks.c.artifact,
    )
    stored = sa.func.coalesce(objects.c.stored_size, 0)
    reclaimable = sa.case((is_shared, 0), else_=stored)
    query = (
        sa.select(
            artifact_chunks.c.artifact,
            # PostgreSQL's sums are decimals.
            sa.cast(sa.func.sum(stored), sa.BigInteger).label("stored_bytes"),
            sa.cast(sa.func.sum(reclaimable), sa.BigInteger).label("reclaimable_bytes"),
            (sa.func.count() - sa.func.count(objects.c.key)).label("damaged_chunks"),
        )
        .select_from(artifact_chunks)
        .outerjoin(objects, REFERS & IS_LIVE)
        .where(artifact_chunks.c.artifact.in_(numbers))
        .group_by(artifact_chunks.c.artifact)
    )
    return {space.artifact: space for space in fetch_all(db, _Space, query)}


def unshared_bytes(db: Transaction, number: int) -> int:
    """Return the stored bytes of the live chunks that only this artifact refers to."""
    space = _spaces(db, [number]).get(number)
    return space.reclaimable_bytes if space else 0


def _current_tags(db: Transaction, numbers: Collection[int]) -> list[_CurrentTag]:
    query = sa.select(tags, IS_IMMUTABLE.label("immutable")).where(tags.c.artifact.in_(numbers))
    return sorted(fetch_all(db, _CurrentTag, query), key=lambda row: (row.name, row.tag))


def _filters(request: pb.ListArtifactsRequest) -> Iterator[Condition]:
    has_tag = sa.exists().where(tags.c.artifact == artifacts.c.id)
    has_attestation = sa.exists().where(attestations.c.artifact == artifacts.c.id)
    if request.name:
        yield has_tag.where(tags.c.name == check_name(request.name, "name"))
    if request.fingerprint:
        yield artifacts.c.fingerprint == Digest(request.fingerprint)
    if request.digest:
        yield artifacts.c.digest == Digest(request.digest)
    if request.signed_by:
        key = str(KeyId(request.signed_by))
        yield has_attestation.where(attestations.c.signer == key) | has_tag.where(tags.c.signer == key)
    if request.not_replayed_by:
        key = str(KeyId(request.not_replayed_by))
        yield ~has_attestation.where(
            attestations.c.signer == key, attestations.c.kind.in_(["replay", "dispute"])
        )


def _summary(row: ArtifactRow, space: _Space) -> pb.ArtifactSummary:
    return pb.ArtifactSummary(
        digest=row.digest,
        kind=row.kind,
        fingerprint=row.fingerprint,
        model=row.model,
        tokens=row.tokens,
        size=row.size,
        created_at=row.created_at,
        used_at=row.used_at,
        stored_bytes=space.stored_bytes,
        reclaimable_bytes=space.reclaimable_bytes,
        damaged_chunks=space.damaged_chunks,
    )


def list_page(db: Transaction, request: pb.ListArtifactsRequest) -> pb.ListArtifactsResponse:
    query = sa.select(artifacts).where(artifacts.c.namespace == request.namespace, *_filters(request))
    rows, next_token = paging.page(db, ArtifactRow, query, artifacts.c.id, request)
    numbers = [row.id for row in rows]
    spaces = _spaces(db, numbers)
    summaries = {row.id: _summary(row, spaces[row.id]) for row in rows}
    for tag in _current_tags(db, numbers):
        summaries[tag.artifact].tags.append(f"{tag.name}:{tag.tag}")
        if tag.immutable:
            summaries[tag.artifact].immutable_tags.append(f"{tag.name}:{tag.tag}")
    for number in db.execute(sa.select(learned.c.artifact).where(learned.c.artifact.in_(numbers))).scalars():
        summaries[number].learned = True
    return pb.ListArtifactsResponse(artifacts=summaries.values(), next_page_token=next_token)


def immutable_error(name: str, tag: str) -> ImmutableTag:
    return ImmutableTag(
        f"the tag {name}:{tag} is immutable: an admin can undo that with `kvgraft tag --mutable`"
    )


def remove(db: Transaction, actor: str, row: ArtifactUse, why: str = "") -> None:
    """Remove an artifact and its tags. The log has `why` as the detail of each entry."""
    for tag in _current_tags(db, [row.id]):
        if tag.immutable:
            raise immutable_error(tag.name, tag.tag)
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
    """Yield the namespaces in some tables, in order."""
    # One probe for each, where DISTINCT would read every row.
    previous = sa.bindparam("after", type_=sa.Text)
    next_in_each = [
        sa.select(sa.func.min(table.c.namespace).label("name")).where(table.c.namespace > previous)
        for table in tables
    ]
    query = sa.select(sa.func.min(sa.union_all(*next_in_each).subquery().c.name))
    while name := db.execute(query, {"after": after}).scalar():
        yield name
        after = name


def namespaces(
    db: Transaction,
    after: str,
    grants: Collection[str],
    most: int = limits.BATCH,
    *,
    with_stats: bool = False,
) -> Sequence[str]:
    """List the namespaces that are in use, of those that a caller has a right in.

    One that is only in the log counts, so that an audit notices a namespace that was emptied behind its back.
    """
    tables = [artifacts, log_entries]
    if with_stats:
        tables.append(daily_totals)
    in_use = (name for name in names_in(db, *tables, after=after) if name != EVERY)
    allowed = (name for name in in_use if EVERY in grants or name in grants)
    return list(islice(allowed, most))
