"""What a namespace stores and saves: quotas, statistics, and the reports that clients send."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kvgraft.catalog.group import CallGroup, new_id
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Usage:
    """What a namespace stores, after compression."""

    namespace: str
    stored_bytes: int
    quota_bytes: int | None


@dataclass(frozen=True, slots=True)
class Stats:
    """The use of some artifacts, on the word of the clients that grafted them, and their size."""

    namespace: str
    key: str
    """The namespace, an artifact's or a fingerprint's digest, or a day in UTC as 2026-01-31."""
    tags: tuple[str, ...]
    """An artifact's."""
    hits: int
    misses: Mapping[str, int]
    """By the `kind` of their reason."""
    tokens_grafted: int
    seconds_saved: float
    """The time that those tokens took in their deposits."""
    artifacts: int
    """Those that are stored now. For a day, those of them that were first stored on it."""
    size: int
    """Their uncompressed bytes, with a shared chunk counted for each."""
    unread_artifacts: int
    """Those that nobody is known to have pulled or grafted."""
    unread_size: int
    unique_size: int | None
    """For a namespace: `size` with each chunk counted once."""
    stored_bytes: int | None
    """For a namespace or an artifact: its chunks after compression."""
    prompt_tokens: int
    """The tokens of every prompt that was run. For an artifact, of those that grafted it."""
    tokens_from_memory: int
    """Those of them whose state a worker already had in memory."""
    tokens_from_registry: int
    """Those of them whose state a worker read from the registry, or from its local cache on disk."""
    unneeded_bytes: int | None
    """For a namespace: the stored bytes that no artifact needs, which await `gc`."""


@dataclass(slots=True)
class RequestCounts:
    """A process's requests with one fingerprint, artifact and result."""

    fingerprint: str
    artifact: str
    result: str
    """`hit`, or the kind of a miss."""
    requests: int = 0
    tokens: int = 0
    microseconds_saved: int = 0


@dataclass(slots=True)
class TokenCounts:
    """The tokens of a process's prompts with one fingerprint and artifact, by where their state came from."""

    fingerprint: str
    artifact: str
    total: int = 0
    from_memory: int = 0
    from_registry: int = 0


@dataclass(frozen=True, slots=True)
class UseReport:
    """Counts for a namespace's statistics. A report that arrives twice is counted once, by its id."""

    namespace: str
    requests: Sequence[RequestCounts]
    tokens: Sequence[TokenCounts]
    id: str = field(default_factory=new_id)


@dataclass(slots=True)
class LookupCounts:
    """The lookups that a process answered by itself, which the registry's metrics would otherwise miss."""

    results: dict[str, int] = field(default_factory=dict)
    tokens: int = 0
    size: int = 0


def _stats(namespace: str, row: pb.Stats) -> Stats:
    return Stats(
        namespace=namespace,
        key=row.key,
        tags=tuple(row.tags),
        hits=row.hits,
        misses=dict(sorted(row.misses.items())),
        tokens_grafted=row.tokens_grafted,
        seconds_saved=row.seconds_saved,
        artifacts=row.artifacts,
        size=row.size,
        unread_artifacts=row.unread_artifacts,
        unread_size=row.unread_size,
        unique_size=row.unique_size if row.HasField("unique_size") else None,
        stored_bytes=row.stored_bytes if row.HasField("stored_bytes") else None,
        prompt_tokens=row.prompt_tokens,
        tokens_from_memory=row.tokens_from_memory,
        tokens_from_registry=row.tokens_from_registry,
        unneeded_bytes=row.unneeded_bytes if row.HasField("unneeded_bytes") else None,
    )


class UsageCalls(CallGroup):
    """`catalog.usage`."""

    def get(self, namespace: str) -> Usage:
        reply = self._service.call(pb.GetUsageRequest(namespace=namespace), pb.GetUsageResponse)
        quota_bytes = reply.quota_bytes if reply.HasField("quota_bytes") else None
        return Usage(namespace, reply.stored_bytes, quota_bytes)

    def store_keeps_deleted(self, namespace: str) -> bool:
        """Whether the bucket keeps old versions of its objects, so that deleting frees nothing."""
        return self._service.call(pb.GetUsageRequest(namespace=namespace), pb.GetUsageResponse).keeps_deleted

    def set_quota(self, namespace: str, quota_bytes: int | None) -> None:
        request = pb.SetQuotaRequest(namespace=namespace, quota_bytes=quota_bytes)
        self._service.call(request, pb.SetQuotaResponse)

    def stats(self, namespace: str, by: str, since: float) -> Iterator[Stats]:
        request = pb.GetStatsRequest(namespace=namespace, by=by, since=since)
        for page in pages(self._service, request, pb.GetStatsResponse):
            yield from (_stats(namespace, row) for row in page.rows)

    def report_use(self, report: UseReport) -> None:
        """Add a report to the namespace's statistics. It fails fast."""
        request = pb.ReportUseRequest(namespace=report.namespace, id=report.id)
        for counts in report.requests:
            request.uses.add(
                fingerprint=counts.fingerprint,
                artifact=counts.artifact,
                result=counts.result,
                requests=counts.requests,
                tokens=counts.tokens,
                microseconds=counts.microseconds_saved,
            )
        for tokens in report.tokens:
            request.prompts.add(
                fingerprint=tokens.fingerprint,
                artifact=tokens.artifact,
                total=tokens.total,
                from_memory=tokens.from_memory,
                from_registry=tokens.from_registry,
            )
        self._service.call(request, pb.ReportUseResponse, fail_fast=True)

    def report_lookups(self, namespace: str, counts: LookupCounts, used_artifacts: Sequence[str]) -> None:
        """Tell the registry of lookups that were not sent, and which artifacts they found. It fails fast."""
        request = pb.ReportLookupsRequest(
            namespace=namespace,
            results=counts.results,
            tokens=counts.tokens,
            bytes=counts.size,
            artifacts=used_artifacts,
        )
        self._service.call(request, pb.ReportLookupsResponse, fail_fast=True)
