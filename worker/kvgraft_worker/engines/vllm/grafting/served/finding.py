"""Finding the conversations, one for each rank, that a caller's prompt goes on from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from kvgraft.base.background import Periodic
from kvgraft.base.digest import Digest
from kvgraft.catalog.conversations import StoringTerms
from kvgraft.connection.connection import Connection
from kvgraft.errors import KvgraftError, Unreachable
from kvgraft.formats import schedule
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.manifest import Chunk, StoredStep
from kvgraft_worker.base.caller import HashedCaller
from kvgraft_worker.core.conversations.finder import CallersPrompt, ConversationFinder
from kvgraft_worker.core.conversations.known import KnownTurn, StoredParts
from kvgraft_worker.core.restore_points import StepsAtHand
from kvgraft_worker.engines.vllm.grafting import offer
from kvgraft_worker.engines.vllm.grafting.lineage import Lineage
from kvgraft_worker.engines.vllm.grafting.offer import Maker, PackedAt, StateOffer
from kvgraft_worker.engines.vllm.grafting.served import fingerprints
from kvgraft_worker.engines.vllm.identity import Rank

_TERMS_SECONDS = 2


@dataclass(frozen=True, slots=True)
class FoundServed:
    """The result of a lookup."""

    offer: StateOffer | None = None
    was_refused: bool = False
    """Whether there is a conversation that is damaged, or not trusted."""


def _lineage(last: KnownTurn) -> Lineage:
    keys = set()
    for known in last.and_earlier():
        served = known.turn.attestation.claim.served
        keys |= {known.turn.attestation.signer, *(served.grafted_keys if served else ())}
    return Lineage(frozenset(keys), frozenset(last.artifacts()))


def _maker(known: KnownTurn) -> Maker:
    served = known.turn.attestation.claim.served
    return Maker(served.machine, served.hardware) if served else Maker(known.turn.manifest.fingerprint)


def _unbroken(stored: StoredParts, prompt: CallersPrompt, rank: Rank) -> list[StoredStep]:
    """List a prompt's stored steps, up to the first that lacks a part which every step needs."""
    needed = [at for at, group in enumerate(rank.groups) if group.keeps_every_block]
    listed = stored.of_steps(prompt.steps, len(prompt.layout))
    return list(
        takewhile(lambda step: step.key in stored.keys and all(step.parts[at] for at in needed), listed)
    )


class ServedFinder:
    """Looks up served state for the scheduler. Threads may share it."""

    def __init__(self, connection: Connection, served: Fingerprint, ranks: Sequence[Rank]) -> None:
        """Raise if this token or key may not store conversations."""
        self._finder = ConversationFinder(connection, connection.namespace)
        self._served = served
        self._ranks = ranks
        self._step = int(served["step"])
        self._digests: dict[tuple[int, Digest | None], Digest] = {}
        with suppress(Unreachable):
            self._finder.refresh_terms()
        self._refresher = Periodic("terms", self._refresh_terms)
        self._refresher.start(_TERMS_SECONDS)

    def close(self) -> None:
        self._refresher.close()

    def _refresh_terms(self) -> float:
        with suppress(KvgraftError):  # The ranks, which store, say why.
            self._finder.refresh_terms()
        return _TERMS_SECONDS

    @property
    def terms(self) -> StoringTerms | None:
        """The namespace's terms, while the registry lets this server store."""
        return self._finder.terms

    def _prompt(
        self, rank: int, caller: HashedCaller, tokens: Sequence[int], adapter: Digest | None
    ) -> CallersPrompt:
        if (rank, adapter) not in self._digests:
            self._digests[rank, adapter] = fingerprints.of_rank(self._served, rank, adapter)
        digest = self._digests[rank, adapter]
        whole = tokens[: len(tokens) // self._step * self._step]
        return CallersPrompt(
            caller, digest, self._ranks[rank].parts, schedule.plan(digest, [whole], self._step)
        )

    def steps_seen(
        self, terms: StoringTerms, caller: HashedCaller, tokens: Sequence[int], adapter: Digest | None
    ) -> int:
        """Count a prompt's steps that earlier lookups have found stored."""
        prompt = self._prompt(0, caller, tokens, adapter)
        return self._finder.known.deepest(prompt.keyed_caller(terms), prompt.steps)[1]

    def find(
        self, terms: StoringTerms, caller: HashedCaller, tokens: Sequence[int], adapter: Digest | None
    ) -> FoundServed:
        """Ask the registry."""
        steps: dict[int, list[StoredStep]] = {}
        makers: dict[Chunk, Maker] = {}
        packed: dict[Chunk, PackedAt] = {}
        lasts = []
        for leader in sorted({rank.leader for rank in self._ranks}):
            prompt = self._prompt(leader, caller, tokens, adapter)
            found = self._finder.find(terms, prompt, None)
            if found.last is None:
                return FoundServed(was_refused=found.was_refused)
            stored = StoredParts(found.last, None)
            steps[leader] = _unbroken(stored, prompt, self._ranks[leader])
            for known, chunk, place in stored.places():
                packed[chunk] = PackedAt(known.turn.digest, place)
                makers[chunk] = _maker(known)
            lasts.append(found.last)
        count = min(map(len, steps.values()))
        return FoundServed(
            StateOffer(
                namespace=self._finder.namespace,
                by_rank=[StepsAtHand(rank.parts, steps[rank.leader][:count]) for rank in self._ranks],
                has_drafts=offer.has_drafts(self._ranks),
                makers=[
                    frozenset(makers[part[0]] for own in steps.values() for part in own[number].parts if part)
                    for number in range(count)
                ],
                lineage=Lineage.union(map(_lineage, lasts)),
                last_turn=lasts[0].turn.digest,
                packed=packed,
            )
        )
