"""Whether a namespace stores conversations, and their turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from kvgraft.base.digest import Digest
from kvgraft.catalog.group import CallGroup, moment, new_id
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.turn import StoredTurn
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class ConversationSettings:
    """Whether a namespace stores conversations."""

    namespace: str
    enabled: bool
    keep: timedelta
    """A conversation is removed this long after its last turn."""
    one_user: bool
    """Whether the conversations of requests that name nobody are stored too."""


@dataclass(frozen=True, slots=True)
class StoringTerms:
    """What a worker must know to store a namespace's conversations."""

    settings: ConversationSettings
    era: int
    """It grows with each change of the settings, and with each erasure."""
    has_tombstones: bool
    secret: bytes = field(repr=False)
    """The key with which callers are hashed."""


@dataclass(frozen=True, slots=True)
class ConversationSummary:
    """One row of a listing, on the registry's word. Each branch of a conversation has its own."""

    digest: str
    """That of its last turn."""
    caller: str
    """A keyed hash, which is the same for all of one caller's conversations."""
    fingerprint: str
    model: str
    turns: int
    tokens: int
    stored_at: datetime
    expires_at: datetime
    state: Literal["exact", "served"]
    """Served state is what a batching server computed. It is never replayed."""


@dataclass(frozen=True, slots=True)
class ErasedConversations:
    """What the erasure of one caller removed."""

    conversations: int
    turns: int
    stored_bytes: int


@dataclass(frozen=True, slots=True)
class EncodedPack:
    """A pack, and its bytes as a namespace without encryption stores them."""

    chunk: Chunk
    stored: bytes


@dataclass(frozen=True, slots=True)
class NewTurn:
    """A turn to store. The first of a conversation has the keyed hash of each name that its caller gave."""

    turn: StoredTurn
    caller_names: Sequence[Digest] = ()


@dataclass(frozen=True, slots=True)
class SentTurn:
    """A turn as a registry sent it. Nothing of it has been checked."""

    manifest: bytes
    attestation: bytes
    lost_packs: Sequence[str]


@dataclass(frozen=True, slots=True)
class FoundTurns:
    """The reply to a lookup of a conversation."""

    turns: Sequence[SentTurn]
    """Each after its parent. The first has no parent, or follows the held turn."""
    has_held: bool
    era: int


def _settings(namespace: str, sent: pb.ConversationSettings) -> ConversationSettings:
    return ConversationSettings(namespace, sent.enabled, timedelta(seconds=sent.keep_seconds), sent.one_user)


def _sent(turns: Sequence[pb.SignedTurn]) -> list[SentTurn]:
    return [SentTurn(turn.manifest, turn.attestation, turn.lost_packs[:]) for turn in turns]


class ConversationCalls(CallGroup):
    """`catalog.conversations`."""

    def settings(self, namespace: str) -> ConversationSettings:
        request = pb.GetConversationSettingsRequest(namespace=namespace)
        return _settings(namespace, self._service.call(request, pb.GetConversationSettingsResponse).settings)

    def terms(self, namespace: str, signer: str, *, fail_fast: bool = False) -> StoringTerms:
        """Return the terms for storing turns, or raise unless this key and token may store them."""
        request = pb.GetStoringTermsRequest(namespace=namespace, signer=signer)
        sent = self._service.call(request, pb.GetStoringTermsResponse, fail_fast=fail_fast)
        return StoringTerms(_settings(namespace, sent.settings), sent.era, sent.has_tombstones, sent.secret)

    def set(self, namespace: str, enabled: bool, keep: timedelta | None, one_user: bool | None) -> None:
        """Turn the storing of conversations on or off. What is None stays as it is."""
        request = pb.SetConversationSettingsRequest(
            namespace=namespace,
            enabled=enabled,
            keep_seconds=keep.total_seconds() if keep else None,
        )
        if one_user is not None:
            request.one_user = one_user
        self._service.call(request, pb.SetConversationSettingsResponse)

    def store(
        self, namespace: str, session: str, era: int, packs: Sequence[EncodedPack], turns: Sequence[NewTurn]
    ) -> list[str]:
        """Send packs, and commit turns. Returns the digests of the turns that were refused."""
        request = pb.StoreTurnsRequest(namespace=namespace, session=session, era=era)
        for pack in packs:
            request.packs.add(digest=pack.chunk.digest, size=pack.chunk.size, stored=pack.stored)
        for new in turns:
            envelope = new.turn.attestation.envelope
            request.turns.add(manifest=new.turn.data, attestation=envelope, caller_names=new.caller_names)
        return list(self._service.call(request, pb.StoreTurnsResponse).refused)

    def find(self, namespace: str, steps: Sequence[str], signers: Sequence[str], held: str) -> FoundTurns:
        """Look up the turns that reach furthest into a caller's prompt. It fails fast."""
        request = pb.FindTurnsRequest(namespace=namespace, steps=steps, signers=signers, held=held)
        reply = self._service.call(request, pb.FindTurnsResponse, fail_fast=True)
        return FoundTurns(_sent(reply.turns), reply.has_held, reply.era)

    def get(self, namespace: str, digest: str) -> list[SentTurn]:
        """Return the turn whose digest starts with `digest`, after all those before it."""
        request = pb.GetTurnsRequest(namespace=namespace, digest=digest)
        return _sent(self._service.call(request, pb.GetTurnsResponse).turns)

    def listing(self, namespace: str, caller_name: Digest | None) -> Iterator[ConversationSummary]:
        """Yield a namespace's conversations or those of one caller, oldest first."""
        request = pb.ListConversationsRequest(namespace=namespace, caller_name=caller_name)
        for page in pages(self._service, request, pb.ListConversationsResponse):
            for row in page.conversations:
                yield ConversationSummary(
                    digest=row.digest,
                    caller=row.caller,
                    fingerprint=row.fingerprint,
                    model=row.model,
                    turns=row.turns,
                    tokens=row.tokens,
                    stored_at=moment(row.stored_at),
                    expires_at=moment(row.expires_at),
                    state="served" if row.served else "exact",
                )

    def erase(self, namespace: str, caller_name: Digest) -> ErasedConversations:
        request = pb.EraseConversationsRequest(namespace=namespace, caller_name=caller_name, id=new_id())
        reply = self._service.call(request, pb.EraseConversationsResponse)
        return ErasedConversations(reply.conversations, reply.turns, reply.stored_bytes)
