"""A question as a sequence of words and values. Only what cannot change its answer is left out."""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from itertools import groupby
from typing import TypeAlias

from text_to_num import text2num

from kvgraft.base.text import composed


@dataclass(frozen=True, slots=True)
class Value:
    """A number or a quoted string, and where it stands."""

    value: Decimal | str
    start: int = field(default=0, compare=False)
    end: int = field(default=0, compare=False)
    grouped: bool = field(default=False, compare=False)
    """Written with commas, which in a list could also part its items."""
    separator: str = field(default="", compare=False)
    """The comma or "and" that parts it from a value before it."""


Term: TypeAlias = str | Value

PERCENT = "%"
_STOP = "pause ."
_COMMA = "pause ,"

_STRING = r""""[^"\n]*"|“[^“”\n]*”|(?<![\w)'’])['‘][^'‘’\n]+['’](?!\w)"""
_TOKEN = re.compile(
    rf"(?P<string>{_STRING})"
    r"""|(?P<number>(?:(?<![^\s(\[{,=])[-\u2212])?
        (?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[1-9][0-9]*|0(?![0-9])|(?<![\w.)])(?=\.[0-9]))
        (?:\.[0-9]+)?)(?P<ordinal>(?:st|nd|rd|th)\b)?
    |(?P<word>[^\W\d]+(?:['’][^\W\d]+)*|\d+)
    |(?P<pause>(?:[.,;:?]|(?<![\d)])(?<!\b[^\W\d])!)(?=\s|$)|(?<=[^\W\d])[.,;?](?=[^\W\d]{2})|(?<=\d),(?=-?\d))
    |(?P<sign>\S)""",
    re.VERBOSE,
)
# "12 500", "2 1/2", "2 and 1/2" and "5 -3" may be one number, and must not pass for two.
_GOES_ON = re.compile(r"(?<=\d\s)(?:\d{3}(?!\d)|\d+/\d|[-\u2212]\d)|(?<=\d\sand\s)\d+/\d")
_DOUBTFUL = re.compile(
    r"""(?<![\d.])(?<!\d,)[-\u2212]?
    (?:[1-9]\d{0,2}\.\d\d0|(?![1-9]\d{0,2},\d{3}(?!\d))\d+,\d+)(?![.,]?\d)""",
    re.VERBOSE,
)
_ANOTHER_NUMBER = re.compile(r" \d")
_INDENT = re.compile(r"\n( +)$")
_MOST_DIGITS = 1000
_OPENING = re.compile(r"(?:please,? )?(?:what is|what['’]s|find|compute|calculate|determine) ", re.IGNORECASE)
_QUESTION = re.compile(rf"{_OPENING.pattern}|how (?:many|much) ", re.IGNORECASE)
_LOOK_AHEAD = 32
_SYMBOL = re.compile(
    r"(?!pm$)[mpzyrq](?:[abgjlmnstvw]|mole?s?|rem|torr|bits?|bps|bytes?|bar|cal|eq|ev|hz|ohms?|pa|rad|sec|sv|wh)"
    r"|[kgt]b(?:ps)?|cal(?:ories?)?",
    re.IGNORECASE,
)
"""Units in which case makes a difference, as between mega and milli, or bits and bytes."""
_SHORT_WORDS = {
    "an",
    "as",
    "at",
    "by",
    "do",
    "he",
    "if",
    "in",
    "is",
    "it",
    "my",
    "of",
    "on",
    "so",
    "to",
    "we",
}
_AFTER_AN_ARTICLE = re.compile(r" +(?!(?:is|was|has|equals|and|or|plus|minus|times)\b)\$?\w")
_LISTED = re.compile(r"\b([^\W\d]+), (?=(?!(?:and|or)\b)([^\W\d]+)(?: \w+)?(?:,| and | or ))")
"""Two words with a comma between them, where a list goes on."""
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SPELLED = re.compile(r"[a-z]+(?:[ -][a-z]+){0,15}", re.IGNORECASE)
_SCALED = re.compile(rf" ({'|'.join(_SCALES)})\b", re.IGNORECASE)
_NOT_IN_A_SHAPE = {"please", "what", "is", "s", "find", "compute", "calculate", "determine", "percent", "th"}
_NOT_IN_A_SHAPE |= {"st", "nd", "rd", "and", "a", "half", *_SCALES}


@lru_cache(100_000)
def _number(words: str) -> int | None:
    with suppress(ValueError):  # It would take "o" for zero, and "hundreds" for 100.
        return None if re.search(r"\bo\b|s\b", words) else int(text2num(words, "en"))
    return None


def _spelled(text: str, start: int) -> tuple[Decimal, int] | None:
    """Read the longest number in words that starts here. Returns its value and its end."""
    if not (run := _SPELLED.match(text, start)):
        return None
    words = run[0].lower()
    for opening, value in (("half a", Decimal("0.5")), ("a", Decimal(1))):
        if words.startswith(opening) and _SCALED.match(words, len(opening)):
            more = _spelled(text, start + 2) if opening == "a" else None
            return more or (value, start + len(opening))
    ends = [found.end() for found in re.finditer("[a-z]+", words)]
    for end in reversed(ends) if _number(words[: ends[0]]) is not None else ():
        if (number := _number(words[:end])) is not None and not words[:end].endswith(" and"):
            return Decimal(number), start + end
    return None


def doubtful(text: str, start: int) -> str | None:
    """Find a number here that has another value outside English, as "3,5" and "1.200" do.

    "(3,5)" is a pair, and no such number.
    """
    if not (found := _DOUBTFUL.match(text, start)):
        return None
    around = text[start - 1 : start] + text[found.end() : found.end() + 1]
    return None if "," in found[0] and around in ("()", "[]", "{}") else found[0]


def _is_only_a_sentences_capital(word: str, following: str) -> bool:
    """Whether a sentence's first word means the same in lower case. "Mmol" does not, nor "A" in "A = 5"."""
    if word == "A":
        return bool(_AFTER_AN_ARTICLE.match(following))
    if not word[1:].islower() or _SYMBOL.fullmatch(word):
        return False
    return len(word) > 2 or word.lower() in _SHORT_WORDS


def _word(word: str, following: str, *, opens_a_sentence: bool) -> str:
    """Turn a word into a term.

    Case counts, since it tells Mmol from mmol, Polish from polish, and one variable from another.
    """
    word = word.replace("’", "'")
    if word.lower() == "percent":
        return PERCENT
    if opens_a_sentence and _is_only_a_sentences_capital(word, following):
        return word.lower()
    return word


def _pause(mark: str, following: str) -> str:
    """Turn punctuation into a term.

    It counts: "Mary, Ann and Tom" are three, and "2 plus 3, squared" is 25.
    """
    if mark in ".!?" or (mark == "," and _QUESTION.match(following.lstrip())):
        return _STOP
    return _COMMA if mark == "," else f"pause {mark}"


def _join_the_list(found: list[Term], value: Value) -> None:
    """Drop the comma or "and" between the last two values, so that a list may have any length."""
    for between in ([_COMMA], ["and"], [_COMMA, "and"]):
        first = len(found) - len(between) - 2
        if first >= 0 and found[first + 1 : -1] == between and isinstance(found[first], Value):
            found[first + 1 :] = [replace(value, separator=between[-1])]
            return


def groupings(found: list[Term]) -> list[tuple[str, ...]]:
    """Describe how each run of values is parted.

    All plain lists are alike, but "2 5 kg bags" is not "2 and 5".
    """
    runs = [list(run) for is_value, run in groupby(found, lambda term: isinstance(term, Value)) if is_value]
    parted = [tuple(value.separator for value in run[1:] if isinstance(value, Value)) for run in runs]
    return [() if _is_a_plain_list(separators) else separators for separators in parted]


def _is_a_plain_list(separators: tuple[str, ...]) -> bool:
    if len(set(separators)) == 1:
        return separators != ("",)
    return set(separators[:-1]) <= {_COMMA} and separators[-1:] != ("",)


def with_plain_spaces(text: str) -> str:
    """Replace typeset spaces, as between a number and its unit, with plain ones. No character moves."""
    return re.sub(r"[^\S\n]", " ", text)


def terms(question: str) -> list[Term]:
    """Split a question into its words, values and pauses. Places count in its composed form."""
    given = composed(question, "the question")
    text = with_plain_spaces(given)
    found: list[Term] = []
    at = 0
    follows_a_pause = True
    has_blocks = ":\n " in text
    while token := _TOKEN.search(text, at):
        # A line's end parts names and rows as a full stop does.
        if "\n" in text[at : token.start()] and not (follows_a_pause or token["pause"]):
            found.append(_STOP)
            follows_a_pause = True
        if has_blocks and (indent := _INDENT.search(text, at, token.start())):
            found.append(f"indent {len(indent[1])}")
        start, at = token.span()
        following = text[at : at + _LOOK_AHEAD]
        if follows_a_pause and (opening := _OPENING.match(text, start)):
            at = opening.end()
            follows_a_pause = False
            continue
        if _GOES_ON.match(text, start):
            found.append("goes on")
        if token["number"] and (doubt := doubtful(text, start)):
            found.append("decimal comma" if "," in doubt else doubt)
        digits = token["number"] and Decimal(token["number"].replace(",", "").replace("\u2212", "-"))
        if len(token[0]) > _MOST_DIGITS and token["number"]:
            found.append(token[0])
        elif token["ordinal"]:
            found += [Value(Decimal(digits), start, token.end("number")), "th"]
        elif number := (Decimal(digits), at) if token["number"] else token["word"] and _spelled(text, start):
            value, at = number
            if (scale := _SCALED.match(text, at)) and abs(value) < 1000 and len(str(value)) < 16:
                value = value * _SCALES[scale[1].lower()]
                at = scale.end()
            found.append(Value(value, start, at, "," in token[0]))
            if text[at - 1].isalpha() and _ANOTHER_NUMBER.match(text, at):
                found.append("goes on")
        elif token["string"]:
            found.append(Value(given[start + 1 : at - 1], start, at))
        elif token["word"]:
            opens_a_sentence = follows_a_pause and found[-1:] in ([], [_STOP])
            found.append(_word(token["word"], following, opens_a_sentence=opens_a_sentence))
            if following[:1].isdigit():  # "CO2" is not "CO 2", nor "2e3" "2 e3".
                found.append("between digits" if text[start - 1 : start].isdigit() else "before a digit")
        elif token["sign"]:
            found.append(token["sign"])
        else:
            found.append(_pause(token["pause"], following))
        if isinstance(found[-1], Value):
            _join_the_list(found, found[-1])
        follows_a_pause = bool(token["pause"])
    return found[:-1] if found[-1:] == [_STOP] else found


def _symbols(text: str) -> set[str]:
    """Collect the units' symbols in a text. A litre is l or L, so those count as one."""
    return {re.sub("L$", "l", word) for word in re.findall(r"[^\W\d]+", text) if _SYMBOL.fullmatch(word)}


def differ_in_small_print(first: str, second: str) -> bool:
    """Tell whether one text has a unit's symbol in another case, or joins items that the other lists."""
    for ours, theirs in ((first, second), (second, first)):
        other_symbols = _symbols(theirs)
        folded = {symbol.lower() for symbol in other_symbols}
        if any(symbol.lower() in folded for symbol in _symbols(ours) - other_symbols):
            return True
        for left, right in _LISTED.findall(ours):
            are_alike = left[0].isupper() == right[0].isupper()
            if are_alike and re.search(rf"\b{left} {right}\b", theirs) and f"{left} {right}" not in ours:
                return True
    return False


def shape(question: str) -> int:
    """Hash a question so that those which differ only in their values are equal.

    It is quick, and so is equal for a few others too.
    """
    words = re.findall(r"[^\W\d]+", re.sub(_STRING, " ", question).lower())
    kept = (word for word in words if word not in _NOT_IN_A_SHAPE and _number(word) is None)
    return zlib.crc32(" ".join(kept).encode())
