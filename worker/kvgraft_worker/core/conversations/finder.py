"""Finding the trusted conversation that reaches furthest into a caller's prompt."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.catalog.conversations import FoundTurns, SentTurn, StoringTerms
from kvgraft.connection.connection import Connection
from kvgraft.errors import Denied, IntegrityError, NotFound, TrustError
from kvgraft.formats import turn
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.keys import KeyId
from kvgraft.formats.manifest import Part
from kvgraft.formats.schedule import Step
from kvgraft.formats.turn import StoredTurn
from kvgraft.trust.decision import Trust
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.core.conversations.known import KnownTurn, KnownTurns

_TIMED_LOOKUPS = 3


@dataclass(frozen=True, slots=True)
class CallersPrompt:
    """A prompt's steps on one model, and who sent it."""

    caller: HashedCaller
    fingerprint: Digest
    layout: Sequence[Part]
    steps: Sequence[Step]

    def keyed_caller(self, terms: StoringTerms) -> Digest:
        return turn.keyed(terms.secret, self.caller.identity)

    def is_stored_under(self, terms: StoringTerms) -> bool:
        settings = terms.settings
        return settings.enabled and (settings.one_user or self.caller.identity is not None)


@dataclass(frozen=True, slots=True)
class FoundConversation:
    """The last turn of a trusted conversation, if there is one, and the terms on which it was looked up."""

    terms: StoringTerms
    last: KnownTurn | None = None
    was_refused: bool = False
    """Whether there is one that is damaged, or not trusted."""


class ConversationFinder:
    """Looks up the conversations of one namespace.

    `terms` are the namespace's, while the registry lets this worker store turns. New ones are taken only
    after the log has been read, so that memory is emptied of what an erasure took before more is stored.
    """

    def __init__(self, connection: Connection, namespace: str) -> None:
        self._connection = connection
        self.namespace = namespace
        self.known = KnownTurns()
        self.terms: StoringTerms | None = None
        self._lookup_seconds: deque[float] = deque([0.0], _TIMED_LOOKUPS)

    @property
    def usual_seconds(self) -> float:
        """How long a lookup takes, going by the quickest of the last few."""
        return min(self._lookup_seconds)

    def refresh_terms(self) -> StoringTerms:
        """Ask for the terms again, or raise if this token or key may not store turns."""
        connection = self._connection
        key = connection.home.signing_key().id
        try:
            terms = connection.catalog.conversations.terms(self.namespace, key, fail_fast=True)
        except Denied:
            self.terms = None
            connection.verifier.log.sync(self.namespace, fail_fast=True)  # Erasures must still be heard of.
            raise
        if self.terms is None or self.terms.era != terms.era:
            connection.verifier.log.sync(self.namespace, fail_fast=True)
            self.known.clear()
        if self.terms is None:
            self._require_own_turns_trusted(key)
        self.terms = terms
        return terms

    def _require_own_turns_trusted(self, key: KeyId) -> None:
        trust = self._connection.verifier.trust(self.namespace, offline=True)
        if trust.replays:
            raise TrustError(f"the policy asks for replays in {self.namespace}, and a conversation has none")
        if key not in trust.turn_signers:
            raise TrustError(
                f"this machine would not graft its own conversations, signed by {trust.refusal(key)}"
            )

    def find(self, terms: StoringTerms, prompt: CallersPrompt, offered: Artifact | None) -> FoundConversation:
        """Ask the registry. `offered` is an artifact that has just been found trusted."""
        caller = prompt.keyed_caller(terms)
        trust = self._connection.verifier.trust(self.namespace)
        held, count = self.known.deepest(caller, prompt.steps)
        found = self._ask(trust, caller, prompt.steps[max(count - 1, 0) :], held)
        if held and not found.has_held:
            self.known.forget(caller, prompt.steps)
            held = None
            found = self._ask(trust, caller, prompt.steps, None)
        if found.era != terms.era:
            later = self.refresh_terms()
            if later.era != terms.era and prompt.is_stored_under(later):
                return self.find(later, prompt, offered)
            return FoundConversation(later)
        try:
            arrived = self._opened(found.turns, held, caller, prompt, offered)
            last = arrived[-1] if arrived else held
            if last:
                trust.check_turns([each.turn for each in last.and_earlier()])
                for digest in last.artifacts():
                    self._trusted_base(digest, offered)
        except (IntegrityError, NotFound):  # The prompt is computed, and so starts a conversation anew.
            self.known.forget(caller, prompt.steps)
            return FoundConversation(terms, was_refused=True)
        for each in arrived:
            self.known.add(each)
        return FoundConversation(terms, last)

    def find_unasked(
        self, terms: StoringTerms, prompt: CallersPrompt, offered: Artifact | None
    ) -> KnownTurn | None:
        """Return a conversation that was seen before, if it can be trusted without the registry."""
        last, _ = self.known.deepest(prompt.keyed_caller(terms), prompt.steps)
        if last is None or last.artifacts() - {offered and offered.digest}:
            return None
        trust = self._connection.verifier.trust(self.namespace, offline=True)
        if trust.policy.longest_offline() is not None:
            return None
        try:
            trust.check_turns([each.turn for each in last.and_earlier()])
        except TrustError:
            return None
        return last

    def _ask(self, trust: Trust, caller: Digest, steps: Sequence[Step], held: KnownTurn | None) -> FoundTurns:
        names = [turn.index_name(caller, step.key) for step in steps[: limits.CHUNKS]]
        signers = sorted(trust.turn_signers)[: limits.TRUSTED_KEYS]
        started = time.monotonic()
        found = self._connection.catalog.conversations.find(
            self.namespace, names, signers, held.turn.digest if held else ""
        )
        self._lookup_seconds.append(time.monotonic() - started)
        return found

    def _opened(
        self,
        sent: Sequence[SentTurn],
        held: KnownTurn | None,
        caller: Digest,
        prompt: CallersPrompt,
        offered: Artifact | None,
    ) -> list[KnownTurn]:
        """Check that turns follow one another, and are of this caller and this model."""
        opened: list[KnownTurn] = []
        for each in sent:
            known = self.known.get(Digest.of(each.manifest))
            if known is None:
                new = StoredTurn.received(each.manifest, each.attestation)
                parent = (opened[-1] if opened else held) if new.manifest.parent else None
                new.check_follows(parent.turn if parent else None)
                new.check_layout(prompt.layout)
                base = parent.base if parent else self._trusted_base(new.manifest.base, offered)
                if base and (base.fingerprint.digest, base.state.parts) != (
                    prompt.fingerprint,
                    prompt.layout,
                ):
                    raise IntegrityError(f"the turn {new.digest.short} starts from another model's artifact")
                known = KnownTurn(new, parent, base)
            # Misdirection: the registry answers one caller with another's conversation.
            if (known.turn.manifest.caller, known.turn.manifest.fingerprint) != (caller, prompt.fingerprint):
                raise IntegrityError(f"the turn {known.turn.digest.short} is of another caller or model")
            known.lost_packs = set(each.lost_packs)
            opened.append(known)
        return opened

    def _trusted_base(self, digest: Digest | None, offered: Artifact | None) -> Artifact | None:
        """Return the artifact that a conversation starts from, or raise unless it is stored and trusted."""
        if digest is None:
            return None
        if offered and offered.digest == digest:
            return offered
        [resolved] = self._connection.resolver.resolve(f"{self.namespace}/{digest}", "graft")
        self._connection.verifier.check(resolved)
        return resolved.artifact
