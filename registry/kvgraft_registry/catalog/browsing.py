"""The console's queries. Only a search inside tags grows with the number of artifacts.

A function that returns a page returns one row more than `PAGE` if there is a next one.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.formats import log_format
from kvgraft_registry.catalog.conditions import IS_IMMUTABLE, IS_LIVE, IS_NO_TURN, REFERS
from kvgraft_registry.catalog.database import (
    Condition,
    Query,
    Transaction,
    batches,
    fetch_all,
    has_rows,
    select_fields,
)
from kvgraft_registry.catalog.records import ArtifactRow, LogRow
from kvgraft_registry.catalog.schema import (
    IS_NOTICE,
    artifact_chunks,
    artifacts,
    attestations,
    daily_totals,
    daily_use,
    log_entries,
    log_subjects,
    objects,
    quotas,
    read_artifacts,
    reads,
    tags,
)
from kvgraft_registry.catalog.totals import DAY, LEVELS

PAGE = 50
FEW_TAGS = 2_000
"""Up to this many, a search always looks inside names."""
_SCANNED_AT_ONCE = 500


@dataclass(frozen=True, slots=True)
class ListedArtifact:
    """What a list shows of an artifact."""

    id: int
    digest: Digest
    kind: str
    fingerprint: Digest
    model: str
    tokens: int
    size: int
    created_at: float


@dataclass(frozen=True, slots=True)
class ListedTag:
    """A tag that holds an artifact."""

    name: str
    tag: str
    fingerprint: Digest
    artifact: int
    signer: str
    envelope: bytes
    immutable: bool


@dataclass(frozen=True, slots=True)
class ResolvedTag(ListedTag):
    """A tag, with the digest of its artifact."""

    digest: Digest


@dataclass(frozen=True, slots=True)
class TaggedArtifact(ResolvedTag):
    """A tag, with all that a `ListedArtifact` has of its artifact."""

    id: int
    kind: str
    model: str
    tokens: int
    size: int
    created_at: float


@dataclass(frozen=True, slots=True)
class ArtifactReader:
    """Somebody who has read an artifact, and when they last did."""

    actor: str
    purpose: str
    time: float


_TAG_ORDER = (tags.c.name, tags.c.tag, tags.c.fingerprint)
_TAG_COLUMNS = (*_TAG_ORDER, tags.c.artifact, tags.c.signer, tags.c.envelope, IS_IMMUTABLE.label("immutable"))


# Totals and use.


def _totals_by(column: sa.Column[Any], first_day: int) -> Query:
    """Select each total's sums. Before the first day, only the changes in what is stored count."""
    amount = sa.cast(sa.func.sum(daily_totals.c.amount), sa.Double)
    return (
        sa.select(column, daily_totals.c.name, amount)
        .where((daily_totals.c.day >= first_day) | daily_totals.c.name.in_(LEVELS))
        .group_by(column, daily_totals.c.name)
    )


def totals_by_day(
    db: Transaction, namespaces: Collection[str] | None, first_day: int
) -> list[tuple[int, str, float]]:
    """Return the day, name and amount of the totals of some namespaces, or of all."""
    query = _totals_by(daily_totals.c.day, first_day)
    if namespaces is not None:
        query = query.where(daily_totals.c.namespace.in_(namespaces))
    return [(day, name, amount) for day, name, amount in db.execute(query)]


def totals_by_namespace(
    db: Transaction, namespaces: Collection[str], first_day: int
) -> list[tuple[str, str, float]]:
    """Return the namespace, name and amount of the totals of some namespaces."""
    query = _totals_by(daily_totals.c.namespace, first_day).where(daily_totals.c.namespace.in_(namespaces))
    return [(namespace, name, amount) for namespace, name, amount in db.execute(query)]


def use_by_day(
    db: Transaction, namespace: str, artifact: str, first_day: int
) -> list[tuple[int, str, float]]:
    """Return the day, name and amount of one artifact's use, as `totals_by_day` does for a namespace."""
    query = sa.select(daily_use).where(daily_use.c.namespace == namespace, daily_use.c.artifact == artifact)
    amounts: list[tuple[int, str, float]] = []
    for row in db.execute(query):
        if row.day >= first_day:
            amounts.append((row.day, row.result, row.requests))
            amounts.append((row.day, "tokens", row.tokens))
            amounts.append((row.day, "microseconds", row.microseconds))
    return amounts


def quota_of(db: Transaction, namespaces: Collection[str]) -> dict[str, int]:
    """Return the quota of each of some namespaces that has one."""
    rows = db.execute(sa.select(quotas).where(quotas.c.namespace.in_(namespaces)))
    return {row.namespace: row.bytes for row in rows}


def is_used(db: Transaction, namespace: str) -> bool:
    """Whether a namespace has any log entry, artifact or total."""
    # Each order leads the planner to an index that starts with the namespace.
    for order in (log_entries.c.number, artifacts.c.id, daily_totals.c.day):
        column = order.table.c.namespace
        if has_rows(db, sa.select(column).where(column == namespace).order_by(order)):
            return True
    return False


def _latest(column: sa.Column[Any], numbers: Collection[int]) -> Query:
    """Select each artifact's number and its highest value of a column, in a table that has it by digest."""
    its_rows = column.table.c
    highest = sa.select(sa.func.max(column)).where(
        its_rows.namespace == artifacts.c.namespace, its_rows.artifact == artifacts.c.digest
    )
    return sa.select(artifacts.c.id, highest.scalar_subquery()).where(artifacts.c.id.in_(numbers))


def last_reads(db: Transaction, numbers: Collection[int]) -> dict[int, float]:
    """Return when each of some artifacts was last pulled or grafted. One that never was is left out."""
    # A row of `reads` expires, but unlike a mark it outlives a removal of the artifact.
    marks = sa.select(read_artifacts.c.artifact, read_artifacts.c.time)
    found: dict[int, float] = {}
    for query in (_latest(reads.c.time, numbers), marks.where(read_artifacts.c.artifact.in_(numbers))):
        for number, time in db.execute(query):
            if time is not None:
                found[number] = max(time, found.get(number, time))
    # The counts outlast both, but have only the day.
    for number, day in db.execute(_latest(daily_use.c.day, numbers).where(artifacts.c.id.not_in(found))):
        if day is not None:
            found[number] = day * DAY
    return found


def readers_of(db: Transaction, namespace: str, artifact: str, since: float) -> list[ArtifactReader]:
    """Return a page of an artifact's readers, the latest first."""
    last = sa.func.max(reads.c.time).label("time")
    query = (
        sa.select(reads.c.actor, reads.c.purpose, last)
        .where(reads.c.namespace == namespace, reads.c.artifact == artifact)
        .group_by(reads.c.actor, reads.c.purpose)
        .having(last >= since)
        .order_by(last.desc())
    )
    return fetch_all(db, ArtifactReader, query.limit(PAGE + 1))


# Tags. A place among them, such as `after`, is a row's name, tag and fingerprint.


def has_few_tags(db: Transaction, namespace: str) -> bool:
    query = sa.select(tags.c.name).where(tags.c.namespace == namespace).order_by(tags.c.name)
    return not has_rows(db, query.offset(FEW_TAGS))


def _tags_after(namespace: str, after: Sequence[str] | None) -> Query:
    query = sa.select(*_TAG_COLUMNS).where(tags.c.namespace == namespace, tags.c.artifact.is_not(None))
    if after:
        place = [sa.literal(value, column.type) for value, column in zip(after, _TAG_ORDER, strict=True)]
        query = query.where(sa.tuple_(*_TAG_ORDER) > sa.tuple_(*place))
    return query.order_by(*_TAG_ORDER)


def hashed_tags(db: Transaction, namespace: str, after: Sequence[str] | None) -> Iterator[list[ListedTag]]:
    """Yield, in order and in runs, the tags that may have a hash in place of a file's path."""
    while True:
        query = _tags_after(namespace, after).where(tags.c.tag.contains("---"))
        rows = fetch_all(db, ListedTag, query.limit(_SCANNED_AT_ONCE))
        if not rows:
            return
        yield rows
        last = rows[-1]
        after = (last.name, last.tag, last.fingerprint)


def _column_starts_with(column: sa.Column[str], start: str) -> Condition:
    # The range is for the index. No name has a character that sorts after z.
    is_in_range = column.between(start, start + "z" * limits.NAME_LENGTH)
    return is_in_range & column.startswith(start, autoescape=True)


def _tag_starts_with(text: str) -> Condition:
    name, colon, tag = text.partition(":")
    if colon:
        return _column_starts_with(tags.c.tag, tag) & (tags.c.name == name)
    return _column_starts_with(tags.c.name, name)


def _tag_has_words(text: str, also: Collection[tuple[str, str]]) -> Condition:
    spelled = tags.c.name + ":" + tags.c.tag
    has_words = sa.and_(sa.true(), *(spelled.icontains(word, autoescape=True) for word in text.split()))
    return has_words | spelled.in_([f"{name}:{tag}" for name, tag in also])


def tag_page(
    db: Transaction,
    namespace: str,
    text: str,
    after: Sequence[str] | None,
    *,
    inside: bool,
    also: Collection[tuple[str, str]] = (),
) -> list[TaggedArtifact]:
    """Return a page of the tags that start with a text.

    With `inside` it reads every tag, for those that have the text's words anywhere, or are `also` wanted.
    """
    query = _tags_after(namespace, after)
    if inside:
        query = query.where(_tag_has_words(text, also))
    elif text:
        query = query.where(_tag_starts_with(text))
    found = query.limit(PAGE + 1).subquery()
    of_artifact = artifacts.c["id", "digest", "kind", "model", "tokens", "size", "created_at"]
    joined = sa.select(found, *of_artifact).join(artifacts, artifacts.c.id == found.c.artifact)
    return fetch_all(db, TaggedArtifact, joined.order_by(found.c.name, found.c.tag, found.c.fingerprint))


def tags_of(db: Transaction, namespace: str, digests: Collection[str]) -> list[ResolvedTag]:
    query = sa.select(artifacts.c.digest, *_TAG_COLUMNS).join_from(artifacts, tags)
    query = query.where(artifacts.c.namespace == namespace, artifacts.c.digest.in_(digests))
    return sorted(fetch_all(db, ResolvedTag, query), key=lambda row: (row.name, row.tag))


# Artifacts.


def artifact_page(db: Transaction, namespace: str, before: int) -> list[ListedArtifact]:
    """Return a page of the artifacts before a number, the newest first."""
    query = select_fields(ListedArtifact, artifacts)
    query = query.where(artifacts.c.namespace == namespace, artifacts.c.id < before)
    return fetch_all(db, ListedArtifact, query.order_by(artifacts.c.id.desc()).limit(PAGE + 1))


def siblings(db: Transaction, row: ArtifactRow) -> list[ArtifactRow]:
    """List other fingerprints' artifacts that share a tag or the prompt with this one, oldest first."""
    ours = tags.alias()
    under_our_tags = sa.select(tags.c.artifact).where(
        ours.c.artifact == row.id,
        tags.c.namespace == ours.c.namespace,
        tags.c.name == ours.c.name,
        tags.c.tag == ours.c.tag,
    )
    has_same_prompt = (artifacts.c.namespace == row.namespace) & (artifacts.c.prompt == row.prompt)
    conditions = (
        artifacts.c.id.in_(under_our_tags) & (artifacts.c.fingerprint != row.fingerprint),
        # Two ranges of the index, where `!=` would walk over this fingerprint's artifacts.
        has_same_prompt & (artifacts.c.fingerprint < row.fingerprint),
        has_same_prompt & (artifacts.c.fingerprint > row.fingerprint),
    )
    found: set[ArtifactRow] = set()
    for condition in conditions:
        found.update(fetch_all(db, ArtifactRow, sa.select(artifacts).where(condition)))
    return sorted(found, key=lambda other: other.id)


def envelopes(db: Transaction, numbers: Collection[int], kind: str = "") -> dict[int, list[bytes]]:
    """Return the attestations of each of some artifacts, or only those of one kind."""
    query = sa.select(attestations).where(attestations.c.artifact.in_(numbers))
    if kind:
        query = query.where(attestations.c.kind == kind)
    found: dict[int, list[bytes]] = {number: [] for number in numbers}
    for row in db.execute(query.order_by(*attestations.primary_key)):
        found[row.artifact].append(row.envelope)
    return found


def held_chunks(
    db: Transaction, numbers: Collection[int], digests: Collection[Digest]
) -> set[tuple[int, Digest]]:
    """Return which of some artifacts has which of some chunks."""
    query = sa.select(artifact_chunks).where(artifact_chunks.c.artifact.in_(numbers))
    return {
        (row.artifact, row.digest)
        for batch in batches(digests)
        for row in db.execute(query.where(artifact_chunks.c.digest.in_(batch)))
    }


def damaged(db: Transaction, numbers: Collection[int]) -> set[int]:
    """Return those of some artifacts that have a chunk with no live object."""
    # As a scalar, it is a probe for each chunk. A planner may join `NOT EXISTS` to all of the objects.
    live_key = sa.select(objects.c.key).where(REFERS, IS_LIVE).limit(1).scalar_subquery()
    query = sa.select(artifact_chunks.c.artifact).where(
        artifact_chunks.c.artifact.in_(numbers), live_key.is_(None)
    )
    return set(db.execute(query.distinct()).scalars())


# The log.


def withdrawals(db: Transaction) -> list[LogRow]:
    """List every retirement, revocation and dispute in the log, oldest first."""
    query = sa.select(log_entries).where(IS_NOTICE, log_entries.c.event != log_format.OTHER_NOTICE)
    return fetch_all(db, LogRow, query.order_by(log_entries.c.number))


def entries_of(db: Transaction, namespace: str, signed: Collection[Digest]) -> dict[Digest, int]:
    """Return the index of the first log entry of each of some attestations that has one."""
    query = sa.select(log_entries.c.attestation, log_entries.c.namespace, log_entries.c.number)
    query = query.order_by(log_entries.c.number)
    first: dict[Digest, int] = {}
    for batch in batches(signed):
        for row in db.execute(query.where(log_entries.c.attestation.in_(batch))):
            if row.namespace == namespace:
                first.setdefault(row.attestation, row.number)
    return first


def numbered_entries(db: Transaction, numbers: Collection[int]) -> list[LogRow]:
    """Return those of the log's entries that have these indexes."""
    rows = []
    for batch in batches(numbers):
        rows += fetch_all(db, LogRow, sa.select(log_entries).where(log_entries.c.number.in_(batch)))
    return rows


def _newest_entries(db: Transaction, before: int, *where: Condition | sa.TextClause) -> list[LogRow]:
    query = sa.select(log_entries).where(log_entries.c.number < before, *where)
    return fetch_all(db, LogRow, query.order_by(log_entries.c.number.desc()).limit(PAGE + 1))


def _newest_of(rows: Collection[LogRow]) -> list[LogRow]:
    return sorted(rows, key=lambda row: row.number, reverse=True)[: PAGE + 1]


def log_page(db: Transaction, scopes: Collection[str], before: int) -> list[LogRow]:
    """Return a page of some namespaces' entries, the newest first. Those for turns would bury the rest."""
    rows = []
    for scope in scopes:
        rows += _newest_entries(db, before, log_entries.c.namespace == scope, IS_NO_TURN)
    return _newest_of(rows)


def dispute_page(db: Transaction, namespace: str, before: int) -> list[LogRow]:
    """Return a page of a namespace's disputes, the newest first."""
    # As an expression, the namespace cannot lead the planner away from the index of notices.
    in_namespace = (log_entries.c.namespace + "") == namespace
    return _newest_entries(db, before, IS_NOTICE, log_entries.c.event == log_format.DISPUTE, in_namespace)


def log_of(
    db: Transaction, namespace: str, artifact: str, signed: Collection[str], before: int
) -> list[LogRow]:
    """Return a page of the entries about an artifact, the newest first.

    Entries from before revision 0005 are not indexed by artifact. Of those, it finds only the entries of the
    `signed` attestations.
    """
    indexed = sa.select(log_subjects.c.number).where(
        log_subjects.c.namespace == namespace,
        log_subjects.c.artifact == artifact,
        log_subjects.c.number < before,
    )
    numbers = db.execute(indexed.order_by(log_subjects.c.number.desc()).limit(PAGE + 1)).scalars().all()
    rows: set[LogRow] = set()
    for condition in (log_entries.c.number.in_(numbers), log_entries.c.attestation.in_(signed)):
        rows.update(fetch_all(db, LogRow, sa.select(log_entries).where(condition)))
    return _newest_of([row for row in rows if row.namespace == namespace and row.number < before])
