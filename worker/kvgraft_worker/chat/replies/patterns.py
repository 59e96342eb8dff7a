"""A schema's patterns in the lenient syntax that JavaScript takes without the `u` flag.

There, a character that cannot be special in its place stands for itself, as the hyphen does in `[\\w-.]`.
"""

import re

import jsonschema_rs

_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|[pP]\{[\w=]+\}|0[0-7]{0,2}|.)"
_PART = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_SET = re.compile(r"\\(?:[dDsSwW]|[pP]\{.*)")
_OTHER_SPELLINGS = {"[]": r"[^\s\S]", "[^]": r"[\s\S]", "{": r"\{", "}": r"\}", "]": r"\]"}


def _by_number(character: str) -> str:
    return rf"\x{ord(character):02x}" if character.isascii() else character


def _escape(escape: str) -> str:
    """Spell an escaped character by its number.

    An escaped letter is left alone, since other languages give it a meaning, as Python does to `\\Z`.
    """
    if escape.startswith(r"\0"):
        return _by_number(chr(int(escape[1:], 8)))
    escaped = escape[1]
    return escape if escaped.isascii() and escaped.isalnum() else _by_number(escaped)


def _in_a_class(atom: str) -> str:
    if atom == r"\b":
        return _by_number("\b")
    return _by_number(atom) if len(atom) == 1 else _escape(atom)


def _member(member: re.Match[str]) -> str:
    """Respell one character or range of a character class.

    A range with a set such as `\\w` at either end is no range, but its two ends and a hyphen.
    """
    ends = [end for end in member.groups() if end]
    hyphen = _by_number("-") if any(map(_SET.match, ends)) else "-"
    return hyphen.join(map(_in_a_class, ends))


def _part(found: re.Match[str]) -> str:
    part = found[0]
    if part in _OTHER_SPELLINGS or len(part) == 1:
        return _OTHER_SPELLINGS.get(part, part)
    if part.startswith("["):
        opening = "[^" if part.startswith("[^") else "["
        return f"{opening}{_MEMBER.sub(_member, part[len(opening) : -1])}]"
    return _escape(part) if part.startswith("\\") else part


def _compiles(pattern: str) -> bool:
    try:
        jsonschema_rs.validator_for({"pattern": pattern}, offline=True)
    except ValueError:
        return False
    return True


def standard(pattern: str) -> str:
    """The pattern in a spelling that the validator takes. It is unchanged if it is one, or has none."""
    if _compiles(pattern):
        return pattern
    strict = _PART.sub(_part, pattern)
    return strict if _compiles(strict) else pattern
