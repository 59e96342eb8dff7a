"""One prompt's state, for a model with recurrent layers, alone or beside attention.

llama.cpp serialises such a sequence as its attention cells, if the model has any, and then its recurrent
state. They are stored as two parts, because a graft needs the cells of every step but only one snapshot.
"""

from collections.abc import Callable, Sequence

import llama_cpp
import numpy as np

from kvgraft.base.digest import Bytes
from kvgraft.errors import KvgraftError
from kvgraft.formats.manifest import Part
from kvgraft_worker.base.ring import Ring
from kvgraft_worker.engines.llama import native
from kvgraft_worker.engines.llama.context import CELLS, PASSAGE, PROMPT, LlamaContext, misplaced

_SNAPSHOT = Part(0, "recurrent", "snapshot", None, ())


def _header(words: Sequence[int]) -> bytes:
    return np.array(words, np.int32).tobytes()


def _cells_header(start: int, end: int) -> bytes:
    """Return how llama.cpp's state starts for the cells from `start` to `end`.

    That is one stream, the number of its cells, and for each the position and its one sequence.
    """
    return _header([1, end - start, *(word for at in range(start, end) for word in (at, 1, PASSAGE))])


_NO_CELLS = _cells_header(0, 0)


def _starts_with(content: Bytes, header: bytes) -> bool:
    return content[: len(header)].tobytes() == header


class RecurrentContext(LlamaContext):
    """The context of a model that has only recurrent layers, so that a step's state is one snapshot."""

    layout: tuple[Part, ...] = (_SNAPSHOT,)
    _before_snapshot = b""

    def __init__(
        self, open_session: Callable[[int], native.LlamaSession], capacity: int, ring: Ring, *, stock: bool
    ) -> None:
        super().__init__(open_session, capacity, ring, stock=stock)
        self._snapshots: dict[int, Bytes] = {}
        """By position. A snapshot cannot be wound back, so none is the prompt's before `resume`."""

    def _content(self, part: Part, start: int, end: int) -> Bytes:
        return self._read(0, 0)  # The range selects attention cells. The recurrent state always comes.

    def _take(self, part: Part, content: Bytes, start: int, end: int) -> None:
        # One state, at the last token. llama.cpp would crash on a snapshot that lists none.
        header = self._before_snapshot + _header([1, end - 1])
        with self._passage():
            if not _starts_with(content, header) or self._load_passage(content) != len(content):
                raise misplaced(start)
        self._snapshots[end] = content

    def resume(self, position: int) -> None:
        memory = self._session.memory
        snapshot = self._snapshots.get(position)
        self._snapshots.clear()
        super().resume(position)
        if not position:
            # llama.cpp starts a state by multiplying what is there by zero, which keeps signs and NaNs.
            llama_cpp.llama_memory_clear(memory, True)
            return
        if snapshot is None:
            raise KvgraftError(f"there is no recurrent state from which to go on at token {position:,}")
        with self._passage():
            self._restore_passage(snapshot)
            llama_cpp.llama_memory_seq_cp(memory, PASSAGE, PROMPT, -1, -1)


class HybridContext(RecurrentContext):
    """The context of a model with both attention and recurrent layers."""

    layout = (CELLS, _SNAPSHOT)
    _before_snapshot = _NO_CELLS

    def _content(self, part: Part, start: int, end: int) -> Bytes:
        if part is _SNAPSHOT:
            return super()._content(part, start, end)
        with self._passage():
            llama_cpp.llama_memory_seq_cp(self._session.memory, PROMPT, PASSAGE, 0, 0)
            recurrent = self._passage_size() - len(_NO_CELLS)
        return self._read(start, end)[:-recurrent].copy()

    def _take(self, part: Part, content: Bytes, start: int, end: int) -> None:
        if part is _SNAPSHOT:
            super()._take(part, content, start, end)
            return
        if not _starts_with(content, _cells_header(start, end)):
            raise misplaced(start)
        with self._passage():
            empty = self._passage_size() - len(_NO_CELLS)
            # llama.cpp reads the cells, reports that no recurrent state follows, and keeps them. A state
            # after each step would cost many times its cells. Their size shows that all were read.
            self._load_passage(content)
            native.forget_errors()
            if self._passage_size() - empty != len(content):
                raise misplaced(start)
            llama_cpp.llama_memory_seq_cp(self._session.memory, PASSAGE, PROMPT, -1, -1)
