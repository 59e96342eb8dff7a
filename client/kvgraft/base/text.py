"""Text files as people save them, read as the same text."""

import os
import re
import unicodedata
import warnings
from pathlib import Path
from typing import BinaryIO

from kvgraft.base import limits
from kvgraft.errors import InvalidInput, KvgraftWarning, LimitExceeded, NotFound

# Only these are recognised by themselves. Between older encodings, a guess could silently be wrong.
_UNICODE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_SIGNATURES = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip or Office file", b"\x1f\x8b": "a gzip file"}
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
_LINE_END = re.compile(r"\r+\n|\r")
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


class BinaryFile(InvalidInput):
    """The file is not text in any encoding."""


def read_stream(stream: BinaryIO, source: str) -> bytes:
    data = stream.read(limits.TEXT_BYTES + 1)
    if len(data) > limits.TEXT_BYTES:
        raise LimitExceeded(f"{source} is over the limit of {limits.TEXT_BYTES // limits.MIB} MiB of text")
    return data


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except FileNotFoundError:
        raise NotFound(f"there is no file {path}") from None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def files_in(folder: Path, most: int) -> list[Path]:
    """Without hidden ones, in an order that no file system or locale changes."""

    def unreadable(error: OSError) -> None:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}")

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable):
        # A volume's root has a lost+found, which only root can read.
        folders[:] = [name for name in folders if not name.startswith(".") and name != "lost+found"]
        for path in (Path(parent, name) for name in (*folders, *names) if not name.startswith(".")):
            if path.is_file():
                found.append(path)
            elif path.is_symlink() or not path.is_dir():
                message = f"skipping {path}, which is a special file or a link that is not to a file"
                warnings.warn(message, KvgraftWarning, stacklevel=1)
        limits.require_at_most(most, len(found), f"files in {folder}")
    return sorted(found, key=lambda path: [unicodedata.normalize("NFC", part) for part in path.parts])


def _is_binary(text: str) -> bool:
    sample = text[:65536]
    return "\0" in text or len(_CONTROL.findall(sample)) > len(sample) / 20


def decode(data: bytes, source: str, encoding: str | None = None, *, compose: bool = True) -> str:
    """Decode, with LF for line ends and accents composed. `encoding` is for files that show none."""
    import chardet

    for signature, what in _SIGNATURES.items():
        if data.startswith(signature):
            raise BinaryFile(f"{source} is {what}, not text: export it as plain text first")
    if data[257:263] == b"ustar\0":
        raise BinaryFile(f"{source} is an archive, not text: `kvgraft publish` stores a .kvg file")
    # The library finds no encoding for plain UTF-8, since that is not on the list.
    shown = chardet.detect(
        data, include_encodings=_UNICODE, no_match_encoding=None, empty_input_encoding=None
    )["encoding"]
    chosen = shown or encoding or "utf-8"
    try:
        text = data.decode(chosen)
    except LookupError:
        raise InvalidInput(f"--encoding {chosen!r} is not a text encoding: try cp1252 or utf-16") from None
    except UnicodeError as error:
        if not encoding and not shown and _is_binary(data.decode("latin-1")):
            raise BinaryFile(
                f"{source} is a binary file, not text (if it is text, pass --encoding)"
            ) from None
        at = getattr(error, "start", 0)
        raise InvalidInput(
            f"{source} is not valid {chosen.upper()} at byte {at:,}: "
            "name its encoding with --encoding, such as --encoding cp1252"
        ) from None
    if _is_binary(text):
        raise BinaryFile(f"{source} is a binary file, not text (if it is text, pass --encoding)")
    # DOS editors end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return normalise(text) if compose else text


def normalise(text: str) -> str:
    return unicodedata.normalize("NFC", _LINE_END.sub("\n", text))


def trim(text: str) -> str:
    """Without blank lines at either end. The first line keeps its indent."""
    return _LEADING_BLANK_LINES.sub("", text).rstrip()
