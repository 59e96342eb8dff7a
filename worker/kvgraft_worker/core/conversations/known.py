"""The turns that this process has seen, so that a lookup need only fetch those that came since."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from cachetools import LRUCache

from kvgraft.base.digest import Digest
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.manifest import Chunk, StoredStep
from kvgraft.formats.schedule import Step
from kvgraft.formats.turn import PackedPart, StoredTurn
from kvgraft.transfer.packs import BundlePlace

_MOST_STEPS = 50_000


@dataclass(eq=False, slots=True, weakref_slot=True)
class KnownTurn:
    """A turn whose signature is valid, with all those before it. Trust is checked again at each use."""

    turn: StoredTurn
    parent: "KnownTurn | None"
    base: Artifact | None
    kept_as: Mapping[Chunk, Chunk] | None = None
    """If this process stored it: the name under which the memory tier had each of its chunks."""
    lost_packs: set[str] = field(default_factory=set)

    def and_earlier(self) -> Iterator["KnownTurn"]:
        """Yield this turn, its parent, and so on."""
        each: KnownTurn | None = self
        while each:
            yield each
            each = each.parent

    def note_lost(self, pack: Digest, *, is_damaged: bool) -> None:
        """Have the next turn store a pack's state again. Damage may have reached this turn's others too."""
        self.lost_packs.add(pack)
        if is_damaged:
            self.lost_packs.update(each.digest for each in self.turn.manifest.packs())

    @property
    def rests_on(self) -> Digest | None:
        """The last turn that another process computed, or else the base. Nothing else in it is hearsay."""
        foreign = (each.turn.digest for each in self.and_earlier() if each.kept_as is None)
        return next(foreign, self.turn.manifest.base)

    def artifacts(self) -> set[Digest]:
        return {digest for each in self.and_earlier() for digest in each.turn.artifacts}

    def includes(self, digest: str | None) -> bool:
        """Tell whether to trust this turn is also to trust the turn or artifact with a digest."""
        if digest is None or digest == self.turn.manifest.base:
            return True
        return any(each.turn.digest == digest for each in self.and_earlier())


class StoredParts:
    """What a conversation holds, by each step's key and part: in its turns' packs, or else in its base."""

    def __init__(self, last: KnownTurn | None, base: Artifact | None) -> None:
        self._of_base = {step.key: step.parts for step in base.state.steps} if base else {}
        self.packed: dict[tuple[Digest, int], tuple[KnownTurn, PackedPart]] = {}
        self.keys = set(self._of_base)
        """Of all the steps whose tokens it has."""
        released: set[str] = set()
        for known in last.and_earlier() if last else ():
            self.keys.update(step.key for step in known.turn.manifest.steps)
            for part in known.turn.parts:
                packs = [pack.digest for pack in part.bundle.packs]
                if released.isdisjoint(packs) and known.lost_packs.isdisjoint(packs):
                    self.packed.setdefault((part.key, part.part), (known, part))
            released.update(known.turn.manifest.releases)

    def chunks(self, key: Digest, part: int) -> tuple[Chunk, ...]:
        if found := self.packed.get((key, part)):
            return found[1].chunks
        return self._of_base[key][part] if key in self._of_base else ()

    def places(self) -> Iterator[tuple[KnownTurn, Chunk, BundlePlace]]:
        """Yield each chunk that is in a pack, with the turn that holds it and where it begins."""
        for known, part in self.packed.values():
            offset = part.offset
            for chunk in part.chunks:
                yield known, chunk, BundlePlace(part.bundle, offset)
                offset += chunk.size

    def of_steps(self, steps: Sequence[Step], part_count: int) -> list[StoredStep]:
        """List a prompt's steps. A part that is not stored has no chunks."""
        parts = range(part_count)
        return [
            StoredStep(step.key, len(step.tokens), tuple(self.chunks(step.key, part) for part in parts))
            for step in steps
        ]


class KnownTurns:
    """Finds the turn that was last seen with a caller's step. Threads may share it.

    A turn stays in `_by_digest` for as long as `_by_step`, or a later turn, refers to it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_step: LRUCache[tuple[Digest, Digest], KnownTurn] = LRUCache(_MOST_STEPS)
        self._by_digest: WeakValueDictionary[Digest, KnownTurn] = WeakValueDictionary()

    def get(self, digest: Digest) -> KnownTurn | None:
        with self._lock:
            return self._by_digest.get(digest)

    def expect(self, known: KnownTurn) -> None:
        """Recognise a turn that is about to be stored, if a lookup should find it before `add` is called."""
        with self._lock:
            self._by_digest[known.turn.digest] = known

    def add(self, known: KnownTurn) -> None:
        """Note a turn that the registry has."""
        manifest = known.turn.manifest
        with self._lock:
            self._by_digest[known.turn.digest] = known
            for step in manifest.steps:
                self._by_step[manifest.caller, step.key] = known

    def deepest(self, caller: Digest, steps: Sequence[Step]) -> tuple[KnownTurn | None, int]:
        """Return the turn that reaches furthest into a prompt, and how many of its steps that is."""
        with self._lock:
            for count in range(len(steps), 0, -1):
                if known := self._by_step.get((caller, steps[count - 1].key)):
                    return known, count
        return None, 0

    def forget(self, caller: Digest, steps: Sequence[Step]) -> None:
        """Stop finding any turn for a prompt."""
        with self._lock:
            for step in steps:
                self._by_step.pop((caller, step.key), None)

    def clear(self) -> None:
        with self._lock:
            self._by_step.clear()
            self._by_digest.clear()
