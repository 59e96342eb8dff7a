"""The SDK's handle on a registry: everything that needs no model."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import entry_points
from pathlib import Path
from typing import Self

from kvgraft import archive
from kvgraft.artifact import Artifact
from kvgraft.attestation import Deposit
from kvgraft.connection import Connection, Target, select
from kvgraft.errors import InvalidInput, KvgraftError, KvgraftWarning, TrustError
from kvgraft.home import Home
from kvgraft.keys import KeyId
from kvgraft.reference import DEFAULT_NAMESPACE, Reference, check_name
from kvgraft.service import Service
from kvgraft.source import Located, Progress
from kvgraft.upload import Upload
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class ArtifactSummary:
    """One row of a listing, on the registry's word."""

    digest: str
    kind: str
    fingerprint: str
    model: str
    tokens: int
    size: int
    stored_bytes: int
    reclaimable_bytes: int
    damaged_chunks: int
    tags: tuple[str, ...]
    created_at: datetime
    used_at: datetime


class Registry:
    """Made by `kvgraft.connect`. Safe to share between threads."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Registry({self.address!r}, namespace={self.namespace!r})"

    @property
    def address(self) -> str:
        return self._connection.service.address

    @property
    def namespace(self) -> str:
        """Where a reference with no namespace points, and where prefixes are looked up."""
        return self._connection.namespace

    def close(self) -> None:
        self._connection.service.close()

    def public_key(self) -> str:
        """This machine's public key as PEM, for a colleague to `trust`."""
        return self._connection.home.signing_key().id.pem()

    def trust(self, public_key: str, *, name: str | None = None, namespaces: tuple[str, ...] = ()) -> None:
        """Accept the deposits and tags of a PEM public key, in these namespaces or in all."""
        self._connection.home.trust(KeyId.from_pem(public_key), name, namespaces)

    def artifacts(self, name: str | None = None) -> Iterator[ArtifactSummary]:
        """The namespace's artifacts, oldest first, or only those tagged `[namespace/]name[:tag]`."""
        reference = Reference.parse_tag(name, self.namespace) if name else Reference(self.namespace)
        request = pb.ListArtifactsRequest(namespace=reference.namespace, name=reference.name)
        while True:
            page = self._connection.service.call(request, pb.ListArtifactsResponse)
            for row in page.artifacts:
                if ":" not in (name or "") or f"{reference.name}:{reference.tag}" in row.tags:
                    yield _summary(row)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def inspect(self, target: Target, *, fingerprint: str = "") -> list[Artifact]:
        """What a reference or archive holds, trusted or not. No chunk is read."""
        return [
            found.artifact for found in self._connection.resolve(target, only=fingerprint, check_tags=False)
        ]

    def verify(
        self, target: Target, *, fingerprint: str = "", progress: Progress | None = None
    ) -> list[Artifact]:
        """Check signatures, trust, step keys and every chunk of a reference or archive, or raise."""
        found = self._connection.resolve(target, only=fingerprint)
        for located in found:
            self._connection.check(located)
            located.verify_chunks(progress)
        return [located.artifact for located in found]

    def pull(
        self,
        reference: str,
        output: str | os.PathLike[str] | None = None,
        *,
        fingerprint: str = "",
        progress: Progress | None = None,
    ) -> list[Artifact]:
        """Fetch and verify what a reference names. With `output`, write it there as an archive."""
        found = self._connection.resolve(reference, only=fingerprint)
        if output is not None and len(found) > 1:
            held = ", ".join(located.artifact.fingerprint.digest.short for located in found)
            raise InvalidInput(
                f"{reference} holds {len(found)} artifacts: choose with --fingerprint, from {held}"
            )
        for located in found:
            self._warn_if_untrusted(located)
            if output is None:
                located.verify_chunks(progress)
            else:
                archive.write(Path(output), located, progress)
        return [located.artifact for located in found]

    def publish(
        self, path: str | os.PathLike[str], name: str | None = None, *, progress: Progress | None = None
    ) -> Artifact:
        """Store an archive's artifact, with its attestations, and tag it with this machine's key."""
        tag = Reference.parse_tag(name, self.namespace) if name is not None else None
        [located] = self._connection.resolve(Path(path))
        if not located.artifact.claims(Deposit):
            raise TrustError(f"{path} has no deposit attestation")
        # A damaged archive must leave nothing behind, so it is read through before anything is sent.
        located.verify_chunks()
        self._store(located, tag, progress)
        return located.artifact

    def _store(self, located: Located, tag: Reference | None, progress: Progress | None) -> None:
        namespace = tag.namespace if tag else self.namespace
        with Upload(self._connection.service, namespace) as upload:
            located.source.expect(located.artifact.chunks)
            upload.send(located.artifact.chunks, located.source.stored, progress)
            self._connection.commit(upload, located.artifact, tag)
        self._warn_if_untrusted(Located(located.artifact, located.source, namespace, located.label))

    def _warn_if_untrusted(self, located: Located) -> None:
        try:
            self._connection.check(located)
        except TrustError as error:
            warnings.warn(f"this machine will not graft it: {error}", KvgraftWarning, stacklevel=3)

    def tag(self, reference: str, name: str, *, fingerprint: str = "") -> list[Artifact]:
        """Point the tag `name` at what a reference names, for each of its fingerprints."""
        source = Reference.parse(reference, self.namespace)
        tag = Reference.parse_tag(name, source.namespace)
        found = self._connection.resolve(reference, only=fingerprint)
        for located in found:
            if tag.namespace == located.namespace and not archive.is_archive(reference):
                self._connection.set_tag(tag, located.artifact)
            else:
                self._store(located, tag, None)
        return [located.artifact for located in found]

    def remove(self, reference: str, *, fingerprint: str = "") -> list[str]:
        """Remove a tag and what only it held, or an artifact and its tags. Returns the digests removed."""
        connection, parsed = self._connection, Reference.parse(reference, self.namespace)
        if parsed.digest:
            request = pb.DeleteArtifactRequest(namespace=parsed.namespace, digest=parsed.digest)
            return [connection.service.call(request, pb.DeleteArtifactResponse).digest]
        if fingerprint:
            fingerprint = select(connection.tags.entries(parsed), fingerprint, parsed)[0].claim.fingerprint
        untag = pb.DeleteTagRequest(
            namespace=parsed.namespace, name=parsed.name, tag=parsed.tag, fingerprint=fingerprint
        )
        return list(connection.service.call(untag, pb.DeleteTagResponse).deleted)


def _summary(row: pb.ArtifactSummary) -> ArtifactSummary:
    fields = {field.name: getattr(row, field.name) for field in row.DESCRIPTOR.fields}
    fields.update({name: datetime.fromtimestamp(fields[name], UTC) for name in ("created_at", "used_at")})
    fields["tags"] = tuple(row.tags)
    return ArtifactSummary(**fields)


def _embedded(folder: Path) -> Service:
    for entry in entry_points(group="kvgraft.services", name="embedded"):
        service: Service = entry.load()(folder)
        return service
    raise KvgraftError("the embedded registry is missing: install kvgraft, rather than copying its folders")


def connect(
    address: str | os.PathLike[str] | None = None,
    *,
    namespace: str | None = None,
    home: str | os.PathLike[str] | None = None,
) -> Registry:
    """Open a registry: a folder, or by default `KVGRAFT_REGISTRY`, or else the one in this user's home."""
    own = Home(home)
    address = address or os.environ.get("KVGRAFT_REGISTRY") or own.path / "registry"
    namespace = check_name(namespace or os.environ.get("KVGRAFT_NAMESPACE") or DEFAULT_NAMESPACE, "namespace")
    if "://" in str(address):
        raise InvalidInput(f"{address} is not a folder")
    return Registry(Connection(_embedded(Path(address).expanduser().resolve()), own, namespace))
