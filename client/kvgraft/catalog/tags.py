"""Reading, setting and removing tags."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft.catalog.group import CallGroup
from kvgraft.formats.reference import Reference
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class TagValues:
    """What a tag holds."""

    envelopes: Sequence[bytes]
    """A signed value for each fingerprint, newest first."""
    counter: int
    """The highest that the tag has ever had."""


class TagCalls(CallGroup):
    """`catalog.tags`."""

    def get(self, tag: Reference) -> TagValues:
        request = pb.GetTagRequest(namespace=tag.namespace, name=tag.name, tag=tag.tag)
        reply = self._service.call(request, pb.GetTagResponse)
        return TagValues(tuple(reply.attestations), reply.counter)

    def set(self, namespace: str, envelope: bytes, *, mirrored: bool = False, older_than: str = "") -> None:
        """Store a tag's signed value. A mirror can place its artifact before the version `older_than`."""
        request = pb.SetTagRequest(
            namespace=namespace, attestation=envelope, mirrored=mirrored, older_than=older_than
        )
        self._service.call(request, pb.SetTagResponse)

    def add_version(self, namespace: str, name: str, digest: str, older_than: str) -> None:
        """Make an artifact a version of a name, for retention, without giving it a tag."""
        request = pb.AddVersionRequest(namespace=namespace, digest=digest, name=name, older_than=older_than)
        self._service.call(request, pb.AddVersionResponse)

    def delete(
        self,
        tag: Reference,
        *,
        fingerprint: str | None = None,
        counter: int = 0,
        keep_artifacts: bool = False,
    ) -> list[str]:
        """Remove a tag, or its value for one fingerprint. Returns the digests of the artifacts that went too.

        With a `counter`, it is a `Conflict` if the tag has moved past that.
        """
        request = pb.DeleteTagRequest(
            namespace=tag.namespace,
            name=tag.name,
            tag=tag.tag,
            fingerprint=fingerprint,
            counter=counter,
            keep_artifacts=keep_artifacts,
        )
        return list(self._service.call(request, pb.DeleteTagResponse).deleted)

    def set_immutable(self, tag: Reference, immutable: bool) -> None:
        request = pb.SetTagImmutableRequest(
            namespace=tag.namespace, name=tag.name, tag=tag.tag, immutable=immutable
        )
        self._service.call(request, pb.SetTagImmutableResponse)
