"""Following a registry's log: pinning its key, demanding consistency, and learning what is withdrawn."""

import base64
import binascii
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from kvgraft.base import canonical, files, limits
from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.config.log_memory import Cursor, Known, Position
from kvgraft.errors import (
    IntegrityError,
    InvalidInput,
    KvgraftError,
    KvgraftWarning,
    StorageError,
    TrustError,
    Unreachable,
)
from kvgraft.formats import attestation, checkpoint, log_format, merkle
from kvgraft.formats.attestation import Attestation, Dispute
from kvgraft.formats.checkpoint import Checkpoint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Entry, Inclusion, Proven, Receipt
from kvgraft.rpc.service import Service
from kvgraft.trust.notices import Disputed, Notices, Retirement
from kvgraft.v1 import registry_pb2 as pb

POLL_SECONDS = 30

_IF_RESTORED = "if its operator confirms a restore or a new registry, run `kvgraft audit --reset`"
IF_PIN_LOST = (
    "compare the log's key that `kvgraft key sync` shows with an admin's, and run `kvgraft audit --reset`"
)


def is_pinned(home: Home, inclusion: Inclusion) -> bool:
    """Whether a receipt is from a log that this machine follows. Raises if it shows another history."""
    for position in home.logs.positions():
        if position.log_key == inclusion.log_key:
            known = position.head()
            if known.size == inclusion.checkpoint.size and known.root != inclusion.checkpoint.root:
                raise IntegrityError(
                    f"the log {known.origin} has shown two histories of {known.size} entries"
                )
            return True
    return False


class LogFollower:
    def __init__(self, service: Service, home: Home, folder: Path) -> None:
        self._service = service
        self._memory = home.logs
        self._folder = folder
        self._next_poll: dict[str, float] = {}
        self._read_at: dict[str, int] = {}

    def known(self) -> Known:
        return self._memory.known(self._folder.name)

    def keep_current(self, namespace: str, longest_offline: timedelta | None) -> None:
        """Read the log if that is due. Without a registry, go on for as long as the policy allows."""
        overdue = longest_offline is not None and self._age(namespace) >= longest_offline
        due = self._service.local or overdue or time.monotonic() >= self._next_poll.get(namespace, 0)
        if not due and not self.known().damage_in(namespace):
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
        cursor = Cursor()
        # No lock is held across the network. A reading that another process overtook goes on from where it
        # is, so the two can never each accept another continuation.
        while True:
            known = self.known()
            if known.pin_lost and not self._service.local:
                raise IntegrityError(f"{known.damage}, and with it the log's pinned key: {IF_PIN_LOST}")
            start = max(known.cursor(namespace), cursor, key=lambda found: found.size)
            self._read_at[namespace] = max(start.read_at, self._read_at.get(namespace, 0))
            key, head = self._next_checkpoint(known.position, namespace, fail_fast)
            edge, now = list(start.edge), int(time.time())
            entries = self.walk(namespace, head, start.size, edge, notices_only=True, fail_fast=fail_fast)
            news = _notices(key, [e for e in entries if e.body and e.leaf.event in log_format.NOTICES])
            cursor, before = Cursor(head.size, tuple(edge), now), known.cursor(namespace)
            same = known.position and not known.damage and head.size == before.size
            # The time is kept for when the registry cannot be reached, and an embedded one always can.
            if same and before.read_at and (self._service.local or now < before.read_at + POLL_SECONDS):
                break
            if self._memory.advance(
                self._folder.name, known, Position(1, key, head.note, {namespace: cursor}), news
            ):
                break
        if known.damage:
            warnings.warn(f"{known.damage}, so the log was read again", KvgraftWarning, stacklevel=1)
        self._read_at[namespace], self._next_poll[namespace] = now, time.monotonic() + POLL_SECONDS
        return key, head

    def _next_checkpoint(
        self, state: Position | None, namespace: str, fail_fast: bool
    ) -> tuple[KeyId, Checkpoint]:
        known = state.head() if state else None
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
        self,
        namespace: str,
        head: Checkpoint,
        start: int,
        edge: list[bytes],
        *,
        notices_only: bool = False,
        fail_fast: bool = False,
    ) -> Iterator[Entry]:
        """Every entry from `start` on, added to `edge`. They are proven only once the walk has ended."""
        ours = (log_format.scope(namespace), log_format.scope(log_format.PUBLIC))
        size = start
        while size < head.size:
            request = pb.ReadLogRequest(
                namespace=namespace, start=size, end=head.size, notices_only=notices_only
            )
            page = self._service.call(request, pb.ReadLogResponse, fail_fast=fail_fast).entries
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
        with suppress(KvgraftError):  # It is only a copy.
            kept = canonical.decode_versioned(files.read(path) or b"", Receipt, str(path))
            if digest in kept.open().entries:
                return kept
        receipt = self.receipt(namespace, [digest])
        if digest in receipt.open().entries:
            with suppress(StorageError):
                files.write(path, canonical.encode(receipt))
        return receipt

    def reset(self) -> None:
        """Forget the pinned key, the checkpoint and the tags' counters. Notices are kept."""
        self._memory.forget(self._folder.name)
        self._next_poll.clear()


def _notices(log_key: KeyId, entries: Sequence[Entry]) -> Notices:
    keys = [(entry, entry.body.key) for entry in entries if entry.body and entry.body.key]
    return Notices(
        revoked=frozenset(key for entry, key in keys if entry.leaf.event == log_format.REVOKE),
        retired=frozenset(
            Retirement(key, log_key, entry.index)
            for entry, key in keys
            if entry.leaf.event == log_format.RETIRE
        ),
        disputes=frozenset(_dispute(entry) for entry in entries if entry.leaf.event == log_format.DISPUTE),
    )


def _dispute(entry: Entry) -> Disputed:
    with suppress(InvalidInput, binascii.Error):
        found = attestation.verify(base64.b64decode(entry.body.envelope if entry.body else ""))
        if isinstance(found.claim, Dispute):
            return Disputed.of(Attestation(found.envelope, found.signer, found.subject, found.claim))
    raise IntegrityError(f"log entry {entry.index} is a dispute that cannot be read")
