"""The page of one artifact."""

from dataclasses import dataclass
from typing import Any

from kvgraft.errors import NotFound
from kvgraft.formats import fingerprint
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.rpc.calls import Right
from kvgraft.trust.decision import Standing
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts, browsing
from kvgraft_registry.catalog.database import now
from kvgraft_registry.catalog.removing import erasure
from kvgraft_registry.web import commands, pages
from kvgraft_registry.web.history import History, spell_time
from kvgraft_registry.web.standing import Judge, load_artifact
from kvgraft_registry.web.visit import Visit
from kvgraft_registry.web.withdrawals import Withdrawals


@dataclass(frozen=True, slots=True)
class _Sibling:
    """An artifact of the same tag or prompt, for another machine."""

    digest: str
    fingerprint: Fingerprint
    has_same_prompt: bool
    standing: Standing


def _row(visit: Visit) -> Any:
    digest = visit.text("digest")
    if row := artifacts.find(visit.db, visit.namespace, digest):
        return row
    if tombstones := erasure.tombstones(visit.db, visit.namespace, digest):
        last = tombstones[-1]
        raise NotFound(f"{digest:.19} was erased by {last.actor}, at {spell_time(last.time)} UTC")
    raise NotFound(
        f"there is no artifact {digest:.19} in the namespace {visit.namespace}: it may have been removed"
    )


def _siblings(visit: Visit, judge: Judge, row: Any) -> list[_Sibling]:
    others = browsing.siblings(visit.db, row) if row.kind == "state" else []
    standings = judge.of_rows(others)
    return [
        _Sibling(
            other.digest,
            fingerprint.parse(other.fingerprint_fields),
            other.prompt == row.prompt,
            standings[other.id],
        )
        for other in others
    ]


def _use(visit: Visit, row: Any) -> dict[str, Any]:
    db = visit.db
    period = visit.period
    readers = None
    if visit.caller.can(Right.ADMIN, visit.namespace):
        readers = browsing.readers_of(db, visit.namespace, row.digest, now(db) - visit.settings.reads_seconds)
    return {
        "period": period,
        "history": History.of(browsing.use_by_day(db, visit.namespace, row.digest, period.first_day), period),
        "last_read": browsing.last_reads(db, [row.id]).get(row.id),
        "readers": readers,
        "most_readers": browsing.PAGE,
    }


def artifact(visit: Visit) -> dict[str, Any]:
    db = visit.db
    namespace = visit.namespace
    row = _row(visit)
    found = load_artifact(db, row)
    [summary] = artifacts.list_page(
        db, pb.ListArtifactsRequest(namespace=namespace, digest=row.digest)
    ).artifacts
    withdrawals = Withdrawals(visit)
    judge = Judge(visit, withdrawals)
    signed = [each.digest for each in found.attestations]
    logged = browsing.log_of(db, namespace, row.digest, signed, visit.before)
    reference = f"{namespace}/{row.digest}"
    standing = judge.of_artifact(row.id, found)
    match = None
    if standing.deposit and found.kind == "state":
        match = commands.to_match(found, standing.deposit.claim, reference)
    return (
        pages.entries(visit, withdrawals, logged)
        | _use(visit, row)
        | {
            "row": row,
            "artifact": found,
            "summary": summary,
            "standing": standing,
            "has_own_policy": visit.client is not None,
            "disputes": judge.disputes_of(found),
            "tags": pages.shown_tags(visit, judge, browsing.tags_of(db, namespace, [row.digest])),
            "siblings": _siblings(visit, judge, row),
            "reference": reference,
            "match": match,
        }
    )
