"""Listing, protecting and removing artifacts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from kvgraft.catalog.artifacts import ArtifactSummary
from kvgraft.catalog.retention import Collected
from kvgraft.connection.connection import Connection
from kvgraft.connection.resolver import for_fingerprint
from kvgraft.errors import InvalidInput
from kvgraft.formats import library_tags
from kvgraft.formats.reference import Reference, TagPattern


@dataclass(frozen=True, slots=True)
class Filter:
    """What a listing is narrowed to by the client, after the registry's own filters."""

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

    def passes(self, row: ArtifactSummary) -> bool:
        is_library_part = bool(row.tags) and all(map(library_tags.is_part, row.tags))
        return (
            row.fingerprint.startswith("sha256:" + (self.fingerprint or "").removeprefix("sha256:"))
            and (self.model or "").casefold() in row.model.casefold()
            and (not self.used_since or row.used_at.timestamp() >= self.used_since.timestamp())
            and (not self.unused_since or row.used_at.timestamp() < self.unused_since.timestamp())
            and (self.library_parts or not is_library_part)
        )


def artifacts(
    connection: Connection,
    name: str | None,
    narrow: Filter,
    *,
    signed_by: str | None,
    not_replayed_by: str | None,
) -> Iterator[ArtifactSummary]:
    pattern = TagPattern.parse(name or "", connection.namespace)
    names_no_tag = not (name or "").rpartition("/")[2]
    is_whole_fingerprint = re.fullmatch("sha256:.{64}", narrow.fingerprint or "")
    connection.verifier.hear_of_erasures(pattern.namespace)
    rows = connection.catalog.artifacts.listing(
        pattern.namespace,
        name=pattern.only_name,
        fingerprint=narrow.fingerprint if is_whole_fingerprint else None,
        signed_by=signed_by,
        not_replayed_by=not_replayed_by,
    )
    for row in rows:
        if (names_no_tag or any(map(pattern.matches, row.tags))) and narrow.passes(row):
            yield row


def set_immutable(connection: Connection, name: str, immutable: bool) -> None:
    connection.catalog.tags.set_immutable(Reference.parse_tag(name, connection.namespace), immutable)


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
    is_bad_count = keep_last is not None and not 0 < keep_last < 1 << 32
    is_bad_time = unused_for is not None and unused_for <= timedelta(0)
    if is_bad_count or is_bad_time:
        raise InvalidInput("retention must keep something: give a count or a time above zero")
    return connection.catalog.retention.collect(
        "*" if all_namespaces else connection.namespace,
        dry_run=dry_run,
        keep_last=keep_last,
        unused_for=unused_for,
        sweep=sweep,
        grace=grace,
        adopt_store=adopt_store,
    )


def remove(connection: Connection, reference: str, fingerprint: str) -> list[str]:
    parsed = Reference.parse(reference, connection.namespace)
    if parsed.digest:
        if fingerprint:
            raise InvalidInput("a fingerprint chooses among a tag's artifacts, and does not go with a digest")
        return [connection.catalog.artifacts.delete(parsed.namespace, parsed.digest)]
    tags = connection.verifier.tags
    if fingerprint:
        [value, *_] = for_fingerprint(tags.entries(parsed), fingerprint, parsed)
        fingerprint = value.claim.fingerprint
    return connection.catalog.tags.delete(parsed, fingerprint=fingerprint, counter=tags.counter(parsed))


def require_write(connection: Connection, name: str | None) -> None:
    namespace = connection.namespace
    if name is not None:
        namespace = Reference.parse_tag(name, namespace).namespace
    connection.publisher.require_may_deposit(namespace, connection.home.signing_key().id)
