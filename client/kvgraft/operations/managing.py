"""Listing, protecting and removing artifacts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from google.protobuf.message import Message

from kvgraft.base import limits
from kvgraft.connection.connection import Connection, select
from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import LIBRARY_PREFIX, Reference, TagPattern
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
class Removal:
    """An artifact that retention lets go."""

    namespace: str
    digest: str
    names: tuple[str, ...]
    """Each that it has ever had."""
    tags: tuple[str, ...]
    """Those that go with it."""
    size: int
    """Uncompressed, with the chunks that it shares."""
    created_at: datetime
    used_at: datetime
    rules: tuple[str, ...]
    """`keep-last`, `unused-for` or `learned`. With both of the first two, neither keeps it."""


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
    removals: tuple[Removal, ...] = ()
    """All of those artifacts. A registry of an earlier release gives none."""


def _fields(message: Message) -> dict[str, Any]:
    values = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    values |= {name: datetime.fromtimestamp(values[name], UTC) for name in ("created_at", "used_at")}
    return {
        name: value if isinstance(value, str | int | datetime) else tuple(value)
        for name, value in values.items()
    }


@dataclass(frozen=True, slots=True)
class Filter:
    """What a listing is narrowed to on this side, so that it works with any registry."""

    fingerprint: str | None
    model: str | None
    used_since: datetime | None
    unused_since: datetime | None
    library_parts: bool

    def __post_init__(self) -> None:
        if not all(isinstance(moment, datetime | None) for moment in (self.used_since, self.unused_since)):
            raise InvalidInput("`used_since` and `unused_since` are datetimes")
        if self.fingerprint and not re.fullmatch("(sha256:)?[0-9a-f]{1,64}", self.fingerprint):
            raise InvalidInput(f"{self.fingerprint!r:.90} is not a digest, nor the start of one")

    def passes(self, row: pb.ArtifactSummary) -> bool:
        inner = [tag.startswith(LIBRARY_PREFIX) and not tag.endswith(":index") for tag in row.tags]
        return (
            row.fingerprint.startswith("sha256:" + (self.fingerprint or "").removeprefix("sha256:"))
            and (self.model or "").casefold() in row.model.casefold()
            and (not self.used_since or row.used_at >= self.used_since.timestamp())
            and (not self.unused_since or row.used_at < self.unused_since.timestamp())
            and (self.library_parts or not (inner and all(inner)))
        )


def artifacts(
    connection: Connection, name: str | None, narrow: Filter, **filters: str | None
) -> Iterator[ArtifactSummary]:
    pattern = TagPattern.parse(name or "", connection.namespace)
    if re.fullmatch("sha256:.{64}", narrow.fingerprint or ""):
        filters["fingerprint"] = narrow.fingerprint
    connection.hear_of_erasures(pattern.namespace)
    for row in connection.listing(pattern.namespace, name=pattern.only_name, **filters):
        named = not (name or "").rpartition("/")[2] or any(map(pattern.matches, row.tags))
        if named and narrow.passes(row):
            yield ArtifactSummary(**_fields(row))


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
        references=tuple(references),
        removals=tuple(Removal(**_fields(row)) for page in done for row in page.removals),
        **{n: sum(getattr(page, n) for page in done) for n in counted},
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
