"""Moving artifacts between registries, namespaces and archives."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from kvgraft.base import files
from kvgraft.connection.connection import Connection
from kvgraft.errors import Conflict, InvalidInput, KvgraftWarning, TrustError, Unreachable
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.log_format import Receipt
from kvgraft.formats.reference import Reference
from kvgraft.operations import managing
from kvgraft.transfer import archive
from kvgraft.transfer.source import ArtifactWithSource, Progress
from kvgraft.transfer.upload import Upload
from kvgraft.v1 import registry_pb2 as pb


def pull(
    connection: Connection,
    reference: str,
    output: str | os.PathLike[str] | None,
    fingerprint: str,
    progress: Progress | None,
) -> list[Artifact]:
    found = connection.resolve(reference, "pull", only=fingerprint)
    if output is not None and len(found) > 1:
        held = ", ".join(resolved.artifact.fingerprint.digest.short for resolved in found)
        raise InvalidInput(
            f"{reference} holds {len(found)} artifacts: choose with --fingerprint, from {held}"
        )
    if output is None and connection.cache:
        connection.cache.require_room(sum(resolved.artifact.size for resolved in found))
    for resolved in found:
        _warn_if_untrusted(connection, resolved)
        if connection.is_encrypted(resolved.namespace):
            outcome = "so nothing is cached" if output is None else f"but the archive {output} is plain"
            message = f"the namespace {resolved.namespace} is encrypted, {outcome}"
            warnings.warn(message, KvgraftWarning, stacklevel=3)
        if output is not None:
            archive.write(Path(output), resolved, _receipt(connection, resolved), progress)
            continue
        resolved.verify_chunks(progress)
    return [resolved.artifact for resolved in found]


def _receipt(connection: Connection, resolved: ArtifactWithSource) -> Receipt | None:
    if isinstance(resolved.source, archive.Archive):
        raise InvalidInput(f"{resolved.label} is an archive already")
    try:
        return connection.receipt(resolved)
    except Unreachable as error:
        warnings.warn(f"the archive will have no log proofs: {error}", KvgraftWarning, stacklevel=4)
        return None


def publish(
    connection: Connection, path: str | os.PathLike[str], name: str | None, progress: Progress | None
) -> Artifact:
    tag = Reference.parse_tag(name, connection.namespace) if name is not None else None
    [resolved] = connection.resolve(Path(path))
    if not resolved.artifact.claims(Deposit):
        raise TrustError(f"{path} has no deposit attestation")
    # A damaged archive must leave nothing behind, so it is read through before anything is sent.
    resolved.verify_chunks()
    _store(connection, resolved, tag or Reference(connection.namespace), progress)
    return resolved.artifact


def copy(
    connection: Connection,
    reference: str,
    destination: Connection,
    name: str | None,
    fingerprint: str,
    progress: Progress | None,
) -> list[Artifact]:
    target = Reference.parse(reference, connection.namespace)
    if name is not None:
        target = Reference.parse_tag(name, destination.namespace)
    found = connection.resolve(reference, "pull", only=fingerprint, check_tags=name is not None)
    for resolved in reversed(found):
        if name is not None or resolved.tag is None:
            _store(destination, resolved, _like(target, resolved), progress)
            continue
        _store(destination, resolved, Reference(target.namespace), progress)
        try:
            request = pb.SetTagRequest(namespace=target.namespace, attestation=resolved.tag.envelope)
            destination.service.call(request, pb.SetTagResponse)
        except Conflict:  # The tag has its own history there, so only a new signature can move it.
            connection.trust(resolved.namespace).check_tag(resolved.tag)
            destination.set_tag(_like(target, resolved), resolved.artifact)
    return [resolved.artifact for resolved in found]


def _like(tag: Reference, resolved: ArtifactWithSource) -> Reference:
    """A copy that keeps a file's name is a file's tag too, which the log hides."""
    return replace(
        tag, is_file=bool(resolved.tag and resolved.tag.claim.file and resolved.tag.claim.tag == tag.tag)
    )


def _store(
    connection: Connection, resolved: ArtifactWithSource, target: Reference, progress: Progress | None
) -> None:
    """Store an artifact in the target's namespace, and under its tag if it has one."""
    namespace, tag = target.namespace, target if target.tag else None
    with Upload(connection.service, namespace) as upload:
        if any(connection.listing(namespace, digest=resolved.artifact.digest)):
            upload.recheck(resolved.artifact.chunks)  # Publishing it again is how it is repaired.
        else:
            upload.check_presence(resolved.artifact.chunks)
        resolved.source.expect(resolved.artifact.chunks)
        upload.send(resolved.artifact.chunks, resolved.source.stored, progress)
        connection.commit(upload, resolved.artifact, tag)
    _warn_if_untrusted(
        connection, ArtifactWithSource(resolved.artifact, resolved.source, namespace, resolved.label)
    )
    if resolved.source.is_sealed and not connection.is_encrypted(namespace):
        message = f"{resolved.label} is encrypted, but its copy in the namespace {namespace} is plain"
        warnings.warn(message, KvgraftWarning, stacklevel=3)


def _warn_if_untrusted(connection: Connection, resolved: ArtifactWithSource) -> None:
    try:
        connection.check(resolved)
    except TrustError as error:
        warnings.warn(f"this machine will not graft it: {error}", KvgraftWarning, stacklevel=4)


def tag(
    connection: Connection, reference: str, name: str, fingerprint: str, immutable: bool | None
) -> list[Artifact]:
    source = Reference.parse(reference, connection.namespace)
    tag = Reference.parse_tag(name, source.namespace)
    found = connection.resolve(reference, only=fingerprint)
    for resolved in found:
        if tag.namespace == resolved.namespace and not files.is_archive(reference):
            connection.set_tag(_like(tag, resolved), resolved.artifact)
        else:
            _store(connection, resolved, _like(tag, resolved), None)
    if immutable is not None:
        managing.set_immutable(connection, f"{tag.namespace}/{tag.name}:{tag.tag}", immutable)
    return [resolved.artifact for resolved in found]
