"""Problem families, each with a program that computes its answers. Their wordings are model-written."""

import re
from dataclasses import dataclass


def _blanked(wording):
    return re.sub(r"\{\d\}", "{}", wording)


@dataclass(frozen=True)
class Family:
    name: str
    program: str
    values: list[tuple]
    """The stored instance's arguments, and then its variants'."""
    question: str
    reworded: list[str]
    """As someone who has seen the question would type it again."""
    paraphrase: str
    """As someone who never saw it would put it."""
    look_alikes: list[str]
    """They read alike, and ask something else."""

    def __post_init__(self):
        # The stored wording with its values in another order is a variant, which the program answers.
        self.look_alikes[:] = [w for w in self.look_alikes if _blanked(w) != _blanked(self.question)]

    def ask(self, wording, number):
        shown = (", ".join(map(str, v)) if isinstance(v, list) else v for v in self.values[number])
        return wording.format(*shown)

    def answer(self, number):
        names = {}
        exec(self.program, names)
        return names["solve"](*self.values[number])

    def entry(self):
        return {
            "question": self.ask(self.question, 0),
            "program": self.program,
            "arguments": list(self.values[0]),
            "answer": self.answer(0),
        }
