"""Reading what each artifact of a namespace was made from."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from kvgraft.base import parallel
from kvgraft.connection.connection import Connection
from kvgraft.errors import IntegrityError, NotFound
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.manifest import DataManifest
from kvgraft.transfer.source import Progress
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class Contents:
    namespace: str
    row: pb.ArtifactSummary
    artifact: Artifact | None = None
    data: bytes = b""
    """Its packed token ids, or its plain data."""
    problem: str = ""
    """Why it could not be read."""


def read(connection: Connection, namespace: str, row: pb.ArtifactSummary) -> Contents | None:
    """None if it has just been removed. It counts as no use, and nothing is cached."""
    artifact = None
    try:
        artifact = connection.get(namespace, row.digest)
        held = artifact.manifest
        chunks = held.content if isinstance(held, DataManifest) else held.tokens.chunks
        return Contents(namespace, row, artifact, connection.source(namespace).content(chunks))
    except NotFound:
        return None
    except IntegrityError as error:
        return Contents(namespace, row, artifact, problem=str(error))


def each(connection: Connection, namespaces: list[str], progress: Progress | None) -> Iterator[Contents]:
    rows = [(namespace, row) for namespace in namespaces for row in connection.listing(namespace)]
    threads = 1 if connection.service.local else parallel.CALL_THREADS
    with closing(parallel.ordered(lambda item: read(connection, *item), rows, threads)) as found:
        for done, contents in enumerate(found, 1):
            if progress:
                progress(done, len(rows))
            if contents:
                yield contents
