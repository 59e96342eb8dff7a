"""What a namespace has saved, by its clients' reports, and what it stores."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any, TypeAlias

import sqlalchemy as sa
from google.protobuf.message import Message

from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.artifacts import list_page
from kvgraft_registry.catalog.conditions import IS_LIVE, IS_NEEDED
from kvgraft_registry.catalog.database import Condition, Transaction, accumulate, dialect_insert, now
from kvgraft_registry.catalog.schema import artifacts, daily_prompts, daily_use, objects, use_reports
from kvgraft_registry.catalog.totals import DAY, PROMPT_TOKENS, day_of
from kvgraft_registry.catalog.usage import reads

GROUPINGS = ("namespace", "artifact", "fingerprint", "day")
COUNTS = ("requests", "tokens", "microseconds")

_KEPT_DAYS = 400
_REPORTS_KEPT_DAYS = 2
_EXPIRY_BATCH = 10_000
_NO_ARTIFACT = Digest.from_raw(bytes(32))
"""Stands for none, since the column is part of a primary key."""

_Groups: TypeAlias = dict[str | int, pb.Stats]
"""The statistics so far, by what a request groups them by: a namespace, a digest or a day."""


# Counting.


def add(db: Transaction, report: pb.ReportUseRequest) -> None:
    """Count a client's report, unless it has been counted."""
    time = now(db)
    remember = dialect_insert(db, use_reports).values(id=report.id, time=time).on_conflict_do_nothing()
    if not db.execute(remember, execution_options={"preserve_rowcount": True}).rowcount:
        return
    _add_to_day(db, daily_use, report.namespace, day_of(time), report.uses)
    _add_to_day(db, daily_prompts, report.namespace, day_of(time), report.prompts)
    amounts: Counter[str] = Counter()
    for use in report.uses:
        amounts[use.result] += use.requests
        amounts["tokens"] += use.tokens
        amounts["microseconds"] += use.microseconds
    for tokens in report.prompts:
        for field, total in PROMPT_TOKENS.items():
            amounts[total] += getattr(tokens, field)
    totals.add(db, report.namespace, amounts)


def _add_to_day(
    db: Transaction, table: sa.Table, namespace: str, day: int, counts: Sequence[Message]
) -> None:
    """Add a report's messages to a day's rows, whose columns have the names of their fields."""
    shared = {"namespace": namespace, "day": day}
    fields = [column.name for column in table.c if column.name not in shared]
    keys = [column.name for column in table.primary_key if column.name not in shared]
    rows = []
    # In one order, or two reports could each wait for a row that the other has locked.
    for message in sorted(counts, key=attrgetter(*keys)):
        row = shared | {name: getattr(message, name) for name in fields}
        row["artifact"] = row["artifact"] or _NO_ARTIFACT
        rows.append(row)
    accumulate(db, table, rows)


def expire(db: Transaction, time: float) -> bool:
    """Remove some of what is too old at `time`. Returns whether there may be more."""
    had_old_use = _expire_oldest_day(db, daily_use, time)
    had_old_prompts = _expire_oldest_day(db, daily_prompts, time)
    old = sa.select(use_reports.c.id).where(use_reports.c.time < time - _REPORTS_KEPT_DAYS * DAY)
    batch = old.limit(_EXPIRY_BATCH).correlate(None)
    removed = db.execute(sa.delete(use_reports).where(use_reports.c.id.in_(batch))).rowcount
    return had_old_use or had_old_prompts or removed == _EXPIRY_BATCH


def _expire_oldest_day(db: Transaction, table: sa.Table, time: float) -> bool:
    oldest = db.execute(sa.select(sa.func.min(table.c.day))).scalar()
    if oldest is None or oldest >= day_of(time) - _KEPT_DAYS:
        return False
    db.execute(sa.delete(table).where(table.c.day == oldest))
    return True


# Reading.


def page(db: Transaction, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
    if request.by == "artifact":
        return _page_by_artifact(db, request)
    groups: _Groups = defaultdict(pb.Stats)
    _fill_use(db, request, groups)
    _fill_prompts(db, request, groups)
    _fill_sizes(db, request, groups)
    if request.by == "namespace":
        _fill_chunk_sizes(db, request.namespace, groups[request.namespace])
    for key, stats in groups.items():
        if isinstance(key, int):
            stats.key = datetime.fromtimestamp(key * DAY, UTC).date().isoformat()
        else:
            stats.key = key
    return pb.GetStatsResponse(rows=sorted(groups.values(), key=lambda stats: stats.key))


def _page_by_artifact(db: Transaction, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
    listing = pb.ListArtifactsRequest(
        namespace=request.namespace, page_size=request.page_size, page_token=request.page_token
    )
    listed = list_page(db, listing)
    groups: _Groups = {
        each.digest: pb.Stats(key=each.digest, tags=each.tags, stored_bytes=each.stored_bytes)
        for each in listed.artifacts
    }
    _fill_use(db, request, groups, daily_use.c.artifact.in_(groups))
    _fill_prompts(db, request, groups, daily_prompts.c.artifact.in_(groups))
    _fill_sizes(db, request, groups, artifacts.c.digest.in_(groups))
    return pb.GetStatsResponse(rows=groups.values(), next_page_token=listed.next_page_token)


def _fill_use(db: Transaction, request: pb.GetStatsRequest, groups: _Groups, *among: Condition) -> None:
    """Fill in the hits and the misses."""
    columns = daily_use.c
    query = (
        sa.select(columns[request.by], columns.result, *(sa.func.sum(columns[name]) for name in COUNTS))
        .where(columns.namespace == request.namespace, columns.day >= day_of(request.since), *among)
        .group_by(columns[request.by], columns.result)
    )
    for key, result, requests, tokens, microseconds in db.execute(query):
        stats = groups[key]
        if result == "hit":
            stats.hits = int(requests)
            stats.tokens_grafted = int(tokens)
            stats.seconds_saved = int(microseconds) / 1e6
        else:
            stats.misses[result] = int(requests)


def _fill_prompts(db: Transaction, request: pb.GetStatsRequest, groups: _Groups, *among: Condition) -> None:
    """Fill in where the prompts' tokens came from."""
    columns = daily_prompts.c
    query = (
        sa.select(columns[request.by], *(sa.func.sum(columns[count]) for count in PROMPT_TOKENS))
        .where(columns.namespace == request.namespace, columns.day >= day_of(request.since), *among)
        .group_by(columns[request.by])
    )
    for key, *sums in db.execute(query):
        for field, amount in zip(PROMPT_TOKENS.values(), sums, strict=True):
            setattr(groups[key], field, int(amount))


def _fill_sizes(db: Transaction, request: pb.GetStatsRequest, groups: _Groups, *among: Condition) -> None:
    """Fill in the number and the size of the artifacts, and of those that nobody has read."""
    conditions = [artifacts.c.namespace == request.namespace, *among]
    group: sa.ColumnElement[Any]
    if request.by == "day":
        group = sa.cast(artifacts.c.created_at, sa.BigInteger) // sa.literal_column(str(DAY), sa.BigInteger)
        conditions.append(group >= day_of(request.since))
    elif request.by == "artifact":
        group = artifacts.c.digest
    else:
        group = artifacts.c[request.by]
    columns = (group.label("key"), reads.IS_UNREAD.label("is_unread"), artifacts.c.size)
    each = sa.select(*columns).where(*conditions).subquery()
    query = sa.select(each.c.key, each.c.is_unread, sa.func.count(), sa.func.sum(each.c.size))
    for key, is_unread, count, size in db.execute(query.group_by(each.c.key, each.c.is_unread)):
        stats = groups[key]
        stats.artifacts += count
        stats.size += int(size)
        if is_unread:
            stats.unread_artifacts = count
            stats.unread_size = int(size)


def _fill_chunk_sizes(db: Transaction, namespace: str, stats: pb.Stats) -> None:
    """Fill in what the live chunks take up, with each counted once however many artifacts share it."""
    columns = (IS_NEEDED.label("is_needed"), objects.c.size, objects.c.stored_size)
    each = sa.select(*columns).where(objects.c.namespace == namespace, IS_LIVE).subquery()
    query = sa.select(each.c.is_needed, sa.func.sum(each.c.size), sa.func.sum(each.c.stored_size))
    # A field that is set to zero is sent, and one that is not set is unknown.
    stats.unique_size = 0
    stats.stored_bytes = 0
    stats.unneeded_bytes = 0
    for is_needed, size, stored_size in db.execute(query.group_by(each.c.is_needed)):
        if is_needed:
            stats.unique_size = int(size)
            stats.stored_bytes = int(stored_size)
        else:
            stats.unneeded_bytes = int(stored_size)
