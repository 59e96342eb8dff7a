"""Letting go of old and unused artifacts, and of the chunks that nothing needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from kvgraft.catalog.group import CallGroup, batches, moment
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb

_PAGE_SECONDS = 5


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
    chunks: int
    chunk_bytes: int
    orphans: int
    orphan_bytes: int
    removals: tuple[Removal, ...]
    """One for each of those artifacts."""


def _removal(row: pb.Removal) -> Removal:
    return Removal(
        namespace=row.namespace,
        digest=row.digest,
        names=tuple(row.names),
        tags=tuple(row.tags),
        size=row.size,
        created_at=moment(row.created_at),
        used_at=moment(row.used_at),
        rules=tuple(row.rules),
    )


class RetentionCalls(CallGroup):
    """`catalog.retention`."""

    def collect(
        self,
        namespace: str,
        *,
        dry_run: bool,
        keep_last: int | None,
        unused_for: timedelta | None,
        sweep: bool,
        grace: timedelta,
        adopt_store: bool,
    ) -> Collected:
        """Run a collection in a namespace or, with `*`, in every one."""
        request = pb.CollectRequest(
            namespace=namespace,
            dry_run=dry_run,
            keep_last=keep_last,
            unused_seconds=unused_for.total_seconds() if unused_for else 0,
            sweep=sweep,
            grace_seconds=grace.total_seconds(),
            adopt_store=adopt_store,
            page_seconds=_PAGE_SECONDS,
        )
        done = list(pages(self._service, request, pb.CollectResponse))
        return Collected(
            artifacts=sum(page.artifacts for page in done),
            chunks=sum(page.chunks for page in done),
            chunk_bytes=sum(page.chunk_bytes for page in done),
            orphans=sum(page.orphans for page in done),
            orphan_bytes=sum(page.orphan_bytes for page in done),
            removals=tuple(_removal(row) for page in done for row in page.removals),
        )

    def expire(self, namespace: str, digests: Sequence[str], unused_seconds: float) -> int:
        """Remove those of these artifacts that nobody has used for so long. Returns how many went."""
        count = 0
        for batch in batches(digests):
            request = pb.ExpireArtifactsRequest(
                namespace=namespace, digests=batch, unused_seconds=unused_seconds
            )
            while removed := self._service.call(request, pb.ExpireArtifactsResponse).removed:
                count += len(removed)
        return count
