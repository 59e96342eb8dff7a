"""Looking conversations up, and listing them."""

from collections.abc import Sequence

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.formats.keys import KeyId
from kvgraft.formats.turn import StoredTurn, TurnManifest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.conversations import settings, turns
from kvgraft_registry.catalog.conversations.turns import TurnRow
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.handlers.conversations import removing


def _signed(db: Transaction, rows: Sequence[TurnRow]) -> list[pb.SignedTurn]:
    stored = turns.stored_packs(db, rows)
    found = []
    for row in rows:
        packs = canonical.decode(row.manifest, TurnManifest, "a stored turn").packs()
        lost = [pack.digest for pack in packs if pack.digest not in stored]
        found.append(pb.SignedTurn(manifest=row.manifest, attestation=row.envelope, lost_packs=lost))
    return found


def find(call: Call, request: pb.FindTurnsRequest) -> pb.FindTurnsResponse:
    limits.require_at_most(limits.CHUNKS, len(request.steps), "steps in one lookup")
    limits.require_at_most(limits.TRUSTED_KEYS, len(request.signers), "keys in one lookup")
    steps = [Digest(name) for name in request.steps]
    signers = [str(KeyId(key)) for key in request.signers]
    held = Digest(request.held) if request.held else None
    removing.expire_if_embedded(call, request.namespace)
    with call.database.read() as db:
        current = settings.get(db, request.namespace)
        reply = pb.FindTurnsResponse(era=current.era)
        last = turns.deepest(db, current, steps, signers)
        if held:
            reply.has_held = bool(last and turns.places(db, current, [held]))
            if not reply.has_held:
                return reply
        if last and last != held:
            reply.turns.extend(_signed(db, turns.chain(db, request.namespace, last, held)))
    return reply


def get(call: Call, request: pb.GetTurnsRequest) -> pb.GetTurnsResponse:
    with call.database.read() as db:
        last = turns.require(db, settings.get(db, request.namespace), request.digest)
        return pb.GetTurnsResponse(turns=_signed(db, turns.chain(db, request.namespace, last)))


def list_page(call: Call, request: pb.ListConversationsRequest) -> pb.ListConversationsResponse:
    caller_name = Digest(request.caller_name) if request.caller_name else None
    removing.expire_if_embedded(call, request.namespace)
    with call.database.read() as db:
        current = settings.get(db, request.namespace)
        rows, next_token = turns.last_turns(db, current, caller_name, request)
    reply = pb.ListConversationsResponse(next_page_token=next_token)
    for row in rows:
        turn = StoredTurn(row.manifest, row.envelope)
        reply.conversations.add(
            digest=row.digest,
            caller=turn.manifest.caller,
            fingerprint=turn.manifest.fingerprint,
            model=turn.attestation.claim.model,
            served=turn.attestation.claim.served is not None,
            turns=row.depth,
            tokens=turn.manifest.start + turn.manifest.token_count,
            stored_at=row.stored_at,
            expires_at=row.stored_at + current.keep_seconds,
        )
    return reply
