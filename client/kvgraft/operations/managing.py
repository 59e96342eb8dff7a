"""Listing, protecting and removing artifacts."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from google.protobuf.message import Message

from kvgraft.base import limits
from kvgraft.connection.connection import Connection, select
from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import Reference, check_name
from kvgraft.rpc.service import pages
from kvgraft.transfer.upload import Upload
from kvgraft.v1 import registry_pb2 as pb

_PAGE_SECONDS = 5


@dataclass(frozen=True, slots=True)
class ArtifactSummary:
    """One row of a listing, on the registry's word."""

    digest: str
    kind: str
    fingerprint: str
    model: str
    tokens: int
    size: int
    stored_bytes: int
    reclaimable_bytes: int
    damaged_chunks: int
    tags: tuple[str, ...]
    immutable_tags: tuple[str, ...]
    created_at: datetime
    used_at: datetime


@dataclass(frozen=True, slots=True)
class Collected:
    """What a collection removed, or would remove."""

    artifacts: int
    references: tuple[str, ...]
    """The first 1,000 of those artifacts."""
    chunks: int
    chunk_bytes: int
    orphans: int
    orphan_bytes: int


def _fields(message: Message) -> dict[str, Any]:
    values = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {
        name: value if isinstance(value, str | int | float) else tuple(value)
        for name, value in values.items()
    }


def _summary(row: pb.ArtifactSummary) -> ArtifactSummary:
    fields = _fields(row)
    fields.update({name: datetime.fromtimestamp(fields[name], UTC) for name in ("created_at", "used_at")})
    return ArtifactSummary(**fields)


def artifacts(connection: Connection, name: str | None, **filters: str | None) -> Iterator[ArtifactSummary]:
    if not name or name.endswith("/"):
        reference = Reference(check_name(name[:-1], "namespace") if name else connection.namespace)
    else:
        reference = Reference.parse_tag(name, connection.namespace)
    for row in connection.listing(reference.namespace, name=reference.name, **filters):
        if ":" not in (name or "") or f"{reference.name}:{reference.tag}" in row.tags:
            yield _summary(row)


def set_immutable(connection: Connection, name: str, immutable: bool) -> None:
    tag = Reference.parse_tag(name, connection.namespace)
    request = pb.SetTagImmutableRequest(
        namespace=tag.namespace, name=tag.name, tag=tag.tag, immutable=immutable
    )
    connection.service.call(request, pb.SetTagImmutableResponse)


def collect(
    connection: Connection,
    dry_run: bool,
    keep_last: int | None,
    unused_for: timedelta | None,
    all_namespaces: bool,
    sweep: bool,
    grace: timedelta,
    adopt_store: bool,
) -> Collected:
    if (keep_last is not None and not 0 < keep_last < 1 << 32) or (
        unused_for is not None and unused_for <= timedelta(0)
    ):
        raise InvalidInput("retention must keep something: give a count or a time above zero")
    request = pb.CollectRequest(
        namespace="*" if all_namespaces else connection.namespace,
        dry_run=dry_run,
        keep_last=keep_last,
        unused_seconds=unused_for.total_seconds() if unused_for else 0,
        sweep=sweep,
        grace_seconds=grace.total_seconds(),
        adopt_store=adopt_store,
        page_seconds=_PAGE_SECONDS,
    )
    done = list(pages(connection.service, request, pb.CollectResponse))
    counted = ("artifacts", "chunks", "chunk_bytes", "orphans", "orphan_bytes")
    references = islice((reference for page in done for reference in page.references), limits.BATCH)
    return Collected(
        references=tuple(references), **{n: sum(getattr(page, n) for page in done) for n in counted}
    )


def remove(connection: Connection, reference: str, fingerprint: str) -> list[str]:
    parsed = Reference.parse(reference, connection.namespace)
    if parsed.digest:
        if fingerprint:
            raise InvalidInput("a fingerprint chooses among a tag's artifacts, and does not go with a digest")
        request = pb.DeleteArtifactRequest(namespace=parsed.namespace, digest=parsed.digest)
        return [connection.service.call(request, pb.DeleteArtifactResponse).digest]
    if fingerprint:
        fingerprint = select(connection.tags.entries(parsed), fingerprint, parsed)[0].claim.fingerprint
    untag = pb.DeleteTagRequest(
        namespace=parsed.namespace,
        name=parsed.name,
        tag=parsed.tag,
        fingerprint=fingerprint,
        counter=connection.tags.counter(parsed),
    )
    return list(connection.service.call(untag, pb.DeleteTagResponse).deleted)


def require_write(connection: Connection, name: str | None) -> None:
    namespace = (
        connection.namespace if name is None else Reference.parse_tag(name, connection.namespace).namespace
    )
    with Upload(connection.service, namespace, connection.home.signing_key().id):
        pass  # Opening a session is the check.
