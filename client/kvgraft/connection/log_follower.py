"""Following a registry's log: pinning its key, demanding consistency, and learning what is withdrawn."""

import base64
import binascii
import shutil
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from filelock import FileLock

from kvgraft.base import canonical, files, limits
from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.errors import (
    IntegrityError,
    InvalidInput,
    KvgraftError,
    KvgraftWarning,
    TrustError,
    Unreachable,
)
from kvgraft.formats import attestation, checkpoint, log_format, merkle
from kvgraft.formats.attestation import Attestation, Dispute
from kvgraft.formats.checkpoint import Checkpoint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Entry, Inclusion, Proven, Receipt
from kvgraft.rpc.service import Service
from kvgraft.trust.notices import Disputed, Retirement
from kvgraft.v1 import registry_pb2 as pb

POLL_SECONDS = 30

_STATE = "log.json"
_IF_RESTORED = "if its operator confirms a restore or a new registry, run `kvgraft audit --reset`"


class _Cursor(canonical.Record, frozen=True):
    """How far the entries have been read for one namespace."""

    size: int = 0
    edge: tuple[bytes, ...] = ()
    read_at: int = 0


class _State(canonical.Record, frozen=True):
    format: int
    log_key: KeyId
    checkpoint: str
    cursors: dict[str, _Cursor]


def _load(path: Path) -> _State | None:
    data = files.read(path)
    return canonical.decode_versioned(data, _State, str(path)) if data else None


def is_pinned(home: Home, inclusion: Inclusion) -> bool:
    """Whether a receipt is from a log that this machine follows. Raises if it shows another history."""
    for state in filter(None, map(_load, home.path.glob(f"registries/*/{_STATE}"))):
        if state.log_key == inclusion.log_key:
            known = checkpoint.verify(state.checkpoint, state.log_key)
            if known.size == inclusion.checkpoint.size and known.root != inclusion.checkpoint.root:
                raise IntegrityError(
                    f"the log {known.origin} has shown two histories of {known.size} entries"
                )
            return True
    return False


class LogFollower:
    def __init__(self, service: Service, home: Home, folder: Path) -> None:
        self._service = service
        self._home = home
        self._folder = folder
        self._lock = FileLock(folder / "log.lock", mode=0o600)
        self._next_poll: dict[str, float] = {}
        self._read_at: dict[str, int] = {}

    def keep_current(self, namespace: str, longest_offline: timedelta | None) -> None:
        """Read the log if that is due. Without a registry, go on for as long as the policy allows."""
        overdue = longest_offline is not None and self._age(namespace) >= longest_offline
        if not (self._service.local or overdue or time.monotonic() >= self._next_poll.get(namespace, 0)):
            return
        try:
            self.sync(namespace, fail_fast=True)
        except Unreachable as error:
            self._next_poll[namespace] = time.monotonic() + POLL_SECONDS
            self.continue_offline(namespace, longest_offline, error)

    def _age(self, namespace: str) -> timedelta:
        return timedelta(seconds=int(time.time()) - self._read_at.get(namespace, 0))

    def continue_offline(
        self, namespace: str, longest_offline: timedelta | None, error: KvgraftError
    ) -> None:
        """Say how old our knowledge of the log is, and refuse if the policy bounds that."""
        age = self._age(namespace)
        said = f"the last checkpoint of {self._service.address} is {age} old"
        if not self._read_at.get(namespace):
            said = f"the log of {self._service.address} has never been read"
        if longest_offline is not None and age >= longest_offline:
            raise TrustError(
                f"{said}, which the policy's max_checkpoint_age does not allow, and {error}"
            ) from None
        warnings.warn(f"{said}, so later revocations are not known here", KvgraftWarning, stacklevel=1)

    def offered(
        self, namespace: str, known: int = 0, *, fail_fast: bool = False
    ) -> tuple[KeyId, Checkpoint, list[bytes]]:
        """The key, checkpoint and consistency proof that the registry gives. Nothing is pinned."""
        request = pb.GetCheckpointRequest(namespace=namespace, known_size=known)
        reply = self._service.call(request, pb.GetCheckpointResponse, fail_fast=fail_fast)
        try:
            key = KeyId(reply.log_key)
        except InvalidInput:
            raise IntegrityError(f"the registry {self._service.address} gave a malformed log key") from None
        return key, checkpoint.verify(reply.checkpoint, key), list(reply.consistency)

    def sync(self, namespace: str, *, fail_fast: bool = False) -> tuple[KeyId, Checkpoint]:
        """Advance to the registry's checkpoint. The first one that is seen pins the log's key."""
        files.make_folder(self._folder)
        # Held throughout, so that two processes cannot each accept another continuation.
        with files.as_storage_error(f"lock {self._folder}"), self._lock:
            state = _load(self._folder / _STATE)
            cursors = state.cursors if state else {}
            cursor = cursors.get(namespace, _Cursor())
            self._read_at[namespace] = max(cursor.read_at, self._read_at.get(namespace, 0))
            key, head = self._next_checkpoint(state, namespace, fail_fast)
            edge, time_now = list(cursor.edge), int(time.time())
            entries = self.walk(namespace, head, cursor.size, edge, notices_only=True)
            self._learn(
                key, [entry for entry in entries if entry.body and entry.leaf.event in log_format.NOTICES]
            )
            if head.size != cursor.size or time_now >= cursor.read_at + POLL_SECONDS:
                moved = _State(
                    1, key, head.note, cursors | {namespace: _Cursor(head.size, tuple(edge), time_now)}
                )
                files.write(self._folder / _STATE, canonical.encode(moved))
        self._read_at[namespace], self._next_poll[namespace] = time_now, time.monotonic() + POLL_SECONDS
        return key, head

    def _next_checkpoint(
        self, state: _State | None, namespace: str, fail_fast: bool
    ) -> tuple[KeyId, Checkpoint]:
        known = checkpoint.verify(state.checkpoint, state.log_key) if state else None
        key, head, proof = self.offered(namespace, known.size if known else 0, fail_fast=fail_fast)
        problem = None
        if state and key != state.log_key:
            problem = f"has the key {key.short}, and this machine pinned {state.log_key.short}"
        elif known and head.size < known.size:
            problem = f"was rolled back: it has {head.size} entries, and this machine has seen {known.size}"
        elif known and known.size and not merkle.extends(known.root, known.size, head.root, head.size, proof):
            problem = f"has shown two histories: it does not continue the {known.size} entries seen before"
        if problem:
            raise IntegrityError(f"the log of {self._service.address} {problem}; {_IF_RESTORED}")
        return key, head

    def walk(
        self, namespace: str, head: Checkpoint, start: int, edge: list[bytes], *, notices_only: bool = False
    ) -> Iterator[Entry]:
        """Every entry from `start` on, added to `edge`. They are proven only once the walk has ended."""
        ours = (log_format.scope(namespace), log_format.scope(log_format.PUBLIC))
        size = start
        while size < head.size:
            request = pb.ReadLogRequest(
                namespace=namespace, start=size, end=head.size, notices_only=notices_only
            )
            page = self._service.call(request, pb.ReadLogResponse).entries
            for message in page or [pb.LogEntry(index=head.size)]:
                if message.index != size or size >= head.size:
                    raise IntegrityError(f"log entry {size} was removed from {self._service.address}")
                entry = Entry.parse(size, message.leaf, message.body)
                wanted = entry.leaf.event in log_format.NOTICES or not notices_only
                if wanted and entry.leaf.scope in ours and not entry.body:
                    raise IntegrityError(f"the registry withholds log entry {size}, a {entry.leaf.event}")
                merkle.append(edge, size, message.leaf)
                size += 1
                yield entry
        if merkle.fold(edge) != head.root:
            raise IntegrityError(
                f"a log entry from {start} to {head.size - 1} was edited: they do not hash to the checkpoint"
            )

    def _learn(self, log_key: KeyId, notices: Sequence[Entry]) -> None:
        keys = [(entry, entry.body.key) for entry in notices if entry.body and entry.body.key]
        if notices:
            self._home.record_notices(
                revoked=[key for entry, key in keys if entry.leaf.event == log_format.REVOKE],
                retired=[
                    Retirement(key, log_key, e.index) for e, key in keys if e.leaf.event == log_format.RETIRE
                ],
                disputes=[_dispute(entry) for entry in notices if entry.leaf.event == log_format.DISPUTE],
            )

    def receipt(self, namespace: str, attestations: Sequence[Digest]) -> Receipt:
        """Proofs for those of these attestations that the log has, against a checkpoint that was checked."""
        key, head = self.sync(namespace)
        proven = []
        for at in range(0, len(attestations), limits.BATCH):
            request = pb.ProveInclusionRequest(
                namespace=namespace, size=head.size, attestations=attestations[at : at + limits.BATCH]
            )
            for found in self._service.call(request, pb.ProveInclusionResponse).proofs:
                leaf, body = (data.decode(errors="replace") for data in (found.entry.leaf, found.entry.body))
                proven.append(Proven(found.entry.index, leaf, body, tuple(found.hashes)))
        return Receipt(log_format.FORMAT, key, head.note, tuple(proven))

    def remembered_receipt(self, namespace: str, digest: Digest) -> Receipt:
        """`receipt` for one attestation, kept so that it also serves offline."""
        path = self._folder / "receipts" / f"{digest.hex}.json"
        if data := files.read(path):
            return canonical.decode_versioned(data, Receipt, str(path))
        receipt = self.receipt(namespace, [digest])
        if digest in receipt.open().entries:
            files.write(path, canonical.encode(receipt))
        return receipt

    def reset(self) -> None:
        """Forget the pinned key, the checkpoint and the tags' counters. Notices are kept."""
        with files.as_storage_error(f"remove {self._folder}"), suppress(FileNotFoundError):
            shutil.rmtree(self._folder)
        self._next_poll.clear()


def _dispute(entry: Entry) -> Disputed:
    with suppress(InvalidInput, binascii.Error):
        found = attestation.verify(base64.b64decode(entry.body.envelope if entry.body else ""))
        if isinstance(found.claim, Dispute):
            return Disputed.of(Attestation(found.envelope, found.signer, found.subject, found.claim))
    raise IntegrityError(f"log entry {entry.index} is a dispute that cannot be read")
