"""Checking one artifact through and through, without a model."""

from dataclasses import replace

from kvgraft.connection.connection import Connection, Target
from kvgraft.errors import IntegrityError
from kvgraft.transfer import archive
from kvgraft.transfer.source import Located, Progress


def verify(connection: Connection, target: Target, only: str, progress: Progress | None) -> list[Located]:
    """Each comes back with its `inclusion`, unless it is in an archive that was made without one."""
    verified = []
    for located in connection.resolve(target, only=only):
        connection.check(located)
        if not isinstance(located.source, archive.Archive):
            located = replace(located, inclusion=connection.receipt(located).open())
        signed = {found.digest for found in located.artifact.attestations}
        if located.inclusion and not signed <= located.inclusion.entries.keys():
            raise IntegrityError(f"an attestation in {located.label} is not in the log that it came with")
        located.verify_chunks(progress)
        verified.append(located)
    return verified
