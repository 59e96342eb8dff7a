"""Text files as people save them, read as the same text."""

import os
import re
import tomllib
import unicodedata
import warnings
from collections.abc import Callable
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from kvgraft.base import limits
from kvgraft.errors import InvalidInput, KvgraftWarning, LimitExceeded, NotFound

if TYPE_CHECKING:
    from chardet import DetectionDict

# Only Unicode is recognised by itself. Between older encodings, a guess could silently be wrong.
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_UNICODE = (*_WITH_BYTE_ORDER_MARK, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")

_TAR = "application/x-tar"
# What to tell somebody who takes one of these for text, by the start of its media type.
_NOT_TEXT = {
    "application/pdf": "a PDF, not text: export it as plain text first",
    "application/vnd.openxmlformats": "an Office file, not text: export it as plain text first",
    "application/vnd.oasis": "an Office file, not text: export it as plain text first",
    "application/zip": "a zip or Office file, not text: export it as plain text first",
    "application/gzip": "a gzip file, not text: export it as plain text first",
    _TAR: "an archive, not text: `kvgraft publish` stores a .kvg file",
}
_SAMPLE_CHARACTERS = 65_536
_MOST_CONTROL_SHARE = 0.05
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
# The look-behinds try each run once, and not again from each of its characters.
_LINE_END = re.compile(r"(?<!\r)\r++\n|\r")
_NOT_LETTERS = re.compile(rf"(?<![^\w\x00-\x7f])[^\w\x00-\x7f]{{{limits.COMBINING_MARKS},}}")
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


class BinaryFile(InvalidInput):
    """The file is not text in any encoding."""


def read_stream(stream: BinaryIO, source: str) -> bytes:
    """Read a stream's bytes, up to the limit for text."""
    data = stream.read(limits.TEXT_BYTES + 1)
    if len(data) > limits.TEXT_BYTES:
        raise LimitExceeded(f"{source} is over the limit of {limits.TEXT_BYTES // limits.MIB} MiB of text")
    return data


def read_file(path: Path) -> bytes:
    """Read a file's bytes, up to the limit for text."""
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except FileNotFoundError:
        raise NotFound(f"there is no file {path}") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def files_in(folder: Path, most: int, skip: Callable[[str], None] | None = None) -> list[Path]:
    """List a folder's files without hidden ones, in an order that no file system or locale changes.

    What cannot be read inside it is an error, unless there is a `skip` to call with the reason.
    """

    def unreadable(error: OSError) -> None:
        reason = f"cannot read {error.filename}: {error.strerror}"
        if skip is None or Path(error.filename) == folder:
            raise InvalidInput(reason)
        skip(reason)

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable):
        # A volume's root has a lost+found, which only root can read.
        folders[:] = [name for name in folders if not name.startswith(".") and name != "lost+found"]
        for path in (Path(parent, name) for name in (*folders, *names) if not name.startswith(".")):
            try:
                is_file = path.is_file()
            except OSError as error:
                unreadable(error)
                continue
            if is_file:
                found.append(path)
            elif path.is_symlink() or not path.is_dir():
                message = f"skipping {path}, which is a special file or a link that is not to a file"
                warnings.warn(message, KvgraftWarning, stacklevel=1)
        limits.require_at_most(most, len(found), f"files in {folder}")
    return sorted(found, key=lambda path: [unicodedata.normalize("NFC", part) for part in path.parts])


def _require_not_binary(text: str, source: str) -> None:
    """Refuse what has a zero, or more control characters than any text."""
    sample = text[:_SAMPLE_CHARACTERS]
    if "\0" in text or len(_CONTROL.findall(sample)) > len(sample) * _MOST_CONTROL_SHARE:
        raise BinaryFile(f"{source} is a binary file, not text (if it is text, pass --encoding)") from None


def _detect(data: bytes, encodings: tuple[str, ...]) -> "DetectionDict":
    import chardet

    return chardet.detect(
        data, include_encodings=encodings, no_match_encoding=None, empty_input_encoding=None
    )


def _require_no_other_format(data: bytes, source: str) -> None:
    """Refuse a PDF, an archive or the like, by its name."""
    # UTF-16 without a mark is not offered, since the zeros of a short header can pass for it.
    media_type = str(_detect(data, _WITH_BYTE_ORDER_MARK)["mime_type"])
    if media_type == _TAR and b"\0" not in data:  # A tar's mark is "ustar", which also ends Spanish words.
        return
    for start, what in _NOT_TEXT.items():
        if media_type.startswith(start):
            raise BinaryFile(f"{source} is {what}")


def decode(data: bytes, source: str, encoding: str | None = None, *, compose: bool = True) -> str:
    """Turn a file's bytes into text. With `compose`, its line ends become LF and its accents are composed.

    `encoding` is UTF-8 by default, and a byte-order mark overrides it. No other encoding is tried.
    """
    _require_no_other_format(data, source)
    found = _detect(data, _WITH_BYTE_ORDER_MARK if encoding else _UNICODE)
    codec = found["encoding"] or encoding or "utf-8"
    try:
        text = data.decode(codec)
    except LookupError:
        raise InvalidInput(f"--encoding {codec!r} is not a text encoding: try cp1252 or utf-16") from None
    except UnicodeError as error:
        if not encoding and not found["encoding"]:
            # A folder's binary files are skipped, but text in another encoding is an error.
            _require_not_binary(data.decode("ascii", "replace"), source)
        raise InvalidInput(
            f"{source} is not valid {codec.upper()} at byte {getattr(error, 'start', 0):,}: "
            "name its encoding with --encoding, such as --encoding cp1252"
        ) from None
    _require_not_binary(text, source)

    # DOS editors end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return normalise(text, source) if compose else text


def read(path: Path, encoding: str | None = None, *, compose: bool = True) -> str:
    """Read a file, and `decode` it."""
    return decode(read_file(path), str(path), encoding, compose=compose)


def _is_combining_mark(character: str) -> bool:
    return unicodedata.category(character) == "Mn" or unicodedata.combining(character) > 0


def _limit_combining_marks(text: str, source: str) -> None:
    """Refuse a long run of marks, which composing would sort in quadratic time."""
    for run in _NOT_LETTERS.finditer(text):
        for is_mark, characters in groupby(run[0], _is_combining_mark):
            if is_mark and any(islice(characters, limits.COMBINING_MARKS, None)):
                raise LimitExceeded(
                    f"{source} is over the limit of {limits.COMBINING_MARKS} combining marks in a row, "
                    f"after character {run.start():,}"
                )


def composed(text: str, source: str) -> str:
    """Return the text with its accents composed (NFC)."""
    if text.isascii():
        return text
    _limit_combining_marks(text, source)
    return unicodedata.normalize("NFC", text)


def normalise(text: str, source: str = "the text") -> str:
    """Return the text with LF for its line ends, and its accents composed."""
    return composed(_LINE_END.sub("\n", text), source)


def parse_toml(text: str, source: str) -> dict[str, Any]:
    limits.require_at_most(limits.SETTINGS_BYTES, len(text), f"characters in {source}")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InvalidInput(f"{source} is nested too deeply") from None
    except ValueError as error:
        raise InvalidInput(f"{source} is not valid TOML: {error}") from None


def trim(text: str) -> str:
    """Drop the blank lines at either end. The first line keeps its indent."""
    return _LEADING_BLANK_LINES.sub("", text).rstrip()


def read_certificate(path: Path) -> str:
    content = read(path)
    if "-----BEGIN CERTIFICATE-----" not in content:
        raise InvalidInput(f"{path} is not a PEM certificate")
    return content
