"""Storing a batch of turns. Their packs come in the call, so each is hashed before it is written.

A batch takes two transactions, however many turns it has. The first leases a place for each pack. The second
makes the packs live and the turns visible, and adds one leaf to the log.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from kvgraft.base import limits, parallel
from kvgraft.base.digest import Digest
from kvgraft.base.moves import Move
from kvgraft.errors import Conflict, InvalidInput, KvgraftError
from kvgraft.formats import codec, log_format
from kvgraft.formats.encryption import DataKey
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.turn import StoredTurn
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import chunks, key_versions, sessions, totals, transparency_log
from kvgraft_registry.catalog.callers import signers
from kvgraft_registry.catalog.conversations import packs, settings, turns
from kvgraft_registry.catalog.conversations.settings import SettingsRow
from kvgraft_registry.catalog.database import Transaction, until_done
from kvgraft_registry.catalog.schema import State
from kvgraft_registry.catalog.usage import quotas
from kvgraft_registry.handlers.call import Call

_LEASE_SECONDS = 120
"""Short, since what a killed worker had sent counts against the quota until then."""
_MOST_CALLER_NAMES = 16

_Batch = Mapping[StoredTurn, Sequence[Digest]]
"""Turns, each with the names of its caller."""


def _checked_turns(request: pb.StoreTurnsRequest) -> _Batch:
    limits.require_at_most(limits.BATCH, len(request.turns), "turns in one call")
    batch = {}
    for sent in request.turns:
        limits.require_at_most(_MOST_CALLER_NAMES, len(sent.caller_names), "names of one caller")
        batch[StoredTurn(sent.manifest, sent.attestation)] = [Digest(name) for name in sent.caller_names]
    return batch


def _checked_packs(request: pb.StoreTurnsRequest) -> dict[Chunk, bytes]:
    limits.require_at_most(limits.BATCH, len(request.packs), "packs in one call")
    found = {}
    for pack in request.packs:
        limits.require_at_most(limits.CHUNK_BYTES, pack.size, "bytes in a pack")
        if not pack.size:
            raise InvalidInput("a pack cannot be empty")
        chunk = Chunk(Digest(pack.digest), pack.size)
        found[chunk] = pack.stored
        codec.verify(Move(codec.unpack(codec.as_bytes(found[chunk]), chunk)), chunk)
    return found


class _Storing:
    """One call of a batch, whose turns and packs have been checked."""

    def __init__(self, call: Call, request: pb.StoreTurnsRequest) -> None:
        self._call = call
        self._namespace = request.namespace
        self._era = request.era
        self._session = packs.session_id(request.namespace, request.session)
        self._turns = _checked_turns(request)
        self._packs = _checked_packs(request)

    def run(self) -> list[Digest]:
        """Store it all, and return the turns that were refused."""
        key, tickets = until_done(self._reserve)
        stored_sizes = self._write(key, tickets)
        return until_done(partial(self._commit, key, stored_sizes))

    def abandon(self) -> None:
        with suppress(KvgraftError), self._call.database.write() as db:  # Or else the session lapses.
            packs.abandon(db, self._namespace, self._session)

    def _hold_settings(self, db: Transaction) -> SettingsRow:
        held = settings.hold_for_turns(db, self._namespace, self._era)
        for signer in {turn.attestation.signer for turn in self._turns}:
            signers.require_not_ended(db, signer)
        return held

    def _reserve(self) -> tuple[DataKey | None, dict[Digest, str]]:
        """Return the namespace's key, and a ticket for each pack that an earlier arrival did not store."""
        namespace = self._namespace
        with self._call.database.write() as db:
            self._hold_settings(db)
            key = self._call.keyring.current(db, namespace)
            sessions.renew(
                db, namespace, self._session, min(_LEASE_SECONDS, self._call.settings.lease_seconds)
            )
            held = chunks.live(db, namespace, (pack.digest for pack in self._packs))
            sizes = {pack.digest: pack.size for pack in self._packs if pack.digest not in held}
            if not sizes:
                return key, {}
            quotas.require_room(db, namespace, sum(sizes.values()))
            tickets = sessions.add_pending(db, namespace, sizes, key.version if key else 0)
            sessions.lease(db, self._session, list(tickets.values()))
        return key, tickets

    def _write(self, key: DataKey | None, tickets: Mapping[Digest, str]) -> dict[str, int]:
        """Put the packs in the store, and return each one's size there by its ticket."""
        with self._call.store.proven() as store:

            def put(pack: Chunk) -> tuple[str, int]:
                data = self._packs[pack]
                if key:
                    data = key.encrypt(pack.digest, codec.as_bytes(data)).tobytes()
                store.put(tickets[pack.digest], data)
                return tickets[pack.digest], len(data)

            missing = [pack for pack in self._packs if pack.digest in tickets]
            return dict(parallel.ordered(put, missing, parallel.CALL_THREADS, ahead=len(missing)))

    def _commit(self, key: DataKey | None, stored_sizes: Mapping[str, int]) -> list[Digest]:
        namespace = self._namespace
        with self._call.database.write() as db:
            held = self._hold_settings(db)
            if key_versions.current(db, namespace, hold=True) != (key.version if key else 0):
                raise Conflict(f"the namespace {namespace} has just got a new key")
            packs.make_live(db, stored_sizes)
            added_bytes = sum(stored_sizes.values())
            if not self._turns:
                totals.add(db, namespace, {totals.STORED_BYTES: added_bytes})
                return []

            uploaded = packs.unclaimed(db, self._session)
            live = {row.digest: row for row in uploaded if row.state == State.LIVE}
            result = turns.add(db, held, self._turns, {digest: row.size for digest, row in live.items()})
            taken = [live[pack.digest] for turn in result.added for pack in turn.manifest.packs()]
            left = {row.key for row in uploaded} - {row.key for row in taken}
            unused_bytes = packs.end_session(db, namespace, self._session, left)
            released_bytes = packs.release(db, namespace, result.extending)
            if result.added:
                self._log(db, result.added)
            changes = {
                totals.STORED_BYTES: added_bytes - unused_bytes - released_bytes,
                totals.NEEDED_BYTES: sum(row.stored_size for row in taken) - released_bytes,
            }
            totals.add(db, namespace, changes)
        return result.refused

    def _log(self, db: Transaction, added: Sequence[StoredTurn]) -> None:
        """Add the batch's leaf. It commits to each signature, and tells a reader nothing of any caller."""
        signatures = Digest.of(b"".join(turn.attestation.digest.raw for turn in added))
        signer = added[0].attestation.signer
        actor = self._call.caller.label
        transparency_log.append(db, actor, log_format.TURNS, self._namespace, key=signer, detail=signatures)


def store(call: Call, request: pb.StoreTurnsRequest) -> pb.StoreTurnsResponse:
    storing = _Storing(call, request)
    try:
        return pb.StoreTurnsResponse(refused=storing.run())
    except KvgraftError:
        storing.abandon()
        raise
