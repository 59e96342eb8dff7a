"""On whose word the blocks in vLLM's own prefix cache rest.

A request can go on from blocks that another had grafted. What it stores must name their signers, or state
would outlast the trust in them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kvgraft.base.digest import Digest
from kvgraft.formats.keys import KeyId


@dataclass(frozen=True, slots=True)
class Lineage:
    """The signers of served state, and the artifacts, that some state was computed after."""

    keys: frozenset[KeyId] = frozenset()
    artifacts: frozenset[Digest] = frozenset()
    is_foreign: bool = False
    """Whether another connector supplied some of it. Nothing vouches for that, so it is never signed."""

    def __bool__(self) -> bool:
        return bool(self.keys or self.artifacts or self.is_foreign)

    @classmethod
    def union(cls, lineages: Iterable[Self]) -> Self:
        distinct = set(lineages)
        keys = frozenset(key for each in distinct for key in each.keys)
        artifacts = frozenset(digest for each in distinct for digest in each.artifacts)
        return cls(keys, artifacts, any(each.is_foreign for each in distinct))


class BlockLineages:
    """The lineage of each of vLLM's blocks that has one."""

    def __init__(self) -> None:
        self._by_block: dict[int, Lineage] = {}

    def of(self, blocks: Iterable[int]) -> Lineage:
        if not self._by_block:
            return Lineage()
        return Lineage.union(self._by_block[block] for block in self._by_block.keys() & blocks)

    def note_filled(self, blocks: Iterable[int], lineage: Lineage) -> None:
        """Note that a request with this lineage has been given these blocks to fill."""
        if lineage:
            self._by_block.update((block, lineage) for block in blocks if block)
        elif self._by_block:
            for block in blocks:
                self._by_block.pop(block, None)
