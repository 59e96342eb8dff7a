"""A rank's storing of served state. vLLM's thread only starts the copies, and two others do the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvgraft.base import limits
from kvgraft.base.background import Pool
from kvgraft.base.digest import Bytes
from kvgraft.catalog.conversations import StoringTerms
from kvgraft.connection.connection import Connection
from kvgraft.formats import codec, schedule
from kvgraft.formats.attestation import Served, TurnClaim
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.manifest import Chunk, StoredStep
from kvgraft.formats.schedule import Step
from kvgraft_worker.base.engine import PendingChunk
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.core.conversations.drafting import ComputedPrompt
from kvgraft_worker.core.conversations.finder import CallersPrompt
from kvgraft_worker.core.conversations.sender import TurnSender
from kvgraft_worker.core.kept_steps import KeptSteps, StepOrigin
from kvgraft_worker.core.learning.instructions import Instructions
from kvgraft_worker.core.restore_points import StepsAtHand
from kvgraft_worker.engines.torch.device_writer import DeviceWriter
from kvgraft_worker.engines.torch.tensors import flat_bytes
from kvgraft_worker.engines.vllm import pages
from kvgraft_worker.engines.vllm.grafting.finder import log
from kvgraft_worker.engines.vllm.grafting.messages import StepBlocks, TurnOrder
from kvgraft_worker.engines.vllm.grafting.offer import PackedAt
from kvgraft_worker.engines.vllm.grafting.served import fingerprints
from kvgraft_worker.engines.vllm.pages import Pages

_MOST_UNKEPT_BYTES = 1024 * limits.MIB
_ROUND_SECONDS = 2


@dataclass(frozen=True, slots=True)
class StoringServer:
    """The server whose state is stored."""

    model: str
    exact: Fingerprint
    served: Fingerprint


@dataclass(slots=True)
class _OpenTurn:
    """A prompt whose blocks are arriving."""

    order: TurnOrder
    terms: StoringTerms
    sent: CallersPrompt
    origin: StepOrigin
    known_steps: int
    """How many of its steps this rank has seen in the registry."""
    memory_era: object = field(repr=False)


class ServedStore(TurnSender):
    """Stores one rank's turns.

    The one thread of `_keeper` moves each copy into the memory tier, and then queues its prompt. So what it
    is given happens in order. The two counts of bytes each have one thread that writes them.
    """

    _log = log

    def __init__(
        self,
        connection: Connection,
        origin: StoringServer,
        rank: int,
        groups: Sequence[Pages],
        writer: DeviceWriter,
        kept: KeptSteps,
        tokenizer: Tokenizer | None,
    ) -> None:
        super().__init__(connection, connection.namespace, kept, tokenizer)
        self._origin = origin
        self._rank = rank
        self._pages = groups
        self._layout = pages.parts(groups, rank)
        self._writer = writer
        self._step = int(origin.served["step"])
        self._instructions = Instructions(tokenizer)
        self._keeper = Pool(1, "keep")
        self._open: dict[str, _OpenTurn] = {}
        self._started_bytes = 0
        self._kept_bytes = 0
        self._purges = connection.home.purges()
        self._is_stopped = False
        self.awaits_probe = False
        """Whether a prompt has ended since the model was last seen to be unchanged."""
        self._start()

    # On vLLM's thread.

    def begin(self, order: TurnOrder) -> None:
        terms = self._finder.terms
        if self._is_stopped or terms is None:
            return
        digest = fingerprints.of_rank(
            self._origin.served, self._rank, order.adapter.digest if order.adapter else None
        )
        segments = schedule.unpack_segments(order.tokens, [len(order.tokens) // schedule.TOKEN_BYTES])
        sent = CallersPrompt(order.caller, digest, self._layout, schedule.plan(digest, segments, self._step))
        if terms.era != order.era or not sent.is_stored_under(terms):
            return
        _, known = self._finder.known.deepest(sent.keyed_caller(terms), sent.steps)
        lineage = " ".join(sorted([*order.lineage.keys, *order.lineage.artifacts]))
        self._open[order.name] = _OpenTurn(
            order, terms, sent, StepOrigin(order.caller, lineage), known, self._kept.era
        )
        self._kept.memory.use(())  # So that earlier prompts' state can give way.

    def copy(self, found: StepBlocks) -> None:
        turn = self._open.get(found.name)
        if turn is None:
            return
        steps = turn.sent.steps
        stored = turn.known_steps if turn.order.stored_steps is None else 0
        for part, each in enumerate(self._pages):
            number = found.number + each.group.is_draft
            is_stored = number < stored and each.group.keeps_every_block
            if each.group.table == found.table and number < len(steps) and not is_stored:
                self._copy(turn, steps[number], part, found.blocks)
                if each.group.is_draft and not found.number:
                    self._copy(
                        turn, steps[0], part, each.group.blocks_of([()] * (found.table + 1), 0, self._step)
                    )

    def _copy(self, turn: _OpenTurn, step: Step, part: int, blocks: Sequence[int]) -> None:
        is_behind = self._started_bytes - self._kept_bytes > _MOST_UNKEPT_BYTES
        if is_behind or self._kept.chunks(turn.origin, step, part):
            return
        each = self._pages[part]
        pending: Sequence[PendingChunk]
        if each.in_host_memory:
            chunks = codec.split([flat_bytes(layer) for layer in each.copy_of(blocks)])
            pending = [chunk.copy for chunk in chunks]
        else:
            pending = each.read_later(blocks, self._writer)
        size = self._layout[part].size(self._step)
        self._started_bytes += size
        self._keeper.submit(partial(self._keep, turn, step, part, pending, size))

    def end(self, name: str, *, is_whole: bool) -> None:
        turn = self._open.pop(name, None)
        if turn and is_whole:
            self.awaits_probe = True
            self._keeper.submit(partial(self._queue, turn))

    def settle(self, *, is_unchanged: bool) -> None:
        """Hear of a probe. A change stops all storing, since vLLM's cache may keep what followed it."""
        self.awaits_probe = False
        if not is_unchanged:
            self.stop("the model has changed since vLLM started")
        self._keeper.submit(self._settle)

    def stop(self, why: str) -> None:
        self._is_stopped = True
        self._open.clear()
        self._warn("stopped", why)

    def forget(self) -> None:
        """Drop all that has not been stored yet."""
        self._open.clear()
        self._keeper.submit(self._kept.forget)

    def in_memory(self, chunk: Chunk, at: PackedAt) -> Chunk | None:
        """Return the name under which the memory tier has a chunk that this rank stored, if it still does."""
        known = self._finder.known.get(at.turn)
        kept = known.kept_as.get(chunk) if known and known.kept_as else None
        return kept if kept and self._kept.memory.get(kept) is not None else None

    # On the keeper's thread.

    def _keep(
        self,
        turn: _OpenTurn,
        step: Step,
        part: int,
        pending: Sequence[Callable[[], Sequence[Bytes]]],
        size: int,
    ) -> None:
        try:
            if turn.memory_era is self._kept.era:
                self._kept.keep(turn.origin, step, part, [chunk() for chunk in pending], self._writer.ring)
        finally:
            self._kept_bytes += size

    def _queue(self, turn: _OpenTurn) -> None:
        order = turn.order
        parts = range(len(self._layout))
        steps = [
            StoredStep(
                step.key, self._step, tuple(self._kept.chunks(turn.origin, step, part) for part in parts)
            )
            for step in turn.sent.steps
        ]
        tokens = [token for step in turn.sent.steps for token in step.tokens]
        instructions = self._instructions.count(tokens)
        served = Served(
            machine=self._origin.exact.digest,
            hardware=fingerprints.hardware(self._origin.exact),
            grafted_keys=tuple(sorted(order.lineage.keys)),
            grafted_artifacts=tuple(sorted(order.lineage.artifacts)),
        )
        computed = ComputedPrompt(
            terms=turn.terms,
            sent=turn.sent,
            prompt=Prompt([tokens], "chat", question_starts=[instructions] if instructions else ()),
            at_hand=StepsAtHand(self._layout, steps),
            rests_on=None,
            artifact=None,
            last=None,
            was_looked_up=order.starts_anew or order.stored_steps == turn.known_steps,
            memory_era=turn.memory_era,
            claim=TurnClaim(model=self._origin.model, served=served),
            starts_anew=order.starts_anew,
        )
        self._backlog.add(computed)

    def _settle(self) -> None:
        self._backlog.settle(lambda _: not self._is_stopped)
        self._loop.wake()

    # On the sender's thread.

    def _follow_purges(self) -> None:
        """An idle engine gives no orders, so a rank also looks for itself."""
        before = self._purges
        self._purges = self._connection.home.purges()
        if before != self._purges and (forgotten := self._keeper.submit(self._kept.forget)):
            forgotten.result()
            self._kept.memory.clear()

    def _confirm_if_due(self) -> float:
        return _ROUND_SECONDS  # Only vLLM's thread may read the model, and it wakes this one when it has.

    def _confirm_now(self) -> None:
        if kept := self._keeper.submit(lambda: None):
            kept.result()
