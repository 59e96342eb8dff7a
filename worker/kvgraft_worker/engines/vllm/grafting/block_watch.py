"""Following requests through vLLM's passes, and handing the ranks the blocks of their steps to copy."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.engines.vllm.grafting.messages import Ending, Orders, StepBlocks
from kvgraft_worker.engines.vllm.groups import NO_BLOCK, CacheGroup

_LEAST_TOKENS_A_PASS = 1024
"""A pass copies so many tokens' blocks, or twice as many as it computes. So a long prefix stalls none."""
_CUTTERS = ("_reserve_prefill_lookahead", "_clip_prefill_chunk_end")
"""The method with which the scheduler last trims a request's share of a pass, as vLLM's releases name it."""


@dataclass(slots=True)
class _Watch:
    """The steps that are still wanted of a request, in order, each with a table."""

    request: Any
    preemptions: int
    wanted: deque[tuple[int, int]]
    is_check: bool
    is_cancelled: bool = False

    @property
    def is_broken_off(self) -> bool:
        request = self.request
        return bool(self.is_cancelled or request.is_finished() or request.num_preemptions != self.preemptions)


class BlockWatch:
    """Watches requests under the names of turns and checks.

    Blocks that are done wait in `_ready`, with a reference that keeps vLLM from using them again, and go to
    the ranks from the next pass on. `_sent` has those that some rank has yet to copy, by the pass's serial.
    """

    def __init__(self, pool: Any, groups: Sequence[CacheGroup], step: int, ranks: int) -> None:
        self._pool = pool
        self._groups = {group.table: group for group in groups}
        self._step = step
        self._ranks = ranks
        self._watches: dict[str, _Watch] = {}
        self._ready: deque[StepBlocks | Ending] = deque()
        self._sent: dict[int, list[StepBlocks]] = {}
        self._heard: Counter[int] = Counter()
        self._serial = 0

    @property
    def is_busy(self) -> bool:
        """Whether it needs a pass. A watch that waits for its request does not, or no pause would end."""
        return self.holds_blocks or any(watch.is_broken_off for watch in self._watches.values())

    @property
    def holds_blocks(self) -> bool:
        return bool(self._ready or self._sent)

    def watch(self, name: str, request: Any, wanted: Collection[tuple[int, int]], *, is_check: bool) -> None:
        self._watches[name] = _Watch(request, request.num_preemptions, deque(sorted(wanted)), is_check)

    def cancel(self, request: Any) -> None:
        for watch in self._watches.values():
            watch.is_cancelled |= watch.request is request

    def yield_to_resets(self, scheduler: Any) -> None:
        """Give up all blocks before vLLM preempts every request to reset its cache, or it would raise."""
        reset = scheduler.reset_prefix_cache

        def releasing(reset_running_requests: bool = False, *more: Any, **options: Any) -> Any:
            if reset_running_requests:
                # What has been sent is copied before any later pass can write to it.
                self._free([copy for copies in self._sent.values() for copy in copies])
                self._sent = {serial: [] for serial in self._sent}
                self._free([item for item in self._ready if isinstance(item, StepBlocks)])
                self._ready = deque(
                    Ending(item.name, False) for item in self._ready if isinstance(item, Ending)
                )
            return reset(reset_running_requests, *more, **options)

        scheduler.reset_prefix_cache = releasing

    def cut_passes(self, scheduler: Any, will_want: Callable[[Any], Collection[int]]) -> None:
        """Have passes end where recurrent state is wanted, since it exists only at the end of one.

        vLLM sizes a request's first pass before it can be watched, so `will_want` gives the steps of that.
        """
        method = next((name for name in _CUTTERS if hasattr(scheduler, name)), None)
        if method is None:
            raise UnsupportedModel("kvgraft cannot read recurrent state under this scheduler of vLLM's")
        trim = getattr(scheduler, method)

        def cut(request: Any, start: int, count: int) -> int:
            if start < request.num_prompt_tokens:
                ends = ((number + 1) * self._step - start for number in will_want(request))
                count = min([count, *(end for end in ends if end > 0)])
            trimmed: int = trim(request, start, count)
            return trimmed

        setattr(scheduler, method, cut)

    def note_copied(self, serials: Sequence[int]) -> None:
        self._heard.update(serials)
        for serial in {serial for serial in serials if self._heard[serial] == self._ranks}:
            del self._heard[serial]
            self._free(self._sent.pop(serial))

    def _free(self, copies: Sequence[StepBlocks]) -> None:
        """Last first, as vLLM frees a request's, so that its cache keeps the start of a prompt longest."""
        self._pool.free_blocks(reversed([block for copy in copies for block in self._native(copy)]))

    def _native(self, copy: StepBlocks) -> list[Any]:
        return [self._pool.blocks[block] for block in copy.blocks if block != NO_BLOCK]

    def fill(self, orders: Orders, scheduled: Any) -> None:
        """Order the copies that earlier passes made ready, and note what this pass will complete."""
        room = max(_LEAST_TOKENS_A_PASS, 2 * scheduled.total_num_scheduled_tokens) * len(self._groups)
        while self._ready and (room > 0 or isinstance(self._ready[0], Ending)):
            item = self._ready.popleft()
            if isinstance(item, Ending):
                orders.endings.append(item)
            else:
                orders.copies.append(item)
                room -= self._step
        if orders.copies:
            self._serial += 1
            orders.serial = self._serial
            self._sent[self._serial] = orders.copies
        for name, watch in list(self._watches.items()):
            is_whole = self._advance(name, watch, orders, scheduled)
            if is_whole is not None:
                del self._watches[name]
                self._ready.append(Ending(name, is_whole))

    def _advance(self, name: str, watch: _Watch, orders: Orders, scheduled: Any) -> bool | None:
        """Take the steps that end within this pass. Once a watch is over, return whether it saw them all."""
        request = watch.request
        if watch.is_broken_off:
            return False
        count = scheduled.num_scheduled_tokens.get(request.request_id)
        if not count:
            return None
        start = request.num_computed_tokens
        tables = scheduled.kv_connector_block_state.get_block_ids(request.request_id)
        while watch.wanted and (end := (watch.wanted[0][0] + 1) * self._step) <= start + count:
            number, table = watch.wanted.popleft()
            group = self._groups[table]
            copy = StepBlocks(
                name, number, table, group.blocks_of(tables, end - self._step, end), watch.is_check
            )
            if group.mode == "snapshot":
                if end == start + count:
                    orders.snapshots.append(copy)
            # Blocks that were behind the window before a step ended are of no use after it.
            elif NO_BLOCK not in copy.blocks or start < end:
                self._pool.touch(self._native(copy))
                self._ready.append(copy)
        return None if watch.wanted else True
