"""Reads a file for the index. A PDF, HTML or Word file is read in a helper process, within a budget."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType

from kvgraft.base import limits, text
from kvgraft.errors import KvgraftError
from kvgraft_worker.base.limited_process import Budget, LimitedProcess, Stopped
from kvgraft_worker.library.pages.formats.reading import (
    PICTURES,
    UNKNOWN,
    ExtractedText,
    Section,
    Unreadable,
    require_short_enough,
)

_SECONDS = 10
_SECONDS_PER_MIB = 10
_SECONDS_PER_PAGE = 0.25
# A small file can claim any number of pages, so it gets time for only as many as its size makes likely.
_LEAST_BYTES_PER_PAGE = 1024
_MEMORY = 1024 * limits.MIB
_MEMORY_PER_MIB = 64 * limits.MIB

# The modules of `formats`. Only the helper imports them, with their libraries.
_READERS = {".pdf": "pdf", ".docx": "word", ".html": "html", ".htm": "html", ".xhtml": "html"}
# A character for private use means something only in its own font.
_NOT_READ = re.compile(rf"[{UNKNOWN}\ue000-\uf8ff]")
_RICH_TEXT = b"{\\rtf1"


def _budget(size: int, pages: int = 0) -> Budget:
    """Work out what reading a document of so many bytes and pages may use. docs/library.md states it."""
    mebibytes = size / limits.MIB
    likely_pages = min(pages, size // _LEAST_BYTES_PER_PAGE)
    return Budget(
        processor_seconds=int(_SECONDS + _SECONDS_PER_MIB * mebibytes + _SECONDS_PER_PAGE * likely_pages),
        memory_bytes=int(_MEMORY + _MEMORY_PER_MIB * mebibytes),
    )


def read(path: Path, encoding: str | None, process: LimitedProcess | None = None) -> ExtractedText:
    """Read a file, or raise `InvalidInput`. Plain text is one section with no name.

    To read many documents, give each call the same `process`.
    """
    data = text.read_file(path)
    if data.startswith(_RICH_TEXT):
        raise Unreadable(f"{path} is in Rich Text Format, which is not read: save it as a .docx")
    if path.suffix.lower() not in _READERS:
        return ExtractedText([Section("", text.decode(data, str(path), encoding))])
    with nullcontext(process) if process else LimitedProcess() as helper:
        try:
            pages = helper.call(_budget(len(data)), _count_pages, data, path)
            return helper.call(_budget(len(data), pages), _parse, data, path, encoding)
        except Stopped as error:
            raise Unreadable(f"reading {path} {error}: split it, or export it as plain text") from None


@contextmanager
def _reader(path: Path) -> Iterator[ModuleType]:
    """Give the module that reads a file, and turn its libraries' errors into ours."""
    try:
        reader = importlib.import_module(f"{__package__}.formats.{_READERS[path.suffix.lower()]}")
    except ImportError:
        raise Unreadable(f"{path} needs more libraries: install kvgraft with [documents]") from None
    try:
        yield reader
    except (KvgraftError, MemoryError):
        raise
    except Exception as error:  # Each library has errors of its own, and lets others through.
        raise Unreadable(f"{path} is damaged, or is not a {path.suffix} file: {error!s:.100}") from None


def _count_pages(data: bytes, path: Path) -> int:
    with suppress(Unreadable), _reader(path) as reader:  # `_parse` says what is wrong with the file.
        return int(reader.count_pages(data))
    return 0


def _parse(data: bytes, path: Path, encoding: str | None) -> ExtractedText:
    with _reader(path) as reader:
        found: ExtractedText = reader.read(data, path, encoding)
    kind = _READERS[path.suffix.lower()]
    require_short_enough(path, (each.text for each in found.sections))
    if kind != "html" and not any(each.text.strip() for each in found.sections):
        if PICTURES in found.gaps:
            raise Unreadable(f"{path} has pictures and no text: if it is scanned, run OCR on it first")
        raise Unreadable("; ".join([f"{path} has no text", *found.gaps]))

    sections = [
        Section(each.name, text.normalise(each.text.replace("\0", ""), str(path))) for each in found.sections
    ]
    gaps = list(found.gaps)
    if count := sum(len(_NOT_READ.findall(each.text)) for each in sections):
        gaps.append(f"{count:,} of its characters could not be read")
    return ExtractedText(sections, gaps)
