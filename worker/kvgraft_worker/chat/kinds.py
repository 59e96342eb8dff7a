"""Sorting a chat's turns into kinds, such that a template treats the turns of one kind alike.

A template can carry something from one turn to a much later one: where the last real question was, or whether
a message said `/no_think`. It tells such turns by their form, and by texts that are written in its source.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.template import Template

_END_OF_A_LITERAL = re.compile(r"""\\+.|['"\n]""")
_LETTER = re.compile(r"[^\W\d_]")
# Most single words are the names of fields and roles, and any text may have them. These two are looked for.
_SOUGHT_WORDS = (
    re.compile(r"""(\w+)\\?['"]\s+(?:not\s+)?in\s+\S*(?:content|text)"""),
    re.compile(r"""(?:with|find|count)\(\s*\\?['"](\w+)"""),
)


@dataclass(frozen=True, slots=True)
class Kind:
    """What a template can test of a turn."""

    role: str
    has_calls: bool
    is_in_parts: bool
    is_blank: bool
    fields: frozenset[tuple[str, bool]]
    """Those that the template names, and whether each is true."""
    cues: frozenset[tuple[str, bool, bool]]
    """Those that its text has, and whether the text starts and ends with each."""


def _literals(source: str) -> set[str]:
    """Every piece of a quoted text. The code between two quotes is among them, and does no harm."""
    return {piece.strip() for piece in _END_OF_A_LITERAL.split(source) if _LETTER.search(piece)}


def kinds_of(turns: Sequence[Turn], template: Template) -> list[Kind]:
    """The kind of each turn. A *cue* is a text that the template may look for in a message."""
    source = template.tokenizer.template.lower()
    texts = ["\n".join(turn.texts).strip().lower() for turn in turns]
    literals = _literals(source)
    sought = {literal for literal in literals if not literal.isidentifier()}
    sought |= {word for pattern in _SOUGHT_WORDS for word in pattern.findall(source)}
    whole_chat = "\n".join(texts)
    present = [cue for cue in sought if cue in whole_chat]

    def kind(turn: Turn, text: str) -> Kind:
        cues = [cue for cue in present if cue in text]
        if text in literals:
            cues.append(text)
        return Kind(
            role=turn.role,
            has_calls=bool(turn.calls),
            is_in_parts=isinstance(turn.content, list),
            is_blank=not text,
            fields=frozenset(
                (name, bool(value)) for name, value in turn.fields.items() if str(name).lower() in source
            ),
            cues=frozenset((cue, text.startswith(cue), text.endswith(cue)) for cue in cues),
        )

    return list(map(kind, turns, texts))
