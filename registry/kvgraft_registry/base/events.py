"""What handlers tell a monitor. Nobody listens to an embedded registry."""

from collections.abc import Callable
from typing import Literal

from kvgraft.v1 import registry_pb2 as pb


class Events:
    """A listener that ignores everything. A server's metrics override its methods."""

    def called(self, method: str, status: str, seconds: float) -> None: ...

    def hit(
        self,
        by: Literal["prefix", "name"],
        digest: str,
        manifest: Callable[[], bytes | None],
        steps: int | None = None,
    ) -> None:
        """Note that an artifact's first `steps`, or all of them, were offered for a graft."""

    def reported(self, report: pb.ReportLookupsRequest) -> None:
        """Note the lookups that a client answered by itself."""

    def missed(self, reply: pb.LookupPrefixResponse) -> None: ...

    def deduplicated(self, size: int) -> None: ...

    def damaged(self, where: Literal["upload", "store"]) -> None: ...

    def diverged(self) -> None: ...

    def disputed(self) -> None: ...

    def collected(self, reply: pb.CollectResponse) -> None: ...
