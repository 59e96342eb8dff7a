"""Finds text that a PDF has but does not show, by drawing the page with and without it.

A character that changes no pixel cannot be seen. That holds whether it is covered, clipped, transparent, in a
layer that is switched off, or in its background's colour.
"""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pypdfium2 import PdfBitmap, PdfPage, PdfTextPage, raw

from kvgraft_worker.library.pages.formats import pdf_characters

_PIXELS_PER_POINT = 1.25
_LONGEST_SIDE = 3000  # In pixels.
# Colours are out of 255.
_FAINTEST_INK = 6
_PALEST_PLAIN_TEXT = 200
# A neighbour's ink may reach this share of a character's width.
_SHARED_EDGE = 0.2
_MOST_PASSES = 4
_LAYER_MARK = "OC\0".encode("utf-16-le")
_WHITE = (255, 255, 255, 255)


def has_unseen_text(
    page: PdfPage, characters: PdfTextPage, numbers: Iterable[int], owners: Sequence[int]
) -> bool:
    """Tell whether one of these characters leaves no ink. `owners` has each character's text object."""
    page_box = page.get_bbox()
    parts = (raw.FPDFPage_GetObject(page, number) for number in range(raw.FPDFPage_CountObjects(page)))
    if all(_is_plain_text(part, page_box) for part in parts):
        return False
    checked = list(numbers)
    if not checked:
        return False

    addresses, owner_of_box = np.unique([owners[number] for number in checked], return_inverse=True)
    texts = [ctypes.cast(int(address), raw.FPDF_PAGEOBJECT) for address in addresses]
    # OCR is stored so, and drawing its scan would be slow.
    if raw.FPDF_TEXTRENDERMODE_INVISIBLE in map(raw.FPDFTextObj_GetTextRenderMode, texts):
        return True

    canvas = _Canvas(page)
    boxes = canvas.in_pixels(pdf_characters.boxes(characters, checked))
    passes = _passes(boxes, owner_of_box, canvas.shape)
    try:
        _switch(texts, is_on=False)
        background = canvas.draw()
        for current in np.unique(passes):
            drawn = [texts[number] for number in np.flatnonzero(passes == current)]
            _switch(drawn, is_on=True)
            picture = canvas.draw()
            _switch(drawn, is_on=False)
            if not _all_have_ink(boxes[passes[owner_of_box] == current], picture, background):
                return True
    finally:
        _switch(texts, is_on=True)
    return False


def _is_plain_text(part: Any, page_box: tuple[float, float, float, float]) -> bool:
    """Tell whether this is text that only another object could hide. A page of such text is not drawn."""
    if raw.FPDFTextObj_GetTextRenderMode(part) != raw.FPDF_TEXTRENDERMODE_FILL:
        return False
    is_clipped = raw.FPDFClipPath_CountPaths(raw.FPDFPageObj_GetClipPath(part)) >= 0
    if is_clipped or raw.FPDFPageObj_HasTransparency(part) or _is_in_layer(part):
        return False
    red, green, blue, alpha = (ctypes.c_uint() for _ in range(4))
    has_colour = raw.FPDFPageObj_GetFillColor(part, red, green, blue, alpha)
    if not has_colour or min(red.value, green.value, blue.value) > _PALEST_PLAIN_TEXT:
        return False
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    raw.FPDFPageObj_GetBounds(part, left, bottom, right, top)
    page_left, page_bottom, page_right, page_top = page_box
    fits_across = page_left <= left.value and right.value <= page_right
    return fits_across and page_bottom <= bottom.value and top.value <= page_top


def _is_in_layer(part: Any) -> bool:
    for number in range(raw.FPDFPageObj_CountMarks(part)):
        name = (raw.FPDF_WCHAR * len(_LAYER_MARK))()
        mark = raw.FPDFPageObj_GetMark(part, number)
        raw.FPDFPageObjMark_GetName(mark, name, ctypes.sizeof(name), ctypes.c_ulong())
        if bytes(name).startswith(_LAYER_MARK):
            return True
    return False


def _switch(texts: Iterable[Any], *, is_on: bool) -> None:
    for text in texts:
        raw.FPDFPageObj_SetIsActive(text, is_on)


class _Canvas:
    """Draws a page without its rotation or its annotations. It holds the page's box and the scale."""

    def __init__(self, page: PdfPage) -> None:
        self._page = page
        self._left, bottom, right, self._top = page.get_bbox()
        sides = np.array([self._top - bottom, right - self._left]).clip(min=1)
        pixels = np.ceil(sides * min(_PIXELS_PER_POINT, _LONGEST_SIDE / sides.max()))
        self._scale_down, self._scale_across = pixels / sides
        self.shape = int(pixels[0]), int(pixels[1])

    def draw(self) -> NDArray[np.uint8]:
        height, width = self.shape
        bitmap = PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx)
        bitmap.fill_rect(_WHITE, 0, 0, width, height)
        quarter_turns = -raw.FPDFPage_GetRotation(self._page) % 4
        raw.FPDF_RenderPageBitmap(bitmap, self._page, 0, 0, width, height, quarter_turns, 0)
        picture: NDArray[np.uint8] = bitmap.to_numpy()
        return picture

    def in_pixels(self, boxes: NDArray[np.float64]) -> NDArray[np.intp]:
        """Return the top, bottom, left and right of each box's middle. One off the page has no area."""
        left, right, bottom, top = np.nan_to_num(boxes).T
        edge = _SHARED_EDGE * (right - left)
        height, width = self.shape
        sides = (
            np.floor((self._top - top) * self._scale_down).clip(0, height),
            np.ceil((self._top - bottom) * self._scale_down).clip(0, height),
            np.floor((left + edge - self._left) * self._scale_across).clip(0, width),
            np.ceil((right - edge - self._left) * self._scale_across).clip(0, width),
        )
        return np.stack(sides, axis=1).astype(np.intp)


def _passes(
    boxes: NDArray[np.intp], owner_of_box: NDArray[np.intp], shape: tuple[int, int]
) -> NDArray[np.intp]:
    """Give each text object a pass to be drawn in, apart from those that it overlaps.

    Otherwise a price that was painted out would borrow the ink of the one that was typed over it.
    """
    order = np.argsort(owner_of_box)
    starts = np.flatnonzero(np.diff(owner_of_box[order], prepend=-1))
    least = np.minimum.reduceat(boxes[order], starts).tolist()
    most = np.maximum.reduceat(boxes[order], starts).tolist()
    is_taken = np.zeros((_MOST_PASSES, *shape), dtype=bool)
    passes = []
    for (top, _, left, _), (_, bottom, _, right) in zip(least, most, strict=True):
        # Neighbours may share the pixels at their edges.
        places = is_taken[:, top + 1 : bottom - 1, left + 1 : right - 1]
        free = next((number for number, place in enumerate(places) if not place.any()), _MOST_PASSES - 1)
        places[free] = True
        passes.append(free)
    return np.array(passes, dtype=np.intp)


def _all_have_ink(boxes: NDArray[np.intp], picture: NDArray[np.uint8], background: NDArray[np.uint8]) -> bool:
    is_changed = np.maximum(picture, background) - np.minimum(picture, background) >= _FAINTEST_INK
    is_ink = is_changed.view(np.uint32)[..., 0] != 0  # In any of a pixel's four bytes.
    # Each entry counts the ink above it and to its left, so four of them give the ink in a box.
    counts = np.pad(is_ink, (1, 0)).cumsum(axis=1, dtype=np.int32).cumsum(axis=0, dtype=np.int32)
    top, bottom, left, right = boxes.T
    return bool((counts[bottom, right] - counts[top, right] - counts[bottom, left] + counts[top, left]).all())
