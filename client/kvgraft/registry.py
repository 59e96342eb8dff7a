"""The SDK's handle on a registry: everything that needs no model."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import Message

from kvgraft.config import endpoints
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection, Target, select
from kvgraft.errors import Conflict, InvalidInput, KvgraftWarning, TrustError, Unreachable
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Receipt
from kvgraft.formats.reference import Reference, check_name
from kvgraft.operations import audit, verification
from kvgraft.operations.audit import AuditReport
from kvgraft.transfer import archive, cache
from kvgraft.transfer.source import ArtifactWithSource, Progress
from kvgraft.transfer.upload import Upload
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
    immutable_tags: tuple[str, ...]
    created_at: datetime
    used_at: datetime


@dataclass(frozen=True, slots=True)
class Collected:
    """What a collection removed, or would remove."""

    artifacts: int
    references: tuple[str, ...]
    """The first 1,000 of those artifacts."""
    chunks: int
    chunk_bytes: int
    orphans: int
    orphan_bytes: int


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
        cache.wait_for_writes()
        self._connection.service.close()

    def public_key(self) -> str:
        """This machine's public key as PEM, for a colleague to `trust`."""
        return self._connection.home.signing_key().id.pem()

    def trust(self, public_key: str, *, name: str | None = None, namespaces: tuple[str, ...] = ()) -> None:
        """Accept the deposits and tags of a PEM public key, in these namespaces or in all."""
        self._connection.home.trust(KeyId.from_pem(public_key), name, namespaces)

    def artifacts(self, name: str | None = None) -> Iterator[ArtifactSummary]:
        """The namespace's artifacts, oldest first. `name` is `[namespace/]name[:tag]` or `namespace/`."""
        if not name or name.endswith("/"):
            reference = Reference(check_name(name[:-1], "namespace") if name else self.namespace)
        else:
            reference = Reference.parse_tag(name, self.namespace)
        for row in self._connection.listing(reference.namespace, name=reference.name):
            if ":" not in (name or "") or f"{reference.name}:{reference.tag}" in row.tags:
                yield _summary(row)

    def inspect(self, target: Target, /, *, fingerprint: str = "") -> list[Artifact]:
        """What a reference or archive holds, trusted or not. No chunk is read."""
        return [
            found.artifact for found in self._connection.resolve(target, only=fingerprint, check_tags=False)
        ]

    def verify(
        self, target: Target, /, *, fingerprint: str = "", progress: Progress | None = None
    ) -> list[Artifact]:
        """Check signatures, trust, log inclusion, step keys and every chunk of a reference or archive."""
        return [
            resolved.artifact
            for resolved in verification.verify(self._connection, target, fingerprint, progress)
        ]

    def audit(
        self, *, all_namespaces: bool = False, read_data: float = 0, progress: Progress | None = None
    ) -> AuditReport:
        """Check the log, and all else against it. `read_data` is the share of chunks to hash, from 0 to 1."""
        namespaces = self._connection.namespaces() if all_namespaces else [self.namespace]
        return audit.audit(self._connection, namespaces, read_data, progress)

    def pull(
        self,
        reference: str,
        /,
        output: str | os.PathLike[str] | None = None,
        *,
        fingerprint: str = "",
        progress: Progress | None = None,
    ) -> list[Artifact]:
        """Fetch and verify what a reference names, into the local cache and an archive at `output`."""
        found = self._connection.resolve(reference, "pull", only=fingerprint)
        if output is not None and len(found) > 1:
            held = ", ".join(resolved.artifact.fingerprint.digest.short for resolved in found)
            raise InvalidInput(
                f"{reference} holds {len(found)} artifacts: choose with --fingerprint, from {held}"
            )
        if output is None and self._connection.cache:
            self._connection.cache.require_room(sum(resolved.artifact.size for resolved in found))
        for resolved in found:
            self._warn_if_untrusted(resolved)
            if output is not None:
                archive.write(Path(output), resolved, self._receipt(resolved), progress)
                continue
            resolved.verify_chunks(progress)
        return [resolved.artifact for resolved in found]

    def _receipt(self, resolved: ArtifactWithSource) -> Receipt | None:
        if isinstance(resolved.source, archive.Archive):
            raise InvalidInput(f"{resolved.label} is an archive already")
        try:
            return self._connection.receipt(resolved)
        except Unreachable as error:
            warnings.warn(f"the archive will have no log proofs: {error}", KvgraftWarning, stacklevel=3)
            return None

    def publish(
        self, path: str | os.PathLike[str], /, name: str | None = None, *, progress: Progress | None = None
    ) -> Artifact:
        """Store an archive's artifact, with its attestations, and tag it with this machine's key."""
        tag = Reference.parse_tag(name, self.namespace) if name is not None else None
        [resolved] = self._connection.resolve(Path(path))
        if not resolved.artifact.claims(Deposit):
            raise TrustError(f"{path} has no deposit attestation")
        # A damaged archive must leave nothing behind, so it is read through before anything is sent.
        resolved.verify_chunks()
        self._store(resolved, tag or Reference(self.namespace), progress)
        return resolved.artifact

    def copy(
        self,
        reference: str,
        /,
        destination: "Registry",
        name: str | None = None,
        *,
        fingerprint: str = "",
        progress: Progress | None = None,
    ) -> list[Artifact]:
        """Copy artifacts, with their attestations, to another registry.

        Without `name`, they keep their namespace, their tag and its signature.
        """
        target = Reference.parse(reference, self.namespace)
        if name is not None:
            target = Reference.parse_tag(name, destination.namespace)
        found = self._connection.resolve(reference, "pull", only=fingerprint, check_tags=name is not None)
        for resolved in reversed(found):
            if name is not None or resolved.tag is None:
                destination._store(resolved, target, progress)
                continue
            destination._store(resolved, Reference(target.namespace), progress)
            try:
                request = pb.SetTagRequest(namespace=target.namespace, attestation=resolved.tag.envelope)
                destination._connection.service.call(request, pb.SetTagResponse)
            except Conflict:  # The tag has its own history there, so only a new signature can move it.
                self._connection.trust(resolved.namespace).check_tag(resolved.tag)
                destination._connection.set_tag(target, resolved.artifact)
        return [resolved.artifact for resolved in found]

    def _store(self, resolved: ArtifactWithSource, target: Reference, progress: Progress | None) -> None:
        """Store an artifact in the target's namespace, and under its tag if it has one."""
        namespace, tag = target.namespace, target if target.tag else None
        with Upload(self._connection.service, namespace) as upload:
            if any(self._connection.listing(namespace, digest=resolved.artifact.digest)):
                upload.recheck(resolved.artifact.chunks)  # Publishing it again is how it is repaired.
            else:
                upload.check_presence(resolved.artifact.chunks)
            resolved.source.expect(resolved.artifact.chunks)
            upload.send(resolved.artifact.chunks, resolved.source.stored, progress)
            self._connection.commit(upload, resolved.artifact, tag)
        self._warn_if_untrusted(
            ArtifactWithSource(resolved.artifact, resolved.source, namespace, resolved.label)
        )

    def _warn_if_untrusted(self, resolved: ArtifactWithSource) -> None:
        try:
            self._connection.check(resolved)
        except TrustError as error:
            warnings.warn(f"this machine will not graft it: {error}", KvgraftWarning, stacklevel=3)

    def tag(self, reference: str, /, name: str, *, fingerprint: str = "") -> list[Artifact]:
        """Point the tag `name` at what a reference names, for each of its fingerprints."""
        source = Reference.parse(reference, self.namespace)
        tag = Reference.parse_tag(name, source.namespace)
        found = self._connection.resolve(reference, only=fingerprint)
        for resolved in found:
            if tag.namespace == resolved.namespace and not archive.is_archive(reference):
                self._connection.set_tag(tag, resolved.artifact)
            else:
                self._store(resolved, tag, None)
        return [resolved.artifact for resolved in found]

    def set_immutable(self, name: str, /, immutable: bool = True) -> None:
        """An immutable tag cannot be moved or removed, but can gain fingerprints for the same prompt."""
        tag = Reference.parse_tag(name, self.namespace)
        request = pb.SetTagImmutableRequest(
            namespace=tag.namespace, name=tag.name, tag=tag.tag, immutable=immutable
        )
        self._connection.service.call(request, pb.SetTagImmutableResponse)

    def collect(
        self,
        *,
        dry_run: bool = False,
        keep_last: int | None = None,
        unused_for: timedelta | None = None,
        all_namespaces: bool = False,
        sweep: bool = False,
        grace: timedelta = timedelta(days=1),
        adopt_store: bool = False,
    ) -> Collected:
        """Apply retention to this namespace, and free unneeded chunks. Safe while others read and write."""
        if (keep_last is not None and not 0 < keep_last < 1 << 32) or (
            unused_for is not None and unused_for <= timedelta(0)
        ):
            raise InvalidInput("retention must keep something: give a count or a time above zero")
        request = pb.CollectRequest(
            namespace="*" if all_namespaces else self.namespace,
            dry_run=dry_run,
            keep_last=keep_last,
            unused_seconds=unused_for.total_seconds() if unused_for else 0,
            sweep=sweep,
            grace_seconds=grace.total_seconds(),
            adopt_store=adopt_store,
        )
        return Collected(**_fields(self._connection.service.call(request, pb.CollectResponse)))

    def remove(self, reference: str, /, *, fingerprint: str = "") -> list[str]:
        """Remove a tag and what only it held, or an artifact and its tags. Returns the digests removed."""
        connection, parsed = self._connection, Reference.parse(reference, self.namespace)
        if parsed.digest:
            if fingerprint:
                raise InvalidInput(
                    "a fingerprint chooses among a tag's artifacts, and does not go with a digest"
                )
            request = pb.DeleteArtifactRequest(namespace=parsed.namespace, digest=parsed.digest)
            return [connection.service.call(request, pb.DeleteArtifactResponse).digest]
        if fingerprint:
            fingerprint = select(connection.tags.entries(parsed), fingerprint, parsed)[0].claim.fingerprint
        untag = pb.DeleteTagRequest(
            namespace=parsed.namespace,
            name=parsed.name,
            tag=parsed.tag,
            fingerprint=fingerprint,
            counter=connection.tags.counter(parsed),
        )
        return list(connection.service.call(untag, pb.DeleteTagResponse).deleted)


def _fields(message: Message) -> dict[str, Any]:
    values = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {
        name: value if isinstance(value, str | int | float) else tuple(value)
        for name, value in values.items()
    }


def _summary(row: pb.ArtifactSummary) -> ArtifactSummary:
    fields = _fields(row)
    fields.update({name: datetime.fromtimestamp(fields[name], UTC) for name in ("created_at", "used_at")})
    return ArtifactSummary(**fields)


def connect(
    address: str | os.PathLike[str] | None = None,
    *,
    token: str | None = None,
    namespace: str | None = None,
    ca_cert: str | os.PathLike[str] | None = None,
    home: str | os.PathLike[str] | None = None,
) -> Registry:
    """Open a registry: a folder, `grpc://host:port` or `grpcs://host:port`.

    What is not given comes from the environment, then from `kvgraft login`. With neither, it is the
    embedded registry in this user's home.
    """
    own = Home(home)
    endpoint = endpoints.choose(own, address, token, namespace, ca_cert)
    return Registry(Connection(endpoint.open(), own, endpoint.namespace))
