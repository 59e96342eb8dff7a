"""One prompt's state, for a model with sliding-window attention.

Sums run over cells in the order in which they lie, so each token must be in the cell that a fresh run gives
it. In a cache of full size, that is the cell of its position. So every row is stored, as for full attention.
"""

import llama_cpp

from kvgraft.base.digest import Bytes
from kvgraft.formats.manifest import Part
from kvgraft_worker.engines.llama.context import PROMPT, LlamaContext

_HELD = 2


class WindowedContext(LlamaContext):
    """The context of a model with sliding-window attention.

    llama.cpp looks for free cells from the start of the last state that it read, and takes any that has
    left the window. It spares a cell that two sequences share, so a third one holds them during a graft.
    """

    sequences = 3

    def _take(self, part: Part, content: Bytes, start: int, end: int) -> None:
        super()._take(part, content, start, end)
        llama_cpp.llama_memory_seq_cp(self._session.memory, PROMPT, _HELD, start, end)

    def resume(self, position: int) -> None:
        memory = self._session.memory
        llama_cpp.llama_memory_seq_rm(memory, _HELD, position, -1)
        super().resume(position)
        if position:
            # A cell that is read and dropped makes the next search start after the prompt.
            last = self._read(position - 1, position)
            with self._passage():
                self._restore_passage(last)
        llama_cpp.llama_memory_seq_rm(memory, _HELD, -1, -1)
