"""Where a removed artifact's prompt is, so that it can still be erased by its text until it is collected."""

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats import manifest
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.manifest import DataManifest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts
from kvgraft_registry.catalog.conditions import IS_LIVE
from kvgraft_registry.catalog.database import Condition, Transaction, upsert
from kvgraft_registry.catalog.records import ArtifactRow
from kvgraft_registry.catalog.schema import attestations, objects, removed


def _described(db: Transaction, row: ArtifactRow) -> pb.GetRemovedResponse:
    parsed = manifest.parse(artifacts.manifest(db, row.id) or b"")
    description = pb.GetRemovedResponse(kind=row.kind)
    if isinstance(parsed, DataManifest):
        listed = parsed.content
    else:
        listed = parsed.tokens.chunks
        description.tokenizer = parsed.tokens.tokenizer or ""
        description.step = int(parsed.fingerprint["step"])
    description.chunks.extend(pb.Chunk(digest=chunk.digest, size=chunk.size) for chunk in listed)
    deposits = sa.select(attestations.c.envelope).where(
        attestations.c.artifact == row.id, attestations.c.kind == Deposit.kind
    )
    description.deposits.extend(db.execute(deposits).scalars())
    return description


def remember(db: Transaction, row: ArtifactRow) -> None:
    """Note an artifact that is about to be removed. A damaged one is removed without a note."""
    try:
        description = _described(db, row)
    except (InvalidInput, ValueError):
        return
    first_chunk = sa.select(objects.c.key).where(
        objects.c.namespace == row.namespace,
        objects.c.digest == Digest(description.chunks[0].digest),
        IS_LIVE,
    )
    # Objects are locked before the catalog, whose lock is held here. So this must not wait for one.
    key = db.execute(first_chunk.with_for_update(read=True, key_share=True, skip_locked=True)).scalar()
    if key:
        values = {"object": key, "description": description.SerializeToString()}
        upsert(db, removed, [{"namespace": row.namespace, "digest": row.digest} | values], *values)


def _is_this(namespace: str, digest: Digest) -> Condition:
    return (removed.c.namespace == namespace) & (removed.c.digest == digest)


def describe(db: Transaction, namespace: str, digest: Digest) -> pb.GetRemovedResponse:
    """Return what was noted of a removed artifact, or raise `NotFound`."""
    query = sa.select(removed.c.description).where(_is_this(namespace, digest))
    description = db.execute(query).scalar()
    if description is None:
        raise NotFound(f"nothing is left of {digest.short} in the namespace {namespace}")
    return pb.GetRemovedResponse.FromString(description)


def forget(db: Transaction, namespace: str, digest: Digest) -> None:
    db.execute(sa.delete(removed).where(_is_this(namespace, digest)))
