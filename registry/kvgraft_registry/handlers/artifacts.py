"""Reading, listing and removing artifacts."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.errors import ImmutableTag, InvalidInput, NotFound
from kvgraft.formats import manifest
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import paging
from kvgraft_registry.catalog.schema import (
    artifact_chunks,
    artifacts,
    attestations,
    immutable_tags,
    log_entries,
    manifests,
    objects,
    tags,
)
from kvgraft_registry.handlers import reads, transparency_log
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.chunks import IS_LIVE


def find(db: sa.Connection, namespace: str, prefix: str) -> Any:
    """The row of the artifact whose digest starts so, or None."""
    within = paging.starts_with(artifacts.c.digest, prefix)
    rows = db.execute(sa.select(artifacts).where(artifacts.c.namespace == namespace, within).limit(2)).all()
    if len(rows) > 1:
        raise InvalidInput(f"several artifacts start with {prefix}: give more digits")
    return rows[0] if rows else None


def require(db: sa.Connection, namespace: str, prefix: str) -> Any:
    row = find(db, namespace, prefix)
    if row is None:
        raise NotFound(f"there is no artifact {prefix:.19} in the namespace {namespace}")
    return row


def load(db: sa.Connection, number: int, signers: Collection[str] | None = None) -> pb.Artifact:
    """With all its attestations, or only those of `signers`."""
    data = db.execute(sa.select(manifests.c.data).where(manifests.c.artifact == number)).scalar_one()
    query = sa.select(attestations).where(attestations.c.artifact == number)
    rows = db.execute(query.order_by(attestations.c.kind, attestations.c.signer))
    return pb.Artifact(
        manifest=data, attestations=[row.envelope for row in rows if signers is None or row.signer in signers]
    )


def get(call: Call, request: pb.GetArtifactRequest) -> pb.GetArtifactResponse:
    with call.database.read() as db:
        row = require(db, request.namespace, request.digest)
        artifact = load(db, row.id)
    found = None
    with suppress(InvalidInput):  # A damaged manifest is for the client to report.
        found = canonical.format_of(artifact.manifest, "the manifest")
    if found in manifest.FORMATS and found not in (request.formats or [manifest.FORMAT]):
        raise InvalidInput(
            f"{row.digest.short} has format {found}, which this client cannot read: upgrade kvgraft"
        )
    if request.purpose:
        reads.record(call, row, request.purpose)
    if request.purpose == "graft":
        call.events.hit("name", artifact.manifest)
    return pb.GetArtifactResponse(artifact=artifact)


def _usage(db: sa.Connection, numbers: list[int]) -> dict[int, dict[str, Any]]:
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


def _tags(db: sa.Connection, numbers: list[int]) -> list[Any]:
    """Each with whether it is `immutable`."""
    same = [tags.c[name] == immutable_tags.c[name] for name in ("namespace", "name", "tag")]
    query = sa.select(
        tags.c.artifact,
        tags.c.name,
        tags.c.tag,
        tags.c.fingerprint,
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


def list_page(call: Call, request: pb.ListArtifactsRequest) -> pb.ListArtifactsResponse:
    query = sa.select(artifacts).where(artifacts.c.namespace == request.namespace, *_filters(request))
    with call.database.read() as db:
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


def remove(call: Call, db: sa.Connection, row: Any) -> None:
    for tag in _tags(db, [row.id]):
        if tag.immutable:
            raise immutable(tag.name, tag.tag)
        transparency_log.append(
            call,
            db,
            "untag",
            row.namespace,
            artifact=row.digest,
            tag=f"{tag.name}:{tag.tag}",
            fingerprint=tag.fingerprint,
        )
    transparency_log.append(call, db, "delete", row.namespace, artifact=row.digest)
    db.execute(sa.update(tags).where(tags.c.artifact == row.id).values(artifact=None))
    db.execute(sa.delete(artifacts).where(artifacts.c.id == row.id))


def delete(call: Call, request: pb.DeleteArtifactRequest) -> pb.DeleteArtifactResponse:
    with call.change() as db:
        row = require(db, request.namespace, request.digest)
        remove(call, db, row)
    return pb.DeleteArtifactResponse(digest=row.digest)


def list_namespaces(call: Call, request: pb.ListNamespacesRequest) -> pb.ListNamespacesResponse:
    """By the log as well, so that an audit notices a namespace that has been emptied behind its back."""
    after = request.page_token and check_name(request.page_token, "page token")
    both = sa.union(*(sa.select(table.c.namespace) for table in (artifacts, log_entries))).subquery()
    query = sa.select(both.c.namespace).where(both.c.namespace > after, both.c.namespace != EVERY)
    if EVERY not in call.caller.grants:
        query = query.where(both.c.namespace.in_(list(call.caller.grants)))
    with call.database.read() as db:
        names = db.execute(query.order_by(both.c.namespace).limit(limits.BATCH)).scalars().all()
    return pb.ListNamespacesResponse(
        namespaces=names, next_page_token=names[-1] if len(names) == limits.BATCH else ""
    )
