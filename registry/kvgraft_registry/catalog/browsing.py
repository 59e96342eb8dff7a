"""The console's queries. Only a search inside tags grows with the number of artifacts."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.formats import log_format
from kvgraft_registry.catalog.chunks import IS_LIVE, REFERS
from kvgraft_registry.catalog.database import Transaction, batches, has_table
from kvgraft_registry.catalog.schema import (
    IS_NOTICE,
    artifact_chunks,
    artifacts,
    attestations,
    daily_totals,
    daily_use,
    immutable_tags,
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

_SUMMARY = [artifacts.c[name] for name in ("id", "digest", "kind", "model", "tokens", "size", "created_at")]
_TAG_KEY = tags.c.name, tags.c.tag, tags.c.fingerprint
_IS_IMMUTABLE = sa.exists().where(
    *(tags.c[name] == immutable_tags.c[name] for name in ("namespace", "name", "tag"))
)
_TAG = (*_TAG_KEY, tags.c.artifact, tags.c.signer, tags.c.envelope, _IS_IMMUTABLE.label("immutable"))
_AMOUNT = sa.cast(sa.func.sum(daily_totals.c.amount), sa.Double)


def _page(db: Transaction, query: Any) -> Sequence[Any]:
    """One row more than a page, if there is a next."""
    return db.execute(query.limit(PAGE + 1)).all()


def totals_by_day(db: Transaction, namespaces: Collection[str] | None, first_day: int) -> Sequence[Any]:
    """Day, name and amount. Before the first day there are only changes in what is stored."""
    table = daily_totals.c
    query = sa.select(table.day, table.name, _AMOUNT).group_by(table.day, table.name)
    query = query.where((table.day >= first_day) | table.name.in_(LEVELS))
    return db.execute(query if namespaces is None else query.where(table.namespace.in_(namespaces))).all()


def totals_by_namespace(db: Transaction, namespaces: Collection[str], first_day: int) -> Sequence[Any]:
    table = daily_totals.c
    query = sa.select(table.namespace, table.name, _AMOUNT).group_by(table.namespace, table.name)
    query = query.where((table.day >= first_day) | table.name.in_(LEVELS))
    return db.execute(query.where(table.namespace.in_(namespaces))).all()


def quota_of(db: Transaction, namespaces: Collection[str]) -> dict[str, int]:
    return {
        row.namespace: row.bytes
        for row in db.execute(sa.select(quotas).where(quotas.c.namespace.in_(namespaces)))
    }


def use_by_day(
    db: Transaction, namespace: str, artifact: str, first_day: int
) -> list[tuple[int, str, float]]:
    """One artifact's, as in `totals_by_day`."""
    query = sa.select(daily_use).where(daily_use.c.namespace == namespace, daily_use.c.artifact == artifact)
    return [
        (row.day, *amount)
        for row in db.execute(query)
        if row.day >= first_day
        for amount in ((row.result, row.requests), ("tokens", row.tokens), ("microseconds", row.microseconds))
    ]


def is_used(db: Transaction, namespace: str) -> bool:
    return any(
        db.execute(
            sa.select(table.c.namespace).where(table.c.namespace == namespace).order_by(number).limit(1)
        ).first()
        for table, number in (
            (log_entries, log_entries.c.number),
            (artifacts, artifacts.c.id),
            (daily_totals, daily_totals.c.day),
        )
    )


def has_few_tags(db: Transaction, namespace: str) -> bool:
    query = sa.select(tags.c.name).where(tags.c.namespace == namespace).order_by(tags.c.name)
    return not db.execute(query.offset(FEW_TAGS).limit(1)).first()


def _tags_after(namespace: str, after: Sequence[str] | None) -> sa.Select[*tuple[Any, ...]]:
    query = sa.select(*_TAG).where(tags.c.namespace == namespace, tags.c.artifact.is_not(None))
    if after:
        place = map(sa.literal, after, (column.type for column in _TAG_KEY))
        query = query.where(sa.tuple_(*_TAG_KEY) > sa.tuple_(*place))
    return query.order_by(*_TAG_KEY)


def hashed_tags(db: Transaction, namespace: str, after: Sequence[str] | None) -> Iterator[Sequence[Any]]:
    """In order and in runs, the tags that may have a hash in place of a file's path."""
    while rows := db.execute(
        _tags_after(namespace, after).where(tags.c.tag.contains("---")).limit(_SCANNED_AT_ONCE)
    ).all():
        yield rows
        after = rows[-1].name, rows[-1].tag, rows[-1].fingerprint


def tag_page(
    db: Transaction,
    namespace: str,
    text: str,
    after: Sequence[str] | None,
    *,
    inside: bool,
    also: Collection[tuple[str, str]] = (),
) -> Sequence[Any]:
    """Those that start with the text or, reading every tag, have it `inside` or are `also` wanted.

    `after` is a row's key.
    """
    query = _tags_after(namespace, after)
    name, colon, tag = text.partition(":")
    if inside:
        spelled = tags.c.name + ":" + tags.c.tag
        has_words = sa.and_(sa.true(), *(spelled.icontains(word, autoescape=True) for word in text.split()))
        query = query.where(has_words | spelled.in_([":".join(wanted) for wanted in also]))
    elif text:
        column, start = (tags.c.tag, tag) if colon else (tags.c.name, name)
        # The range is for the index. No name has a character that sorts after z.
        within = (
            column.between(start, start + "z" * limits.NAME_LENGTH),
            column.startswith(start, autoescape=True),
        )
        query = query.where(*within, *([tags.c.name == name] if colon else []))
    found = query.limit(PAGE + 1).subquery()
    joined = sa.select(found, *_SUMMARY).join(artifacts, artifacts.c.id == found.c.artifact)
    return db.execute(joined.order_by(found.c.name, found.c.tag, found.c.fingerprint)).all()


def artifact_page(db: Transaction, namespace: str, before: int) -> Sequence[Any]:
    query = sa.select(artifacts.c.fingerprint, *_SUMMARY)
    query = query.where(artifacts.c.namespace == namespace, artifacts.c.id < before)
    return _page(db, query.order_by(artifacts.c.id.desc()))


def tags_of(db: Transaction, namespace: str, digests: Collection[str]) -> Sequence[Any]:
    query = sa.select(artifacts.c.digest, *_TAG).join_from(artifacts, tags)
    rows = db.execute(query.where(artifacts.c.namespace == namespace, artifacts.c.digest.in_(digests)))
    return sorted(rows, key=lambda row: (row.name, row.tag))


def siblings(db: Transaction, row: Any) -> list[Any]:
    """The artifacts with another fingerprint that share a tag or the prompt with this one, oldest first."""
    ours = tags.alias()
    same_tag = sa.select(tags.c.artifact).where(
        ours.c.artifact == row.id, *(tags.c[name] == ours.c[name] for name in ("namespace", "name", "tag"))
    )
    same_prompt = (artifacts.c.namespace == row.namespace) & (artifacts.c.prompt == row.prompt)
    conditions = (
        artifacts.c.id.in_(same_tag) & (artifacts.c.fingerprint != row.fingerprint),
        # Two ranges of the index, where `!=` would walk over this fingerprint's artifacts.
        same_prompt & (artifacts.c.fingerprint < row.fingerprint),
        same_prompt & (artifacts.c.fingerprint > row.fingerprint),
    )
    found = {other.id: other for each in conditions for other in db.execute(sa.select(artifacts).where(each))}
    return [found[number] for number in sorted(found)]


def last_reads(db: Transaction, numbers: Collection[int]) -> dict[int, float]:
    """When each of some artifacts was last pulled or grafted. One that never was is left out."""

    def latest(column: sa.Column[Any]) -> sa.Select[*tuple[Any, ...]]:
        table = column.table.c
        same = table.namespace == artifacts.c.namespace, table.artifact == artifacts.c.digest
        last = sa.select(sa.func.max(column)).where(*same).scalar_subquery()
        return sa.select(artifacts.c.id, last).where(artifacts.c.id.in_(numbers))

    # An earlier release fills only `reads`.
    times = list(db.execute(latest(reads.c.time)))
    if has_table(db, read_artifacts):
        marked = sa.select(read_artifacts.c.artifact, read_artifacts.c.time)
        times += db.execute(marked.where(read_artifacts.c.artifact.in_(numbers)))
    found: dict[int, float] = {}
    for number, time in times:
        if time is not None:
            found[number] = max(time, found.get(number, time))
    # The counts outlast both, but have only the day.
    for number, day in db.execute(latest(daily_use.c.day).where(artifacts.c.id.not_in(found))):
        if day is not None:
            found[number] = day * DAY
    return found


def envelopes(db: Transaction, numbers: Collection[int], kind: str = "") -> dict[int, list[bytes]]:
    """The attestations of each of some artifacts, or only those of one kind."""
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
    """Which of some artifacts has which of some chunks."""
    query = sa.select(artifact_chunks).where(artifact_chunks.c.artifact.in_(numbers))
    return {
        (row.artifact, row.digest)
        for batch in batches(digests)
        for row in db.execute(query.where(artifact_chunks.c.digest.in_(batch)))
    }


def damaged(db: Transaction, numbers: Collection[int]) -> set[int]:
    """Those of some artifacts that have a chunk with no live object."""
    # As a scalar, it is a probe for each chunk. A planner may join `NOT EXISTS` to all of the objects.
    live = sa.select(objects.c.key).where(REFERS, IS_LIVE).limit(1).scalar_subquery()
    query = sa.select(artifact_chunks.c.artifact).where(
        artifact_chunks.c.artifact.in_(numbers), live.is_(None)
    )
    return set(db.execute(query.distinct()).scalars())


def withdrawals(db: Transaction) -> Sequence[Any]:
    """Every retirement, revocation and dispute in the log, oldest first."""
    query = sa.select(log_entries).where(IS_NOTICE, log_entries.c.event != log_format.NOTICE)
    return db.execute(query.order_by(log_entries.c.number)).all()


def entries_of(db: Transaction, namespace: str, signed: Collection[Digest]) -> dict[Digest, int]:
    """The index of the first log entry of each of some attestations that has one."""
    columns = log_entries.c.attestation, log_entries.c.namespace, log_entries.c.number
    query = sa.select(*columns).order_by(log_entries.c.number.desc())
    return {
        row.attestation: row.number
        for batch in batches(signed)
        for row in db.execute(query.where(log_entries.c.attestation.in_(batch)))
        if row.namespace == namespace
    }


def _newest(db: Transaction, before: int, *where: Any) -> Sequence[Any]:
    query = sa.select(log_entries).where(log_entries.c.number < before, *where)
    return _page(db, query.order_by(log_entries.c.number.desc()))


def log_page(db: Transaction, scopes: Collection[str], before: int) -> list[Any]:
    rows = [row for scope in scopes for row in _newest(db, before, log_entries.c.namespace == scope)]
    return sorted(rows, key=lambda row: -row.number)[: PAGE + 1]


def dispute_page(db: Transaction, namespace: str, before: int) -> Sequence[Any]:
    # As an expression, the namespace cannot lead the planner away from the index of notices.
    here = (log_entries.c.namespace + "") == namespace
    return _newest(db, before, IS_NOTICE, log_entries.c.event == log_format.DISPUTE, here)


def log_of(db: Transaction, namespace: str, artifact: str, signed: Collection[str], before: int) -> list[Any]:
    """Of what an earlier release logged, only the entries of the `signed` attestations are found."""
    subjects = (
        log_subjects.c.namespace == namespace,
        log_subjects.c.artifact == artifact,
        log_subjects.c.number < before,
    )
    listed = sa.select(log_subjects.c.number).where(*subjects).order_by(log_subjects.c.number.desc())
    numbers = db.execute(listed.limit(PAGE + 1)).scalars().all()
    rows = {
        row.number: row
        for chosen in (log_entries.c.number.in_(numbers), log_entries.c.attestation.in_(signed))
        for row in db.execute(sa.select(log_entries).where(chosen))
        if row.namespace == namespace and row.number < before
    }
    return [rows[number] for number in sorted(rows, reverse=True)][: PAGE + 1]


def readers_of(db: Transaction, namespace: str, artifact: str, since: float) -> Sequence[Any]:
    last = sa.func.max(reads.c.time).label("time")
    query = sa.select(reads.c.actor, reads.c.purpose, last).group_by(reads.c.actor, reads.c.purpose)
    query = query.where(reads.c.namespace == namespace, reads.c.artifact == artifact).having(last >= since)
    return db.execute(query.order_by(last.desc()).limit(PAGE + 1)).all()
