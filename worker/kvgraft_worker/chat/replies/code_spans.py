"""Telling whether a reply's calls stand in Markdown code, where they may be only examples.

A CommonMark parser would not do: models also open and close a fence in the middle of a line.
"""

import re
from collections.abc import Sequence

_CALL = "\0"
"""Stands for a call in the text around it."""
_BACKTICKS = re.compile(r"`+")
_QUOTES_AND_BULLETS = r"(?:[\s>]|[-+*]\s|\d+[.)]\s)*+"
_FENCE_AT_THE_START = re.compile(rf"{_QUOTES_AND_BULLETS}(`{{3,}}+(?=[^`]*$)|~{{3,}}+(?!.*~~~))")
_TILDES_AFTER_A_COLON = re.compile(r"[:>]\s*+(~{3,}+)\w*\s*$")
# Without a language or a line break after them, backticks in a sentence are only mentioned.
_AFTER_AN_OPENING_FENCE = re.compile(r"\w|\s*$")


def _closes(fence: str, line: str) -> bool:
    """Whether a line ends with the only run of the fence's character that is long enough to close it."""
    before, found, after = line.partition(fence)
    return bool(found) and _CALL not in before and not after.lstrip(fence[0]).partition(_CALL)[0].strip()


def _without_spans(line: str) -> str | None:
    """A line without the code that opens and closes in it. None if a call is in such code."""
    position = 0
    while opening := _BACKTICKS.search(line, position):
        closing = re.compile(rf"(?<!`){opening[0]}(?!`)").search(line, opening.end())
        if not closing:
            position = opening.end()
        elif _CALL in line[opening.end() : closing.start()]:
            return None
        else:
            line = f"{line[: opening.start()]}.{line[closing.end() :]}"
            position = opening.start()
    return line


class _Scan:
    """The code that is open after some lines.

    `_fence` opened the current block. `_unclosed` has this paragraph's backticks that a later line may
    close, and whether a call has come since each.
    """

    def __init__(self) -> None:
        self._fence = ""
        self._unclosed: dict[str, bool] = {}

    def finds_a_call_in_code(self, line: str) -> bool:
        """Read the next line."""
        if self._fence:
            if not _closes(self._fence, line):
                return _CALL in line
            self._fence = ""
            return False
        if not line.strip():
            self._unclosed.clear()
        if opening := _FENCE_AT_THE_START.match(line) or _TILDES_AFTER_A_COLON.search(line):
            self._open(opening[1])
            return _CALL in line[opening.end() :]
        rest = _without_spans(line)
        return rest is None or self._finds_one_after_backticks(rest)

    def _open(self, fence: str) -> None:
        self._fence = fence
        self._unclosed.clear()

    def _finds_one_after_backticks(self, line: str) -> bool:
        for mark in re.finditer(rf"`+|{_CALL}", line):
            if mark[0] == _CALL:
                self._unclosed = dict.fromkeys(self._unclosed, True)
            elif mark[0] in self._unclosed:
                if self._unclosed.pop(mark[0]):
                    return True
            elif line.startswith(_CALL, mark.end()):
                return True
            elif len(mark[0]) >= len("```") and _AFTER_AN_OPENING_FENCE.match(line, mark.end()):
                self._open(mark[0])
                return _CALL in line[mark.end() :]
            else:
                self._unclosed[mark[0]] = False
        return False


def has_a_call_in_code(prose: Sequence[str]) -> bool:
    """Whether any call is in a fence or in inline code. There is a call between each two texts of `prose`."""
    text = _CALL.join(part.replace(_CALL, " ") for part in prose)
    scan = _Scan()
    return any(scan.finds_a_call_in_code(line) for line in text.split("\n"))
