"""Receipts: proofs that attestations are in a registry's log, which can be checked with no registry.

A retired key's signature counts only if a receipt places it before the retirement. An archive carries a
receipt too. The rules:

1. A new receipt is made against a checkpoint that the log's follower has proven.
2. A receipt that was kept on disk is checked again each time that it is read.
3. A receipt from elsewhere says where an archive came from only if this home has pinned that log's key.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvgraft.base import canonical, files
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.config.home import Home
from kvgraft.connection.log_follower import LogFollower
from kvgraft.errors import IntegrityError, KvgraftError, StorageError
from kvgraft.formats import log_format
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.log_format import Inclusion, LogReceipt


def is_pinned(home: Home, inclusion: Inclusion) -> bool:
    """Tell whether a receipt is from a log that this home follows. Raises if it shows another history."""
    shown = inclusion.checkpoint
    for position in home.logs.positions().values():
        if position.log_key == inclusion.log_key:
            seen = position.head()
            # Split view: the log has shown the archive's maker other entries than it showed this home.
            if seen.size == shown.size and seen.root != shown.root:
                raise IntegrityError(f"the log {seen.origin} has shown two histories of {seen.size} entries")
            return True
    return False


class Receipts:
    """Gets receipts from one registry, and keeps copies in `folder` for when it cannot be reached."""

    def __init__(self, catalog: Catalog, log: LogFollower, folder: Path) -> None:
        self._catalog = catalog
        self._log = log
        self._folder = folder

    def fetch(self, namespace: str, attestations: Sequence[Digest]) -> LogReceipt:
        """Return a receipt for those of these attestations that the log has."""
        log_key, head = self._log.sync(namespace)
        proofs = self._catalog.log.proofs(namespace, head.size, attestations)
        return LogReceipt(log_format.FORMAT, log_key, head.note, tuple(proofs))

    def of_attestation(self, namespace: str, attestation: Digest) -> LogReceipt:
        """Return the kept receipt for one attestation, or else fetch one and keep it."""
        if kept := self._kept(attestation, {attestation}):
            return kept
        receipt = self.fetch(namespace, [attestation])
        if attestation in receipt.open().entries:
            with suppress(StorageError):
                files.write(self._path(attestation), canonical.encode(receipt))
        return receipt

    def keep(self, artifact: Artifact, receipt: LogReceipt) -> None:
        """Keep the receipt for an artifact's attestations."""
        files.write(self._path(artifact.digest), canonical.encode(receipt), durable=False)

    def kept(self, artifact: Artifact) -> LogReceipt | None:
        """Return the receipt that was kept for an artifact, if it proves all its attestations."""
        return self._kept(artifact.digest, {found.digest for found in artifact.attestations})

    def _kept(self, name: Digest, attestations: set[Digest]) -> LogReceipt | None:
        path = self._path(name)
        with suppress(KvgraftError):  # It is only a copy.
            receipt = canonical.decode_versioned(files.read(path) or b"", LogReceipt, str(path))
            if attestations <= receipt.open().entries.keys():
                return receipt
        return None

    def _path(self, name: Digest) -> Path:
        return self._folder / f"{name.hex}.json"
