"""Storing a batch of prompts as turns, in one commit."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft.base.digest import Bytes
from kvgraft.catalog.conversations import NewTurn, StoringTerms
from kvgraft.connection.connection import Connection
from kvgraft.errors import Erased
from kvgraft.formats import turn
from kvgraft.formats.manifest import Chunk
from kvgraft.transfer.packs import TurnUpload
from kvgraft_worker.base.prompt import Tokenizer
from kvgraft_worker.base.tiers import Tier
from kvgraft_worker.core import deposit
from kvgraft_worker.core.conversations import drafting
from kvgraft_worker.core.conversations.drafting import ComputedPrompt, Draft
from kvgraft_worker.core.conversations.finder import ConversationFinder
from kvgraft_worker.core.conversations.known import KnownTurn, KnownTurns


@dataclass(frozen=True, slots=True)
class Sent:
    """What became of a batch's turns, and how many of its prompts had an erased text or had left memory."""

    stored: int
    refused: int
    erased: int
    out_of_memory: int


class TurnBatch:
    """Turns that are packed one by one, and then committed together.

    `_uncommitted` finds them for the prompts that follow them in the same batch.
    """

    def __init__(
        self,
        connection: Connection,
        finder: ConversationFinder,
        terms: StoringTerms,
        memory: Tier[Chunk, Bytes],
        tokenizer: Tokenizer | None,
    ) -> None:
        self._connection = connection
        self._finder = finder
        self._terms = terms
        self._memory = memory
        self._tokenizer = tokenizer
        self._key = connection.home.signing_key()
        self._upload = TurnUpload(connection.catalog, finder.namespace, terms.era)
        self._uncommitted = KnownTurns()
        self._turns: dict[KnownTurn, ComputedPrompt] = {}
        self._erased = 0
        self._out_of_memory = 0

    @property
    def size(self) -> int:
        """The bytes that it has packed."""
        return self._upload.size

    def add(self, computed: ComputedPrompt) -> None:
        """Pack what a prompt adds to its conversation, if anything."""
        if not computed.was_looked_up:
            self._finder.find(self._terms, computed.sent, None)
        seen = [known.deepest(computed.caller, computed.sent.steps) for known in self._both_known()]
        seen.sort(key=lambda found: -found[1])
        candidates = [] if computed.starts_anew else [*(last for last, _ in seen), computed.last]
        parent = drafting.parent_for(computed, candidates)
        draft = Draft(computed, parent, self._memory)
        if not draft.is_whole:
            self._out_of_memory += 1
        if not draft.contents:
            return
        if self._is_erased(computed):
            self._erased += 1
            return
        if parent is None:
            # The caller's next chat will follow these. It must not keep this one's question from expiring.
            instructions = computed.instructions()
            opening = Draft(instructions, None, self._memory)
            if opening.contents:
                draft = Draft(computed, self._pack(opening, instructions), self._memory)
        if draft.contents:
            self._pack(draft, computed)

    def _pack(self, draft: Draft, computed: ComputedPrompt) -> KnownTurn:
        known = draft.pack(self._upload, self._key)
        assert known.includes(computed.rests_on), "a turn must name all that it was computed after"
        self._turns[known] = computed
        self._uncommitted.add(known)
        self._finder.known.expect(known)
        return known

    def _both_known(self) -> Sequence[KnownTurns]:
        return self._uncommitted, self._finder.known

    def _is_erased(self, computed: ComputedPrompt) -> bool:
        if not self._terms.has_tombstones:
            return False
        catalog = self._connection.catalog
        try:
            deposit.require_not_erased(catalog, self._finder.namespace, computed.prompt, (), self._tokenizer)
        except Erased:
            return True
        return False

    def commit(self) -> Sent:
        new = []
        for known, computed in self._turns.items():
            names = () if known.parent else computed.sent.caller.names
            new.append(NewTurn(known.turn, [turn.keyed(self._terms.secret, name) for name in names]))
        refused = set(self._upload.commit(new) if new else ())
        for known, computed in self._turns.items():
            if known.turn.digest in refused:
                self._finder.known.forget(computed.caller, computed.sent.steps)
            else:
                self._finder.known.add(known)
        return Sent(len(new) - len(refused), len(refused), self._erased, self._out_of_memory)
