"""Which chunks go to which of vLLM's blocks."""

from collections.abc import Iterator, Sequence

from kvgraft.formats.manifest import StoredStep
from kvgraft_worker.engines.vllm.grafting.messages import StepLoad
from kvgraft_worker.engines.vllm.groups import NO_BLOCK, CacheGroup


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
