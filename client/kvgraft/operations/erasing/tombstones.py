"""Tombstones, which keep an erased prompt out of a namespace until an admin lifts them."""

from collections.abc import Iterable

from kvgraft.base import limits
from kvgraft.catalog.tokens import rights_in
from kvgraft.catalog.tombstones import Tombstone
from kvgraft.connection.connection import Connection
from kvgraft.errors import Denied, NotFound
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.reference import Reference
from kvgraft.operations.erasing import naming
from kvgraft.operations.erasing.prompts import Reader, StoredPrompt
from kvgraft.transfer.source import ChunkSource


def require_admin(connection: Connection, namespaces: Iterable[str], action: str) -> None:
    token = connection.catalog.tokens.current()
    for name in namespaces:
        if "admin" not in rights_in(token, name):
            raise Denied(f"{action} needs the admin right in {name}, which the token of {token.owner} lacks")


def check_artifact(reader: Reader, namespace: str, artifact: Artifact, source: ChunkSource) -> None:
    """Raise `Erased` if a tombstone in the reader's registry refuses an artifact that is about to be sent.

    Loading a tokenizer is slow, so its prompt is decoded only if the registry asks for the text.
    """
    if artifact.kind != "state":
        return
    held = artifact.state.tokens
    prompt = StoredPrompt(
        namespace,
        artifact.digest,
        tags=(),
        kind=artifact.kind,
        attestations=artifact.claims(Deposit),
        tokenizer=held.tokenizer,
        data=bytes(source.content(held.chunks)),
    )
    files = sorted(prompt.files)[: limits.SOURCE_FILES]
    tombstones = reader.connection.catalog.tombstones
    if tombstones.check_prompt(namespace, tokens=prompt.tokens, files=files):
        tombstones.check_prompt(namespace, text="\0".join(reader.texts(prompt)))


class Tombstones:
    """`registry.tombstones`: what was erased, and is refused if it is deposited again."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def lift(self, reference: str, /, *, all_namespaces: bool = False) -> list[str]:
        """Allow what was erased under a tag or digest to be stored again. It needs admin.

        Returns each lifted tombstone as `namespace/digest`. Nothing that was erased comes back by itself.
        """
        connection = self._connection
        parsed = Reference.parse(reference, connection.namespace)
        namespaces = sorted({parsed.namespace, *(connection.readable_namespaces() if all_namespaces else ())})
        require_admin(connection, namespaces, "lifting a tombstone")
        entries = naming.history(connection.verifier.log, parsed.namespace)
        erased = {entry.body.artifact for entry in entries if entry.body and entry.erasure}
        last, earlier = naming.resolve(parsed, entries)
        lifted = [
            f"{namespace}/{each}"
            for namespace in namespaces
            for digest in (*last, *(value for value in earlier if value in erased))
            for each in connection.catalog.tombstones.lift(namespace, digest)
        ]
        if not lifted:
            raise NotFound(f"{parsed} has no tombstone: see `kvgraft tombstone ls`")
        return lifted

    def list(self, *, all_namespaces: bool = False) -> list[Tombstone]:
        """List the tombstones that have not been lifted, oldest first."""
        connection = self._connection
        found: dict[tuple[str, str], Tombstone] = {}
        for namespace in connection.readable_namespaces() if all_namespaces else [connection.namespace]:
            for tombstone in connection.catalog.tombstones.listing(namespace):
                found.setdefault((namespace, tombstone.digest), tombstone)
        return [*found.values()]
