"""Deciding what a turn must hold, and packing it.

A turn holds what its prompt's graft would need, and the conversation lacks. Usually that is its new steps.
After a pack was lost, it is also those that have been computed again.

Windows and recurrent state are stored only for the prompt's last two steps. The next turn starts after one
of those, and so does the same prompt again. Of the older ones, only that at which this turn began stays, so
that its reply or its question can still be replaced. During a loop of tool calls, those for the last question
stay too, since some templates rewrite all that followed it once the next question comes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from kvgraft.base import canonical
from kvgraft.base.digest import Bytes, Digest
from kvgraft.catalog.conversations import StoringTerms
from kvgraft.formats import attestation, codec, schedule, turn
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import TurnClaim
from kvgraft.formats.keys import SigningKey
from kvgraft.formats.manifest import Chunk, Part, StoredStep
from kvgraft.formats.turn import Bundle, StoredTurn, TurnManifest
from kvgraft.transfer.packs import TurnUpload
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.base.tiers import Tier
from kvgraft_worker.core import restore_points
from kvgraft_worker.core.conversations.finder import CallersPrompt
from kvgraft_worker.core.conversations.known import KnownTurn, StoredParts
from kvgraft_worker.core.restore_points import StepsAtHand

_Place: TypeAlias = tuple[int, int]
"""A step's number in the prompt, and a part."""


@dataclass(frozen=True, slots=True, eq=False)
class ComputedPrompt:
    """A prompt that has been run, while it waits to be stored. Only the memory tier has its state."""

    terms: StoringTerms
    sent: CallersPrompt
    prompt: Prompt
    at_hand: StepsAtHand
    """Its steps, by the names that their chunks had in memory."""
    rests_on: str | None
    """The turn or artifact that it was computed after. Its own turn must name that, or follow it."""
    artifact: Artifact | None
    last: KnownTurn | None
    """The last turn of the conversation that it found."""
    was_looked_up: bool
    memory_era: object
    claim: TurnClaim
    starts_anew: bool = False
    """Whether it must follow no stored turn."""

    @property
    def caller(self) -> Digest:
        return self.sent.keyed_caller(self.terms)

    def steps_in(self, tokens: int) -> int:
        """Count the steps at hand that lie within its first tokens."""
        return sum(1 for step in self.sent.steps[: len(self.at_hand.steps)] if step.end <= tokens)

    @property
    def end_of_last_question(self) -> int:
        """The tokens up to the end of a chat's last question, or else all of them."""
        ends = list(accumulate(map(len, self.prompt)))
        start = max(self.prompt.question_starts, default=ends[-1])
        return next((end for end in ends if end > start), ends[-1])

    def instructions(self) -> "ComputedPrompt":
        """Return the part of a chat that comes before its first question. It may have no steps."""
        count = self.steps_in(min(self.prompt.question_starts, default=0))
        sent = replace(self.sent, steps=self.sent.steps[:count])
        return replace(self, sent=sent, at_hand=replace(self.at_hand, steps=self.at_hand.steps[:count]))


def _is_in_every_step(part: Part) -> bool:
    return part.mode == "append" and not part.window


def _needed_after(state: StepsAtHand, count: int) -> set[_Place]:
    """Return the parts with which the model can go on after so many steps."""
    return {(part.step, part.part) for part in restore_points.needed(state, count)}


class Draft:
    """A turn that is not yet packed or signed. `contents` has the chunks of each part that it will hold."""

    def __init__(
        self, computed: ComputedPrompt, parent: KnownTurn | None, memory: Tier[Chunk, Bytes]
    ) -> None:
        self._computed = computed
        self._parent = parent
        self._steps = computed.sent.steps
        self._layout = computed.sent.layout
        self._base = parent.base if parent else computed.artifact
        self._stored = StoredParts(parent, self._base)
        count = len(computed.at_hand.steps)
        ends = {count, computed.steps_in(computed.end_of_last_question)}
        points = ends | {end - 1 for end in ends if end}
        self._needed = {place for point in points for place in _needed_after(computed.at_hand, point)}
        self.contents: dict[_Place, list[Bytes]] = {}
        for number, part in sorted(self._needed):
            if self._stored.chunks(self._steps[number].key, part):
                continue
            chunks = computed.at_hand.steps[number].parts[part]
            held = [content for chunk in chunks if (content := memory.get(chunk)) is not None]
            if chunks and len(held) == len(chunks):
                self.contents[number, part] = held
            elif _is_in_every_step(self._layout[part]):  # No later step is of any use without it.
                self.contents = {place: held for place, held in self.contents.items() if place[0] < number}
                break

    @property
    def is_whole(self) -> bool:
        """Whether the conversation will have all that it takes to go on after the prompt."""
        count = len(self._computed.at_hand.steps)
        lacking = _needed_after(self._computed.at_hand, count) - self.contents.keys()
        is_stored = (self._stored.chunks(self._steps[number].key, part) for number, part in lacking)
        return count == len(self._steps) and all(is_stored)

    def pack(self, upload: TurnUpload, key: SigningKey) -> KnownTurn:
        """Add its packs to an upload, and return it signed."""
        computed = self._computed
        # A replay needs the tokens of every step, even of one that lies behind each layer's window.
        unlisted = (number for number, step in enumerate(self._steps) if step.key not in self._stored.keys)
        first = min(min(self.contents)[0], next(unlisted, len(self._steps)))
        steps = self._steps[first : max(self.contents)[0] + 1]
        names = iter(codec.names([[chunk] for chunks in self.contents.values() for chunk in chunks]))
        chunks = {place: tuple(next(names) for _ in held) for place, held in self.contents.items()}
        kept_as: dict[Chunk, Chunk] = {}
        for (number, part), named in chunks.items():
            kept_as.update(zip(named, computed.at_hand.steps[number].parts[part], strict=True))

        tokens = codec.as_bytes(b"".join(schedule.pack_tokens(step.tokens) for step in steps))
        bundles = []
        for order, places in enumerate(self._bundled()):
            pieces = [] if order else [tokens]
            pieces += [content for place in places for content in self.contents[place]]
            width = self._layout[places[0][1]].width if places else schedule.TOKEN_BYTES
            holds = tuple((number - first, part) for number, part in places)
            bundles.append(Bundle(holds, upload.add_bundle(pieces, width)))

        parts = range(len(self._layout))
        manifest = TurnManifest(
            format=turn.FORMAT,
            kind="turn",
            caller=computed.caller,
            fingerprint=computed.sent.fingerprint,
            base=self._base.digest if self._base else None,
            parent=self._parent.turn.digest if self._parent else None,
            after=self._steps[first - 1].key if first else computed.sent.fingerprint,
            start=steps[0].start,
            steps=tuple(
                StoredStep(
                    step.key, len(step.tokens), tuple(chunks.get((number, part), ()) for part in parts)
                )
                for number, step in enumerate(steps, first)
            ),
            bundles=tuple(bundles),
            releases=self._releases() if max(self.contents)[0] == len(self._steps) - 1 else (),
        )
        data = canonical.encode(manifest)
        signed = StoredTurn(data, attestation.sign(key, Digest.of(data), computed.claim).envelope)
        return KnownTurn(signed, self._parent, self._base, kept_as)

    def _bundled(self) -> list[list[_Place]]:
        """Group the parts into bundles. What a later turn may release is apart, in one for each step."""
        doubtful = len(self._steps) - 1 if self._may_end_otherwise() else None
        lasting = []
        apart = defaultdict(list)
        for number, part in self.contents:
            is_dense = _is_in_every_step(self._layout[part])
            if is_dense and number != doubtful:
                lasting.append((number, part))
            else:
                # A window's rows are needed for longer than a snapshot, and a step's own rows longest.
                apart[number, is_dense, self._layout[part].window].append((number, part))
        return [lasting, *apart.values()]

    def _may_end_otherwise(self) -> bool:
        """Tell whether the next prompt may well lack this one's last step.

        A raw text grows within that step. Some chat templates rewrite it, as they did in the turn before.
        """
        if self._computed.prompt.framing != "chat":
            return True
        keys = {step.key for step in self._steps}
        return self._parent is not None and self._parent.turn.manifest.steps[-1].key not in keys

    def _releases(self) -> tuple[Digest, ...]:
        """List the packs that this branch has outgrown: old windows and snapshots, and a replaced step."""
        if self._parent is None:
            return ()
        numbers = {step.key: number for number, step in enumerate(self._steps)}
        of_parent = [step.key for step in self._parent.turn.manifest.steps]
        shared = max((numbers[key] + 1 for key in of_parent if key in numbers), default=0)
        wanted = self._needed | _needed_after(self._computed.at_hand, shared)
        outgrown: set[Bundle] = set()
        in_use: set[Bundle] = set()
        for known, part in self._stored.packed.values():
            if part.bundle is known.turn.manifest.bundles[0]:
                continue
            if part.key in numbers:
                is_outgrown = (numbers[part.key], part.part) not in wanted
            else:
                is_outgrown = part.key == of_parent[-1]  # Any other step is of another branch.
            (outgrown if is_outgrown else in_use).add(part.bundle)
        return tuple(sorted(pack.digest for bundle in outgrown - in_use for pack in bundle.packs))


def parent_for(computed: ComputedPrompt, candidates: Sequence[KnownTurn | None]) -> KnownTurn | None:
    """Return the first of some turns that a prompt's turn may follow."""
    return next((each for each in candidates if each and each.includes(computed.rests_on)), None)
