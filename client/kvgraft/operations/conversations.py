"""An admin's view of the conversations that a namespace stores."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.catalog.conversations import ConversationSummary, ErasedConversations
from kvgraft.connection.connection import Connection
from kvgraft.errors import Denied, IntegrityError, InvalidInput, NotFound, TrustError
from kvgraft.formats import turn
from kvgraft.formats.reference import Reference
from kvgraft.formats.turn import StoredTurn


def _digest_of(caller: str) -> Digest:
    if not isinstance(caller, str) or not caller:
        raise InvalidInput(f"a caller is a name that is not empty, such as a user's id, not {caller!r:.60}")
    return turn.name_digest(caller)


@dataclass(frozen=True, slots=True)
class ConversationFacts:
    """What a conversation is, up to one of its turns, and whether this machine would graft it."""

    digest: str
    state: Literal["exact", "served"]
    """Served state is what a batching server computed. It is never replayed."""
    model: str
    fingerprint: str
    turns: int
    tokens: int
    size: int
    """The bytes of its packs that are still stored, before compression."""
    signers: Sequence[str]
    hardware: Sequence[str]
    """The kinds of machine that computed served state, on their signers' word."""
    refusal: str | None
    """Why this machine does not trust it."""


def fetch(connection: Connection, reference: Reference) -> tuple[list[StoredTurn], set[str]]:
    """Return a turn after all those before it, and their packs that are no longer stored."""
    sent = connection.catalog.conversations.get(reference.namespace, reference.digest)
    turns = [StoredTurn.received(each.manifest, each.attestation) for each in sent]
    if not turns or not turns[-1].digest.startswith(reference.digest):
        raise IntegrityError(f"asked for the turn {reference.digest:.19}, the registry sent another")
    for parent, each in zip([None, *turns], turns, strict=False):
        each.check_follows(parent)
    return turns, {pack for each in sent for pack in each.lost_packs}


class Conversations:
    """`registry.conversations`: those that the namespace stores. Each call needs admin.

    A `caller` is what requests gave as `user`, `safety_identifier`, `prompt_cache_key` or `cache_salt`.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._calls = connection.catalog.conversations

    def list(self, caller: str | None = None) -> Iterator[ConversationSummary]:
        """List all the conversations or one caller's, oldest first."""
        return self._calls.listing(self._connection.namespace, None if caller is None else _digest_of(caller))

    def has_turn(self, reference: str, /) -> bool:
        """Tell whether a reference is the digest of a stored turn. Only an admin is ever told that it is."""
        if files.is_archive(reference):
            return False
        parsed = Reference.parse(reference, self._connection.namespace)
        with suppress(Denied, NotFound):
            return bool(parsed.digest and self._calls.get(parsed.namespace, parsed.digest))
        return False

    def describe(self, reference: str, /, *, verify: bool = False) -> ConversationFacts:
        """Tell what the turn with a digest is. `verify` raises unless it is trusted, and hashes each pack."""
        connection = self._connection
        parsed = Reference.parse(reference, connection.namespace)
        if not parsed.digest:
            raise InvalidInput(
                f"a conversation is named by the digest of a turn, and not as {reference!r:.60}"
            )
        turns, lost = fetch(connection, parsed)
        packs = [pack for each in turns for pack in each.manifest.packs() if pack.digest not in lost]
        refusal = None
        try:
            connection.verifier.trust(parsed.namespace).check_turns(turns)
            for digest in {digest for each in turns for digest in each.artifacts}:
                [resolved] = connection.resolver.resolve(f"{parsed.namespace}/{digest}")
                connection.verifier.check(resolved)
        except (TrustError, NotFound) as error:
            if verify:
                raise
            refusal = str(error)
        if verify:
            connection.resolver.source(parsed.namespace).check_all(packs)
        last = turns[-1]
        claims = [each.attestation.claim for each in turns]
        return ConversationFacts(
            digest=last.digest,
            state=claims[-1].state,
            model=claims[-1].model,
            fingerprint=last.manifest.fingerprint,
            turns=len(turns),
            tokens=last.manifest.start + last.manifest.token_count,
            size=sum(pack.size for pack in packs),
            signers=sorted({each.attestation.signer for each in turns}),
            hardware=sorted({claim.served.hardware for claim in claims if claim.served}),
            refusal=refusal,
        )

    def require_exact(self, reference: str, /) -> None:
        """Raise if a turn is served state, which cannot be replayed."""
        turns, _ = fetch(self._connection, Reference.parse(reference, self._connection.namespace))
        turns[-1].require_exact()

    def erase(self, caller: str, /) -> ErasedConversations:
        """Destroy all of one caller's conversations, and have every worker empty its memory."""
        namespace = self._connection.namespace
        erased = self._calls.erase(namespace, _digest_of(caller))
        self._connection.verifier.log.sync(namespace)  # This home purges itself like any other.
        return erased
