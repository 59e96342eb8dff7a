"""Asks PDFium about all of a page's characters at once.

PDFium answers for one character in each call, and a long document has millions. Most of the cost of a call
through pypdfium2 is in checking its arguments and wrapping its result, so these calls do neither.
"""

import ctypes
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pypdfium2 import PdfTextPage, raw


def _unchecked(function: Any, result: Any) -> Any:
    bare = ctypes.PYFUNCTYPE(result)(ctypes.cast(function, ctypes.c_void_p).value or 0)
    bare.argtypes = None  # type: ignore[assignment]
    return bare


_UNICODE = _unchecked(raw.FPDFText_GetUnicode, ctypes.c_uint)
_OWNER = _unchecked(raw.FPDFText_GetTextObject, ctypes.c_size_t)
_HAS_MAP_ERROR = _unchecked(raw.FPDFText_HasUnicodeMapError, ctypes.c_int)
_BOX = _unchecked(raw.FPDFText_GetCharBox, ctypes.c_int)


def _for_each(function: Any, characters: PdfTextPage) -> Iterator[int]:
    return map(function, repeat(ctypes.byref(characters.raw.contents)), range(characters.count_chars()))


def letters(characters: PdfTextPage) -> str:
    """Return the page's text, with each character at its own number."""
    return "".join(map(chr, _for_each(_UNICODE, characters)))


def owners(characters: PdfTextPage) -> list[int]:
    """Return the address of the text object that draws each character, or 0 for an inferred space."""
    return list(_for_each(_OWNER, characters))


def has_map_error(characters: PdfTextPage) -> bool:
    return any(_for_each(_HAS_MAP_ERROR, characters))


def boxes(characters: PdfTextPage, numbers: Iterable[int]) -> NDArray[np.float64]:
    """Return a row for each of these characters: the left, right, bottom and top of its outline."""
    handle = ctypes.byref(characters.raw.contents)
    box = (ctypes.c_double * 4)()
    left, right, bottom, top = (ctypes.byref(box, ctypes.sizeof(ctypes.c_double) * side) for side in range(4))
    found = bytearray()
    for number in numbers:
        _BOX(handle, number, left, right, bottom, top)
        found += box
    return np.frombuffer(found).reshape(-1, 4)
