"""JSON with one spelling (sorted keys, no spaces), read into checked types."""

from typing import Any, TypeVar

import msgspec

from kvgraft.errors import InvalidInput

T = TypeVar("T")


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A JSON object with a fixed set of fields."""


class _Versioned(msgspec.Struct):
    """The one field that every version of a file has."""

    format: int


def _from_text(kind: Any, value: object) -> object:
    """Build `Digest` and the other checked strings."""
    try:
        return kind(value)
    except InvalidInput as error:
        # msgspec adds the path of the field to a ValueError.
        raise ValueError(str(error)) from None


def _to_text(value: object) -> str:
    if isinstance(value, str):
        return str(value)
    raise NotImplementedError(type(value))


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value, order="sorted", enc_hook=_to_text)
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{error.object!r:.80} is not valid Unicode") from None


def plain(value: object) -> Any:
    """Return the value as dicts, lists, strings and numbers."""
    return msgspec.to_builtins(value, enc_hook=_to_text)


def decode(data: bytes, kind: type[T], what: str) -> T:
    """Parse JSON into a checked type. An error calls it `what`."""
    try:
        return msgspec.json.decode(data, type=kind, dec_hook=_from_text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(f"{what} is malformed: {error!s:.300}") from None


def convert(value: object, kind: type[T], what: str) -> T:
    """Turn dicts and lists that are parsed already into a checked type."""
    try:
        return msgspec.convert(value, type=kind, dec_hook=_from_text)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"{what} is malformed: {error!s:.300}") from None


def require_format(found: int, known: int, what: str) -> None:
    """Refuse a format that is later than `known`, the latest that this code reads."""
    if not 1 <= found <= known:
        raise InvalidInput(f"{what} has format {found}, and this kvgraft reads {known}: upgrade kvgraft")


def format_of(data: bytes, what: str) -> int:
    return decode(data, _Versioned, what).format


def decode_versioned(data: bytes, kind: type[T], what: str, known: int = 1) -> T:
    """Decode a file that has a `format`. That is checked first, so a newer one is not called malformed."""
    require_format(format_of(data, what), known, what)
    return decode(data, kind, what)
