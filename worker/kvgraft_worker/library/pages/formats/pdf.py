"""Reads a PDF with PDFium, which is Chrome's reader: each page's text, and what was filled in on it."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pypdfium2
from pypdfium2 import PdfDocument, PdfPage, raw

from kvgraft_worker.library.pages.formats import pdf_text, reading
from kvgraft_worker.library.pages.formats.reading import ExtractedText, Section, Unreadable

_MOST_PAGES_LISTED = 10
_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_SCANNED = "scanned or drawn pages have no text to read"


def count_pages(data: bytes) -> int:
    with PdfDocument(data) as document:
        return len(document)


def read(data: bytes, path: Path, _: str | None) -> ExtractedText:
    """Read a section for each page."""
    try:
        document = PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise Unreadable(f"{path} is locked with a password") from None
        raise
    sections = []
    pages_by_gap: dict[str, list[int]] = defaultdict(list)
    with document:
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise Unreadable(f"{path} is an XFA form, which only Acrobat shows: print it to a PDF there")
        document.init_forms()
        for number, page in enumerate(document, 1):
            words, gaps = _read_page(document, page)
            page.close()
            sections.append(Section(f"page {number}", words))
            for gap in gaps:
                pages_by_gap[gap].append(number)
        has_attachments = document.count_attachments() > 0
    if _SCANNED in pages_by_gap and not any(section.text.strip() for section in sections):
        raise Unreadable(f"{path} is scanned or drawn, and has no text: run OCR on it first")
    gaps = [f"{gap} ({_listed(pages)})" for gap, pages in pages_by_gap.items()]
    if has_attachments:
        gaps.append("attached files are left out")
    return ExtractedText(sections, gaps)


def _listed(pages: Sequence[int]) -> str:
    shown = ", ".join(map(str, pages[:_MOST_PAGES_LISTED]))
    if len(pages) > _MOST_PAGES_LISTED:
        shown += f" and {len(pages) - _MOST_PAGES_LISTED:,} more"
    return f"page {shown}" if len(pages) == 1 else f"pages {shown}"


def _read_page(document: PdfDocument, page: PdfPage) -> tuple[str, list[str]]:
    words, gaps = pdf_text.read(page)
    if not words.strip():
        if any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH])):
            gaps.append(_SCANNED)
    elif any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
        gaps.append(reading.PICTURES)

    lines = [words]
    has_comments = False
    has_unlabelled_value = False
    values_by_name: dict[str, str] = {}
    for annotation in _shown_annotations(page):
        lines_before = len(lines)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        contents = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        if kind == raw.FPDF_ANNOT_WIDGET:
            if value := _field_value(document, annotation):
                name, is_label = _field_name(document, annotation, words)
                lines.append(f"{name}: {value}")
                # Check boxes that share a name are a choice, and only their places say which is which.
                is_one_of_several = values_by_name.setdefault(name, value) != value
                if not is_label or is_one_of_several or _is_code(document, annotation, value, words):
                    has_unlabelled_value = True
        elif kind == raw.FPDF_ANNOT_FREETEXT:  # Text that was typed onto the page.
            lines.append(contents)
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            has_comments = True
        if len(lines) > lines_before and raw.FPDFAnnot_HasKey(annotation, b"OC"):
            gaps.append("a field or a note is read though its layer may be hidden")
    if has_unlabelled_value:
        gaps.append("a form's values are not tied to their printed labels")
    if has_comments:
        gaps.append("comments, stamps and markings are left out")
    return "\n".join(filter(None, lines)), list(dict.fromkeys(gaps))


def _shown_annotations(page: PdfPage) -> Iterator[Any]:
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        if not raw.FPDFAnnot_GetFlags(annotation) & _NOT_SHOWN:
            yield annotation
        raw.FPDFPage_CloseAnnot(annotation)


def _field_name(document: PdfDocument, widget: Any, page_text: str) -> tuple[str, bool]:
    """Return a field's name, and whether it says what the value is, as `f1_02` does not."""
    tooltip = _string(raw.FPDFAnnot_GetFormFieldAlternateName, document.formenv, widget)
    own_name = _string(raw.FPDFAnnot_GetFormFieldName, document.formenv, widget)
    name = tooltip or own_name
    if not any(character.isalpha() for character in name):
        return name, False
    # Editors fill a tooltip with the field's own name, or with one such as `Text Field 3`.
    is_description = bool(tooltip) and tooltip != own_name and not tooltip[-1].isdigit()
    return name, is_description or _bare_words(name) in _bare_words(page_text)


def _is_code(document: PdfDocument, widget: Any, value: str, page_text: str) -> bool:
    """Tell whether a radio button's value is only a name for its state, such as `0` or `Choice1`."""
    if raw.FPDFAnnot_GetFormFieldType(document.formenv, widget) != raw.FPDF_FORMFIELD_RADIOBUTTON:
        return False
    # Editors count the buttons from 0 or 1, so a number on the page need not be this one's label.
    if not any(character.isalpha() for character in value):
        return True
    return value.casefold() not in ("yes", "no") and _bare_words(value) not in _bare_words(page_text)


def _bare_words(words: str) -> str:
    return re.sub(r"[\W_]+", " ", f" {words} ").casefold()


def _field_value(document: PdfDocument, widget: Any) -> str:
    """Return what a form's field shows, or nothing if it is empty."""
    field = document.formenv, widget
    kind = raw.FPDFAnnot_GetFormFieldType(*field)
    value = _string(raw.FPDFAnnot_GetFormFieldValue, *field)
    if kind == raw.FPDF_FORMFIELD_CHECKBOX:
        value = reading.check_box(raw.FPDFAnnot_IsChecked(*field))
    elif kind == raw.FPDF_FORMFIELD_RADIOBUTTON:
        value = value if raw.FPDFAnnot_IsChecked(*field) else ""
    elif kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        # The value may be a code for the label that is shown, and is only the first of several.
        options = range(raw.FPDFAnnot_GetOptionCount(*field))
        chosen = [option for option in options if raw.FPDFAnnot_IsOptionSelected(*field, option)]
        value = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, *field, option) for option in chosen) or value
    elif raw.FPDFAnnot_GetFormFieldFlags(*field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        value = ""
    return value if value.strip() else ""


def _string(function: Callable[..., int], *arguments: object) -> str:
    """Call one of PDFium's functions that fill a buffer with UTF-16."""
    size = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", errors="replace").rstrip("\0")
