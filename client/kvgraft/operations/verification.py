"""Checking one artifact through and through, without a model."""

from dataclasses import replace

from kvgraft.connection.connection import Connection, Target
from kvgraft.errors import IntegrityError
from kvgraft.transfer import archive
from kvgraft.transfer.source import ArtifactWithSource, Progress


def verify(
    connection: Connection, target: Target, only: str, progress: Progress | None
) -> list[ArtifactWithSource]:
    """Each comes back with its `inclusion`, unless it is in an archive that was made without one."""
    verified = []
    for resolved in connection.resolve(target, only=only):
        connection.check(resolved)
        if not isinstance(resolved.source, archive.Archive):
            resolved = replace(resolved, inclusion=connection.receipt(resolved).open())
        signed = {found.digest for found in resolved.artifact.attestations}
        if resolved.inclusion and not signed <= resolved.inclusion.entries.keys():
            raise IntegrityError(f"an attestation in {resolved.label} is not in the log that it came with")
        resolved.verify_chunks(progress)
        verified.append(resolved)
    return verified
