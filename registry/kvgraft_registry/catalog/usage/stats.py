"""What a namespace has saved, by its clients' reports, and what it stores."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import totals
from kvgraft_registry.catalog.artifacts import list_page
from kvgraft_registry.catalog.chunks import IS_LIVE, REFERS
from kvgraft_registry.catalog.database import Transaction, has_table, insert_many, now
from kvgraft_registry.catalog.database.statements import dialect_insert
from kvgraft_registry.catalog.schema import artifacts, daily_prompts, daily_use, objects, use_reports
from kvgraft_registry.catalog.totals import DAY, PROMPT_TOKENS, day_of
from kvgraft_registry.catalog.usage import reads

GROUPINGS = ("namespace", "artifact", "fingerprint", "day")
COUNTS = ("requests", "tokens", "microseconds")

_KEPT_DAYS, _REPORTS_KEPT_DAYS = 400, 2
_EXPIRY_BATCH = 10_000
_NO_ARTIFACT = Digest.from_raw(bytes(32))


def _add_rows(db: Transaction, table: sa.Table, namespace: str, day: int, counted: Sequence[Any]) -> None:
    """Add a report's messages to a day's rows, whose columns have the names of their fields."""
    keys = [column.name for column in table.primary_key if column.name not in ("namespace", "day")]
    counts = [column.name for column in table.c if not column.primary_key]
    insert = dialect_insert(db, table).values(namespace=namespace, day=day)
    sums = {name: table.c[name] + insert.excluded[name] for name in counts}
    rows = (
        {name: getattr(each, name) for name in (*keys, *counts)} | {"artifact": each.artifact or _NO_ARTIFACT}
        # In one order, or two reports could each wait for a row that the other has locked.
        for each in sorted(counted, key=attrgetter(*keys))
    )
    insert_many(db, insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums), rows)


def add(db: Transaction, report: pb.ReportUseRequest) -> None:
    time, first = now(db), dialect_insert(db, use_reports).on_conflict_do_nothing()
    counted = db.execute(first.values(id=report.id, time=time), execution_options={"preserve_rowcount": True})
    if not counted.rowcount:
        return
    amounts: Counter[str] = Counter()
    _add_rows(db, daily_use, report.namespace, day_of(time), report.uses)
    for use in report.uses:
        amounts.update({use.result: use.requests, "tokens": use.tokens, "microseconds": use.microseconds})
    if has_table(db, daily_prompts):
        _add_rows(db, daily_prompts, report.namespace, day_of(time), report.prompts)
        for tokens in report.prompts:
            amounts.update({name: getattr(tokens, count) for count, name in PROMPT_TOKENS.items()})
    totals.add(db, report.namespace, amounts)


def _expire_oldest_day(db: Transaction, table: sa.Table, time: float) -> bool:
    oldest = db.execute(sa.select(sa.func.min(table.c.day))).scalar() if has_table(db, table) else None
    if oldest is None or oldest >= day_of(time) - _KEPT_DAYS:
        return False
    db.execute(sa.delete(table).where(table.c.day == oldest))
    return True


def expire(db: Transaction, time: float) -> bool:
    """Remove some of what is too old at `time`. Return whether there may be more."""
    expired = [_expire_oldest_day(db, table, time) for table in (daily_use, daily_prompts)]
    old = sa.select(use_reports.c.id).where(use_reports.c.time < time - _REPORTS_KEPT_DAYS * DAY)
    gone = sa.delete(use_reports).where(use_reports.c.id.in_(old.limit(_EXPIRY_BATCH).correlate(None)))
    return db.execute(gone).rowcount == _EXPIRY_BATCH or any(expired)


def _use(db: Transaction, request: pb.GetStatsRequest, rows: dict[Any, pb.Stats], *among: Any) -> None:
    key, result = daily_use.c[request.by], daily_use.c.result
    query = sa.select(key, result, *(sa.func.sum(daily_use.c[name]) for name in COUNTS)).group_by(key, result)
    query = query.where(daily_use.c.namespace == request.namespace, daily_use.c.day >= day_of(request.since))
    for found, outcome, requests, tokens, microseconds in db.execute(query.where(*among)):
        if outcome == "hit":
            rows[found].hits, rows[found].tokens_grafted = int(requests), int(tokens)
            rows[found].seconds_saved = int(microseconds) / 1e6
        else:
            rows[found].misses[outcome] = int(requests)


def _prompts(db: Transaction, request: pb.GetStatsRequest, rows: dict[Any, pb.Stats], *among: Any) -> None:
    if not has_table(db, daily_prompts):
        return
    table = daily_prompts.c
    query = sa.select(table[request.by], *(sa.func.sum(table[count]) for count in PROMPT_TOKENS))
    query = query.where(table.namespace == request.namespace, table.day >= day_of(request.since), *among)
    for found, *sums in db.execute(query.group_by(table[request.by])):
        for name, amount in zip(PROMPT_TOKENS.values(), sums, strict=True):
            setattr(rows[found], name, int(amount))


def _sizes(db: Transaction, request: pb.GetStatsRequest, rows: dict[Any, pb.Stats], *among: Any) -> None:
    day = sa.cast(artifacts.c.created_at, sa.BigInteger) // sa.literal_column(str(DAY), sa.BigInteger)
    key = day if request.by == "day" else artifacts.c["digest" if request.by == "artifact" else request.by]
    each = sa.select(key.label("key"), reads.is_unread(db).label("unread"), artifacts.c.size)
    each = each.where(artifacts.c.namespace == request.namespace, *among)
    inner = (each.where(day >= day_of(request.since)) if request.by == "day" else each).subquery()
    query = sa.select(inner.c.key, inner.c.unread, sa.func.count(), sa.func.sum(inner.c.size))
    for found, unread, count, size in db.execute(query.group_by(inner.c.key, inner.c.unread)):
        rows[found].artifacts += count
        rows[found].size += int(size)
        if unread:
            rows[found].unread_artifacts, rows[found].unread_size = count, int(size)


def _add_chunk_sizes(db: Transaction, namespace: str, row: pb.Stats) -> None:
    each = sa.select(sa.exists().where(REFERS).label("is_needed"), objects.c.size, objects.c.stored_size)
    inner = each.where(objects.c.namespace == namespace, IS_LIVE).subquery()
    query = sa.select(inner.c.is_needed, sa.func.sum(inner.c.size), sa.func.sum(inner.c.stored_size))
    row.unique_size = row.stored_bytes = row.unneeded_bytes = 0
    for is_needed, size, stored_size in db.execute(query.group_by(inner.c.is_needed)):
        if is_needed:
            row.unique_size = int(size)
            row.stored_bytes = int(stored_size)
        else:
            row.unneeded_bytes = int(stored_size)


def _of_artifacts(db: Transaction, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
    paging = {name: getattr(request, name) for name in ("namespace", "page_size", "page_token")}
    listed = list_page(db, pb.ListArtifactsRequest(**paging))
    rows = {
        a.digest: pb.Stats(key=a.digest, tags=a.tags, stored_bytes=a.stored_bytes) for a in listed.artifacts
    }
    _use(db, request, rows, daily_use.c.artifact.in_(rows))
    _prompts(db, request, rows, daily_prompts.c.artifact.in_(rows))
    _sizes(db, request, rows, artifacts.c.digest.in_(rows))
    return pb.GetStatsResponse(rows=rows.values(), next_page_token=listed.next_page_token)


def page(db: Transaction, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
    if request.by == "artifact":
        return _of_artifacts(db, request)
    rows: dict[Any, pb.Stats] = defaultdict(pb.Stats)
    _use(db, request, rows)
    _prompts(db, request, rows)
    _sizes(db, request, rows)
    if request.by == "namespace":
        _add_chunk_sizes(db, request.namespace, rows[request.namespace])
    for key, row in rows.items():
        row.key = datetime.fromtimestamp(key * DAY, UTC).date().isoformat() if request.by == "day" else key
    return pb.GetStatsResponse(rows=sorted(rows.values(), key=lambda row: row.key))
