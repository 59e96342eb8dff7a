"""Putting floats together from their byte planes: with the compiled kernel if there is one, else numpy."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from kvgraft.digest import Bytes

Merge: TypeAlias = Callable[[Bytes, Bytes, int, Sequence[Bytes]], None]
"""Fills targets from items' low bytes, their top bytes and their width. `low` has a byte to spare."""


def merge_with_numpy(low: Bytes, top: Bytes, width: int, targets: Sequence[Bytes]) -> None:
    # Reading four bytes at a stride of three moves a float32's low bytes in one pass. The fourth byte
    # belongs to the next item, or is the spare one, and the top plane then overwrites it.
    items = np.ndarray(len(top), "<u4", low, 0, (3,)) if width == 4 else low
    at = 0
    for target in targets:
        end = at + len(target) // width
        target.view(f"<u{width}")[:] = items[at:end]
        target[width - 1 :: width] = top[at:end]
        at = end


def _choose() -> Merge:
    try:
        from kvgraft import _planes  # type: ignore[attr-defined]
    except ImportError:
        return merge_with_numpy
    return lambda low, top, width, targets: _planes.merge(low, top, width, tuple(targets))


merge = _choose()
