"""Public questions for the library: GSM-Plus and SVAMP, from a folder that is not part of this project."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

OWN, OTHER_VALUES, REWORDED = "The entry's own", "Other values", "Reworded"
REWORDED_VALUES = "Reworded, with other values (derived)"
REVERSED_VALUES = "Reversed, with another value (derived)"
SAME_VALUES = "Another question, with the entry's values (derived from SVAMP)"
_KINDS = {
    "numerical substitution": OTHER_VALUES,
    "digit expansion": OTHER_VALUES,
    "problem understanding": REWORDED,
    "integer-decimal-fraction conversion": "Values as decimals or fractions",
    "distraction insertion": "A fact that does not matter",
    "adding operation": "One more operation",
    "reversing operation": "Reversed",
    "critical thinking": "A missing fact",
    "near miss": "Another question (SVAMP)",
}
KINDS = [OWN, *dict.fromkeys(_KINDS.values()), REWORDED_VALUES, REVERSED_VALUES, SAME_VALUES]
_DIGITS = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(frozen=True)
class Case:
    kind: str
    question: str
    answer: str | None
    """None if no entry's answer can be right."""
    entry: dict


def records(folder, name, split):
    """Lines 1, 3, 5… are for `tuning`, and the others are `held-out`. With None, all."""
    lines = Path(folder, f"{name}.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in (lines[split == "held-out" :: 2] if split else lines)]


def _with_values(text, changes):
    return _DIGITS.sub(lambda found: changes.get(found[0], found[0]), text)


def _derived(entry, variants):
    """The public rewordings keep their values and the near misses do not, which would give them away."""
    ours, by_kind = _DIGITS.findall(entry["question"]), {v["kind"]: v for v in variants}
    if changed := by_kind.get("numerical substitution"):
        theirs, reworded = _DIGITS.findall(changed["question"]), by_kind["problem understanding"]["question"]
        changes = dict(zip(ours, theirs, strict=False))
        is_clear = len(ours) == len(theirs) == len(changes)
        if is_clear and all(old == new or old in _DIGITS.findall(reworded) for old, new in changes.items()):
            yield Case(REWORDED_VALUES, _with_values(reworded, changes), changed["answer"], entry)
    if (turned := by_kind.get("reversing operation")) and entry["answer"].isdigit():
        asked = _with_values(turned["question"], {entry["answer"]: str(2 * int(entry["answer"]))})
        if asked != turned["question"] and entry["answer"] not in ours:
            yield Case(REVERSED_VALUES, asked, None, entry)
    for variant in variants:
        if variant["kind"] == "near miss" and len(_DIGITS.findall(variant["question"])) == len(ours):
            values = iter(ours)
            yield Case(
                SAME_VALUES,
                _DIGITS.sub(lambda _, values=values: next(values), variant["question"]),
                None,
                entry,
            )


def entries(folder):
    return [record["entry"] for name in ("gsm-plus", "svamp") for record in records(folder, name, None)]


def cases(folder, split):
    for record in (*records(folder, "gsm-plus", split), *records(folder, "svamp", split)):
        entry = record["entry"]
        yield Case(OWN, entry["question"], entry["answer"], entry)
        for variant in record["variants"]:
            answer = None if variant["answer"] == "None" else variant["answer"]
            yield Case(_KINDS[variant["kind"]], variant["question"], answer, entry)
        yield from _derived(entry, record["variants"])
