"""Calls that each published template has written are read back as the same calls, or as none."""

import json
import random
import re
from collections import Counter

import pytest

from tests.support.replies import Reply, tool

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")]

# Under transformers, all but inkling show no call themselves.
UNREAD = {"inkling", "deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3", "mistral_v2"}
PARAMETERS = {
    "text": {"type": "string"},
    "version": {"$ref": "#/$defs/version"},
    "label": {"oneOf": [{"type": "string"}, {"type": "array"}]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "rows": {"type": "array"},
    "record": {"type": "object"},
}
TOOLS = [
    tool(name, properties=PARAMETERS, **{"$defs": {"version": {"type": "string"}}})
    for name in ("write", "files.remove-all")
]
PLAIN = [
    ("write", {"text": "7", "count": 2, "record": {"list": [1.5, "a, b: c", True]}}),
    ("files.remove-all", {"version": "3.10", "note": None, "flag": False}),
]
LOOKALIKES = [
    *("", "3.10", "007", "1e3", "-0", "true", "True", "NaN", "Infinity", "1_000", "0x10", "{}", '{"a": 1}'),
    *('"quoted"', "'quoted'", "(1, 2)", " padded ", "\n", "\nline\n", "a\r\nb", "C:\\new\\table", "\\u0041"),
]
CHARACTERS = [
    *" \n\t\r\\/'\"`,:;=(){}[]<>&\x00\x7f\u2028\ufffd",
    *("é", "字", "😀", "a", "7", "&lt;", "```", "\\n", "null", "None", "word"),
]
MARKERS = ["<think>", "</think>", "[/THINK]", "<channel|>", "<|message|>", "<|start|>", "<|eom|>"]
NUMBERS = [0, -1, 2**53 + 1, -(10**30), 0.1, -2.5, 1.0, 1e16, 1e-7, 1.7976931348623157e308, 5e-324]
_NEXT_MESSAGE = re.compile(r"</atem:function_calls><\|eom\|>.{0,80}?<\|message\|>\s*<atem:function_calls>")
_TAG = re.compile(r"<[^<>\n]+>|\[[A-Z_]+\]")


@pytest.fixture
def families(published, family):
    """Yields the name and `Family` of each template whose calls can be read."""

    def each():
        unread = set()
        for name, source in published.templates.items():
            if "tool_calls" not in source:
                continue
            found = family(name)
            if found.tool_calls.syntax:
                yield name, found
            else:
                unread.add(name)
        assert unread == UNREAD

    return each()


def most_calls(name):
    return 1 if name.startswith(("llama3", "gptoss")) else 2


def exactly(calls):
    """Python takes 1, 1.0 and True for the same."""
    return json.dumps(calls, sort_keys=True)


def unspaced(text):
    """Models vary in the line breaks between their tags, and Muse in how many calls one message has."""
    return "".join(_NEXT_MESSAGE.sub("", text).split())


def count_parts(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return 1 + sum(map(count_parts, parts))


class Calls:
    """Makes random calls. Their texts may hold pieces of `own`, which is how a template writes calls."""

    def __init__(self, seed, own=""):
        self._chance = random.Random(seed)
        self._pieces = re.findall(r"<[^<>\n]+>|\w+|.", own, re.DOTALL)
        self._tags = _TAG.findall(own) + MARKERS

    def _fragment(self):
        kind = self._chance.random() if self._pieces else 1
        if kind < 0.15:
            start = self._chance.randrange(len(self._pieces))
            return "".join(self._pieces[start : start + self._chance.choice([2, 4, 8, 20, 1000])])
        if kind < 0.3:
            return self._chance.choice(self._tags)
        return self._chance.choice(CHARACTERS)

    def _text(self):
        if self._chance.random() < 0.3:
            return self._chance.choice(LOOKALIKES)
        return "".join(self._fragment() for _ in range(self._chance.randint(1, 4)))

    def _rows(self, depth=0):
        return [self._any(depth + 1) for _ in range(self._chance.randint(0, 3))]

    def _record(self, depth=0):
        keys = [self._text() if self._chance.random() < 0.2 else key for key in ("name", "arguments")]
        return {key: self._any(depth + 1) for key in keys[: self._chance.randint(0, 2)]}

    def _any(self, depth):
        if depth < 3 and self._chance.random() < 0.2:
            return self._chance.choice([self._rows, self._record])(depth)
        return self._chance.choice([self._text(), self._chance.choice([*NUMBERS, True, False, None])])

    def _value(self, name):
        if name == "note":
            # Without quotes, these two words are null wherever the schema allows that.
            text = self._text()
            return None if text in ("null", "None") or self._chance.random() < 0.3 else text
        if name == "label":
            return "v" + self._text()
        plain = {"count": NUMBERS[:4], "ratio": NUMBERS, "flag": [True, False]}
        if name in plain:
            return self._chance.choice(plain[name])
        return {"rows": self._rows, "record": self._record}.get(name, self._text)()

    def make(self, most):
        calls = []
        for _ in range(self._chance.randint(1, most)):
            names = self._chance.sample(sorted(PARAMETERS), self._chance.randint(0, 3))
            called = self._chance.choice(TOOLS)["function"]["name"]
            calls.append((called, {name: self._value(name) for name in names}))
        return calls


def test_plain_calls_are_read_back_on_every_template_that_shows_them(families):
    count = 0
    for name, family in families:
        calls = PLAIN[: most_calls(name)]
        text = family.write(calls)
        assert family.read(text, TOOLS) == Reply("", "", calls), name
        count += 1
        if name == "gptoss":  # Its calls are messages of their own.
            continue
        assert family.read(text, TOOLS, "assistant\n<think>\n") == Reply("", "", calls), name
        assert family.read(f"<think>So.\n{text}", TOOLS) == Reply("", "So.", calls), name
        assert family.read(f"<think>So.\n{text}\n</think>\n", TOOLS) == Reply("", "So.", calls), name
        draft = family.write(PLAIN[:1])
        drafted = family.read(f"<think>Maybe {draft}\nNo.</think>Twelve.", TOOLS)
        assert (drafted.content, drafted.calls) == ("Twelve.", []), name
        other = family.write(PLAIN[1:])
        assert family.read(f"<think>Maybe {draft}</think>{other}", TOOLS).calls == PLAIN[1:], name
    assert count > 70


@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.long)])
def test_calls_with_hostile_values_are_read_back_the_same_or_not_at_all(families, rounds):
    outcomes = Counter()
    for name, family in families:
        random_calls = Calls(name, family.write(PLAIN[: most_calls(name)]))
        same = 0
        for _ in range(rounds):
            calls = random_calls.make(most_calls(name))
            text = family.write(calls)
            reply = family.read(text, TOOLS)
            if exactly(reply.calls) == exactly(calls):
                same += 1
                assert (reply.content, reply.reasoning, reply.error) == ("", "", None), (name, text)
            elif reply.calls and "< |" in text and family.write(reply.calls) == text:
                outcomes["changed by the template"] += 1  # Muse's breaks up the control tokens in a text.
            elif reply.calls:
                # Without escapes, a text can spell out one more argument or call that the schema accepts.
                assert not family.tool_calls.syntax.escapes, (name, text)
                assert unspaced(family.write(reply.calls)) == unspaced(text), (name, calls, reply.calls)
                assert count_parts(reply.calls) > count_parts(calls), (name, calls, reply.calls)
                outcomes["same text"] += 1
            else:
                assert not family.tool_calls.syntax.escapes, (name, text, reply.error)
                assert reply.content and reply.error, (name, text)
                outcomes["none"] += 1
        assert same > rounds * 0.4, name
        outcomes["same"] += same
    print(outcomes)
    assert outcomes["same"] > 0.8 * outcomes.total()
    assert outcomes["same text"] < 0.005 * outcomes.total()


@pytest.mark.parametrize("rounds", [3, pytest.param(200, marks=pytest.mark.long)])
def test_a_dropped_tag_or_a_cut_never_changes_a_call(families, rounds):
    for name, family in families:
        chance = random.Random(name)
        random_calls = Calls(name)
        for _ in range(rounds):
            calls = random_calls.make(most_calls(name))
            text = family.write(calls)
            if exactly(family.read(text, TOOLS).calls) != exactly(calls):
                continue
            whole = [exactly(calls[:count]) for count in range(len(calls) + 1)]
            for end in chance.sample(range(len(text)), 3):
                for is_cut_short in (True, False):
                    reply = family.read(text[:end], TOOLS, is_cut_short=is_cut_short)
                    assert exactly(reply.calls) in whole, (name, text[:end])
            # What only looks like a tag, inside or between values, is not the template's to drop.
            frame = family.write([(called, dict.fromkeys(arguments, "x")) for called, arguments in calls])
            tags = [tag for tag in _TAG.finditer(text) if len(tag[0]) > 4 and tag[0] in frame]
            for tag in chance.sample(tags, min(len(tags), 4)):
                damaged = text[: tag.start()] + text[tag.end() :]
                for call in family.read(damaged, TOOLS).calls:
                    assert exactly(call) in map(exactly, calls), (name, damaged)


def test_a_whole_call_is_kept_if_a_limit_cuts_the_next(families):
    for name, family in families:
        if most_calls(name) > 1:
            text = family.write(PLAIN)
            reply = family.read(text[: text.index("3.10") + 3], TOOLS, is_cut_short=True)
            assert reply.calls == PLAIN[:1], name
            assert reply.content.endswith("3.1") and "a, b" not in reply.content, name
