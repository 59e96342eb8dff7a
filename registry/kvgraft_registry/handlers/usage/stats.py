"""Taking clients' counts, and giving statistics."""

from typing import get_args

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.connection.misses import MissKind
from kvgraft.errors import InvalidInput
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.usage import stats
from kvgraft_registry.handlers.call import Call, check_id

_RESULTS = ("hit", *get_args(MissKind))
_LARGEST_COUNT = 1 << 40  # So that no sum overflows.
_LATEST_TIME = 1 << 37


def _check_report(request: pb.ReportUseRequest) -> None:
    limits.require_at_most(limits.BATCH, len(request.uses), "counts in a report")
    check_id(request.id)
    for use in request.uses:
        Digest(use.fingerprint)
        limits.require_at_most(_LARGEST_COUNT, max(getattr(use, name) for name in stats.COUNTS), "a count")
        if use.result not in _RESULTS:
            raise InvalidInput(f"{use.result!r:.40} is neither a hit nor a reason for a miss")
    limits.require_at_most(limits.BATCH, len(request.prompts), "counts in a report")
    for tokens in request.prompts:
        Digest(tokens.fingerprint)
        if tokens.artifact:
            Digest(tokens.artifact)
        limits.require_at_most(_LARGEST_COUNT, tokens.total, "a count")
        if tokens.from_memory + tokens.from_registry > tokens.total:
            raise InvalidInput("a report has more tokens that were not computed than prompt tokens")


def report(call: Call, request: pb.ReportUseRequest) -> pb.ReportUseResponse:
    _check_report(request)
    grafted = [Digest(use.artifact) for use in request.uses if use.artifact]
    with call.database.write() as db:
        stats.add(db, request)
    # Retention must hear of what was grafted with no lookup.
    call.reads.add_reported(request.namespace, grafted, call.caller.label)
    return pb.ReportUseResponse()


def get(call: Call, request: pb.GetStatsRequest) -> pb.GetStatsResponse:
    if request.by not in stats.GROUPINGS:
        raise InvalidInput(
            f"statistics are by namespace, artifact, fingerprint or day, not {request.by!r:.40}"
        )
    if not 0 <= request.since < _LATEST_TIME:
        raise InvalidInput("the time to start from is out of range")
    call.reads.flush()
    with call.database.read() as db:
        return stats.page(db, request)
