"""What handlers tell a monitor. Nobody listens to an embedded registry."""

from typing import Literal

from kvgraft.v1 import registry_pb2 as pb


class Events:
    def called(self, method: str, status: str, seconds: float) -> None: ...

    def hit(self, by: Literal["prefix", "name"], manifest: bytes, steps: int | None = None) -> None:
        """An artifact's first `steps`, or all, were offered for a graft."""

    def missed(self, reply: pb.LookupPrefixResponse) -> None: ...

    def deduplicated(self, size: int) -> None: ...

    def damaged(self, where: Literal["upload", "store"]) -> None: ...

    def diverged(self) -> None: ...

    def disputed(self) -> None: ...

    def collected(self, reply: pb.CollectResponse) -> None: ...
