"""A question as a sequence of terms, without the words that cannot change its answer.

Embeddings put "the sum of the squares" nearer to "the square of the sum" than to its own paraphrase, so
they can only propose an entry. Whether two questions ask the same thing is decided on these terms. The
word lists are English. In another language only the same wording matches.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeAlias

from kvgraft.base.text import composed


@dataclass(frozen=True, slots=True)
class Value:
    """A number or a quoted string."""

    value: Decimal | str
    grouped: bool = False
    """Written with commas, which in a list could also part its items."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)


Term: TypeAlias = str | Value

_TOKEN = re.compile(
    r"""(?P<string>"[^"\n]*"|“[^”\n]*”|(?<![\w)'’])['‘][^'’\n]+['’](?!\w))
    |(?P<number>(?:(?<![^\s(\[{,=])-)?
        (?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[1-9][0-9]*|0(?![0-9])|(?<![\w.)])(?=\.[0-9]))
        (?:\.[0-9]+)?)(?P<ordinal>(?:st|nd|rd|th)\b)?
    |(?P<word>[^\W\d]+(?:['’][^\W\d]+)*|\d+)
    |(?P<pause>(?:[.,;:?]|(?<![\d)])!)(?=\s|$)|(?<=[^\W\d])[.,;?](?=[^\W\d]{2})|(?<=\d),(?=-?\d))
    |(?P<sign>\S)""",
    re.VERBOSE,
)
_ENDING = re.compile(r"(?P<stem>[a-z]{4,}?)(?:ing|ed|e)?")
# "12 500" and "twenty one" may each be one number, and must not pass for two.
_GOES_ON = re.compile(r"(?<=\d\s)\d{3}(?!\d)|(?<=twenty\s)\w", re.IGNORECASE)
_QUOTE = re.compile(r"[\"“‘]|(?<!\w)'")
_SPELLINGS = [
    (re.compile(r"\$(\d[\d,]*(?<!,)(?:\.\d+)?)(?![\w$]|\.\d)(?!.*\w\$)"), r"\1 dollar"),
    (re.compile(r"(?<=\s)\(([^\W\d]{2,}(?: [^\W\d]+)*)\)(?=[.?,]|$)"), r", \1"),
    (re.compile(r"(?<=\d)-(?=[^\W\d]{3})"), " "),
    (re.compile(r"\b(by|of) (\d+) (or|and) \1 (?=\d)"), r"\1 \2 \3 "),
    (re.compile(r"(\d (?:\w+ )?|% )an? (?=(?:second|minute|hour|day|night|week|month|year)\b)"), r"\1each "),
]
_SIGNS = {"!": "factorial", "%": "percent", "×": "*", "÷": "/", "&": "and"}
_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_NUMBERS = {word: Value(Decimal(number)) for number, word in enumerate(_SMALL_NUMBERS.split())}
_CONTRACTIONS = {"what's": "what is", "whats": "what is", "it's": "it is", "that's": "that is"}


def _phrases(text: str) -> list[tuple[str, ...]]:
    return sorted((tuple(phrase.split()) for phrase in text.split(",")), key=len, reverse=True)


# Dropped where a clause starts with them.
_LEAD_INS = _phrases(
    "please, hi, hello, hey, ok, okay, so, now, and, quick question, quick one, question, problem, thanks,"
    "thank you, can you, could you, would you, do you know, i need to know, i want to know, i need,"
    "i would like to know, i'd like to know, help me, let's say, say, suppose, assume, imagine, consider,"
    "given, if, when, for, take, sorry, just, quickly, same again, cheers,"
    "any idea, any chance you can, i wonder, i was wondering, i'm wondering, i want, i'd like, i forget"
)
_ASKS = _phrases(
    "what, which, find out, find, compute, calculate, determine, evaluate, work out, figure out, give me,"
    "give, tell me, remind me, show me, state, get, how much, check"
)
_YES_OR_NO = {"is", "are", "does", "do", "can", "has", "have"}
_OWNING = {"has", "have", "contain"}
_FILLERS = {
    *("a", "an", "the", "of", "in", "with", "is", "are", "be", "has", "have", "having", "do", "does"),
    *("it", "its", "their", "there", "this", "that", "these", "those", "which", "whose", "and"),
    *("please", "get", "if", "when", "contain", "you", "we", "given"),
}
_SYNONYMS = {
    "count": "how many, number of, count of, count up",
    "largest": "greatest, biggest, highest, maximum, max",
    "smallest": "lowest, minimum, min value",
    "sum": "total of, add up, sum up, add together",
    "mean": "average, arithmetic mean",
    "probability": "chance",
    "percent": "per cent, percentage",
    "each": "every, per",
    "to": "into, through, up to",
    "integer": "whole number",
    "gcd": "greatest common divisor, greatest common factor, highest common factor, gcf, hcf",
    "lcm": "least common multiple, lowest common multiple, smallest common multiple",
    "mod": "modulo",
    "round": "rounded, rounding",
    "^": "to the power of, to the power, raised to the power of, raised to the power",
    "way": "way to, way can, way are there to, way are there",
    "kmh": "km per hour, km each hour, km / h, kph, kilometre per hour, kilometer per hour",
    "mph": "mile per hour, mile each hour",
    "km": "kilometre, kilometer",
    "cm": "centimetre, centimeter",
    "kg": "kilogram",
    "meter": "metre",
    "liter": "litre",
    "prime": "prime number",
    "take": "taking, taken, took",
    "use": "using",
    "choose": "chosen, choosing, pick, picked, select, selected",
    "draw": "drawn",
    "buy": "bought, buying",
    "sell": "sold",
    "pay": "paid",
    "get": "getting",
    "reach": "reache",
    "altogether": "in total, in all",
    "if it": "if it",
    "": "value of, for me, respectively, thank, is fine",
}
_REPLACEMENTS = {phrase: term for term, phrases in _SYNONYMS.items() for phrase in _phrases(phrases)}
_LONGEST = max(map(len, _REPLACEMENTS))


def _word(text: str) -> str:
    """Case tells Mb from MB, and one variable from another."""
    plain = text.lower().replace("’", "'")
    common = plain in _FILLERS or (plain,) in _LEAD_INS or plain in {"i", "at", "on", "to", "by", "as"}
    return (
        plain if common or (len(text) > 2 and text[1:].islower()) or plain in _REPLACEMENTS.values() else text
    )


def _clauses(question: str) -> Iterator[list[Term]]:
    clause: list[Term] = []
    question = composed(question, "the question").replace("\u2212", "-")
    for pattern, spelling in () if _QUOTE.search(question) else _SPELLINGS:
        question = pattern.sub(spelling, question)
    for found in _TOKEN.finditer(question):
        if _GOES_ON.match(question, found.start()):
            clause.append("goes on")
        if found["string"]:
            clause.append(Value(found["string"][1:-1]))
        elif found["number"]:
            clause.append(Value(Decimal(found["number"].replace(",", "")), "," in found["number"]))
            clause += ["th"] if found["ordinal"] else []
        elif found["word"]:
            word = _word(found["word"])
            spelled = _CONTRACTIONS.get(word, word).removesuffix("'s") if word != "let's" else word
            clause += [_NUMBERS[word]] if word in _NUMBERS else spelled.split()
        elif found["sign"]:
            clause.append(_SIGNS.get(found["sign"], found["sign"]))
        elif not (found["pause"] == "," and clause and _in_a_list(clause[-1], question, found.end())):
            yield clause
            clause = []
    yield clause


def _in_a_list(before: Term, question: str, at: int) -> bool:
    return isinstance(before, Value) and bool(re.match(r"\s*(and )?-?\d", question[at : at + 12]))


def _without_opening(clause: list[Term]) -> tuple[list[Term], bool]:
    """The clause after its lead-ins, and whether it is one that asks."""
    asks = False
    while phrase := next((p for p in (*_ASKS, *_LEAD_INS) if tuple(clause[: len(p)]) == p), None):
        asks, clause = asks or phrase in _ASKS, clause[len(phrase) :]
    if clause and not asks and clause[0] in _YES_OR_NO:
        return ["whether", *clause], True
    return clause, asks or clause[:1] == ["how"]


def _singular(term: Term) -> Term:
    plural = isinstance(term, str) and len(term) > 3 and term[-1] == "s" and term[-2] not in "siu'"
    return term[:-1] if plural and isinstance(term, str) and term not in _FILLERS else term


def _stem(term: Term) -> Term:
    """Only a verb's endings. Short words stay whole, since a stem of three letters is often another word."""
    found = isinstance(term, str) and _ENDING.fullmatch(term)
    return re.sub("ll$", "l", found["stem"]) if found else term


def _canonical(clause: list[Term], asks: bool) -> Iterator[Term]:
    words, at = [_singular(term) for term in clause], 0
    while at < len(words):
        length = next((n for n in range(_LONGEST, 0, -1) if tuple(words[at : at + n]) in _REPLACEMENTS), 0)
        term = _REPLACEMENTS[tuple(map(str, words[at : at + length]))] if length else words[at]
        before, at = words[at - 1] if at else None, at + (length or 1)
        following = words[at] if at < len(words) else None
        # Before a sign or at the end, "a" is a variable.
        variable = term == "a" and not (isinstance(following, Value) or str(following or "").isalpha())
        # "12 has a factor of 3" and "what has a root of 4" are the inverses of the same words with "is".
        if (
            term in _OWNING
            and following
            and (isinstance(before, Value) or (asks and before in (None, "whether")))
        ):
            yield "has"
        elif term == "each" and not following:
            yield "apiece"
        elif variable or (term and term not in _FILLERS):
            yield _stem(term)
            if asks and not (following or length or isinstance(before, Value)) and term != clause[-1]:
                yield "plural"  # The price of the tickets is not that of a ticket.


def readings(question: str) -> list[list[Term]]:
    """The question's terms. If it asks after giving its facts, also with the asking clause first."""
    opened = map(_without_opening, _clauses(question))
    # A closing "what is it?" asks for what the facts leave out.
    unknown: list[Term] = ["it"]
    reduced = (
        ([*_canonical(words, asks)] or unknown * (asks and "it" in words), asks) for words, asks in opened
    )
    kept = [(terms, asks) for terms, asks in reduced if terms]
    orders = [kept]
    asking = [index for index, (_, asks) in enumerate(kept) if asks]
    if asking and asking[0]:
        orders.append([kept[asking[0]], *kept[: asking[0]], *kept[asking[0] + 1 :]])
    return [[term for terms, _ in order for term in terms] for order in orders]
