"""Reading, listing and removing artifacts."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from kvgraft.digest import Digest
from kvgraft.errors import Denied, InvalidInput, KvgraftError, NotFound
from kvgraft.reference import check_digest_prefix, check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry import paging
from kvgraft_registry.call import Call
from kvgraft_registry.chunks import IS_LIVE
from kvgraft_registry.database import now
from kvgraft_registry.schema import (
    artifact_chunks,
    artifacts,
    attestations,
    immutable_tags,
    manifests,
    objects,
    tags,
)

USE_RESOLUTION = 3600


def find(db: sa.Connection, namespace: str, prefix: str) -> Any:
    """The row of the artifact whose digest starts so, or None."""
    check_digest_prefix(prefix)
    within = artifacts.c.digest.between(Digest(prefix.ljust(71, "0")), Digest(prefix.ljust(71, "f")))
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


def mark_used(call: Call, row: Any, time: float) -> None:
    """Retention needs only the hour, so most reads write nothing."""
    if row.used_at < time - USE_RESOLUTION:
        with suppress(KvgraftError), call.database.write() as db:  # A full disk must not stop reads.
            db.execute(sa.update(artifacts).where(artifacts.c.id == row.id).values(used_at=time))


def get(call: Call, request: pb.GetArtifactRequest) -> pb.GetArtifactResponse:
    with call.database.read() as db:
        row = require(db, request.namespace, request.digest)
        artifact, time = load(db, row.id), now(db)
    if request.purpose:
        mark_used(call, row, time)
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
    query = sa.select(tags.c.artifact, tags.c.name, tags.c.tag, sa.exists().where(*same).label("immutable"))
    return sorted(db.execute(query.where(tags.c.artifact.in_(numbers))), key=lambda row: (row.name, row.tag))


def list_page(call: Call, request: pb.ListArtifactsRequest) -> pb.ListArtifactsResponse:
    query = sa.select(artifacts).where(artifacts.c.namespace == request.namespace)
    if request.name:
        named = tags.c.name == check_name(request.name, "name")
        query = query.where(sa.exists().where(tags.c.artifact == artifacts.c.id, named))
    if request.fingerprint:
        query = query.where(artifacts.c.fingerprint == Digest(request.fingerprint))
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


def immutable(name: str, tag: str) -> Denied:
    return Denied(f"the tag {name}:{tag} is immutable: an admin can undo that with `kvgraft tag --mutable`")


def remove(call: Call, db: sa.Connection, row: Any) -> None:
    for tag in _tags(db, [row.id]):
        if tag.immutable:
            raise immutable(tag.name, tag.tag)
    db.execute(sa.update(tags).where(tags.c.artifact == row.id).values(artifact=None))
    db.execute(sa.delete(artifacts).where(artifacts.c.id == row.id))


def delete(call: Call, request: pb.DeleteArtifactRequest) -> pb.DeleteArtifactResponse:
    with call.change() as db:
        row = require(db, request.namespace, request.digest)
        remove(call, db, row)
    return pb.DeleteArtifactResponse(digest=row.digest)
