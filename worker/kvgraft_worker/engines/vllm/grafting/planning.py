"""Which chunks go to which of vLLM's blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvgraft.formats.manifest import StoredStep
from kvgraft_worker.engines.vllm.grafting.messages import StepLoad
from kvgraft_worker.engines.vllm.groups import NO_BLOCK, CacheGroup
from kvgraft_worker.engines.vllm.identity import Rank


def tables_of(ranks: Sequence[Rank]) -> list[CacheGroup]:
    """Return a group for each of a request's block tables. A stage of a pipeline may have only some."""
    by_table = {group.table: replace(group, is_draft=False) for rank in ranks for group in rank.groups}
    return [by_table[table] for table in sorted(by_table)]


def keeps_a_partial_load(groups: Sequence[CacheGroup]) -> bool:
    """Tell whether vLLM can go on from the part of a load that arrived. Otherwise it computes all of it."""
    return len(groups) == 1 and groups[0].keeps_every_block


def plan(
    steps: Sequence[StoredStep],
    count: int,
    groups: Sequence[CacheGroup],
    tables: Sequence[Sequence[int]],
    held: int,
) -> Iterator[StepLoad]:
    """Plan one rank's load of every block that vLLM has set aside for `count` steps, after `held` tokens."""
    size = steps[0].tokens
    for number in range(held // size, count):
        for index, group in enumerate(groups):
            if group.mode == "snapshot" and number < count - 1:
                continue
            stored_as = number + group.is_draft
            blocks = group.blocks_of(tables, stored_as * size, (stored_as + 1) * size)
            skip = blocks.count(NO_BLOCK)
            if group.mode == "append":
                skip = max(skip, (held - number * size) // group.block_size)
            if skip < len(blocks):
                yield StepLoad(steps[stored_as].parts[index], blocks, skip, index, number)
