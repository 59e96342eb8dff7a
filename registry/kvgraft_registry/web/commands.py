"""The commands that pages offer. Each runs as it is shown, once its marked placeholders are filled in."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from markupsafe import Markup, escape

from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.operations.provenance import settings_to_match


@dataclass(frozen=True, slots=True)
class Placeholder:
    """A word that the visitor must replace."""

    name: str
    meaning: str = ""


Word = str | Placeholder


def _shown(word: Word) -> Markup:
    if isinstance(word, Placeholder):
        return Markup("<var>{}</var>").format(word.name)
    return escape(shlex.quote(word))


@dataclass(frozen=True, slots=True)
class Commands:
    """Writes commands as HTML, for one registry."""

    variables: Mapping[str, str]
    """The environment variables that each command starts with."""

    placeholder = Placeholder

    def show(self, *words: Word) -> Markup:
        """Write one command, from the words that follow `kvgraft`."""
        setting = "".join(f"{name}={shlex.quote(value)} " for name, value in self.variables.items())
        line = Markup(" ").join(map(_shown, ("kvgraft", *words)))
        return Markup('<code class="command">{}{}</code>').format(setting, line)


def _options(artifact: Artifact, deposit: Deposit) -> Iterator[tuple[str, Word]]:
    settings = settings_to_match(artifact, deposit)
    # Only a hub's model has a revision. Any other name means something on the depositor's machine alone.
    if "revision" not in settings:
        name = settings.pop("model", "the depositor's model")
        yield "model", Placeholder("MODEL", f"the folder, file or hub name of {name}")
    if adapter := settings.pop("adapter", ""):
        yield "adapter", Placeholder("ADAPTER", f"the folder or hub name of {adapter}")
    yield from settings.items()
    if settings.get("engine") == "vllm":
        yield "engine-config", Placeholder("FILE", "the file that your vLLM server starts with")


def _takes_a_question(artifact: Artifact, deposit: Deposit) -> bool:
    """Whether `kvgraft ask` is known to accept it as a context."""
    if artifact.fingerprint.get("engine") == "vllm":  # Only a server grafts its state.
        return False
    if artifact.state.tokens.framing == "raw":
        return True
    sequel = deposit.chat.sequel if deposit.chat else None
    return sequel is not None and sequel.takes != "nothing"


def to_match(artifact: Artifact, deposit: Deposit, reference: str) -> list[Word]:
    """The words of a command that loads the model as a trusted `deposit` says that its signer did."""
    words: list[Word] = ["fingerprint"]
    if _takes_a_question(artifact, deposit):
        words = ["ask", Placeholder("QUESTION", "your question, in quotes"), "--context", reference]
    for name, value in _options(artifact, deposit):
        words += [f"--{name}", value] if value else [f"--{name}"]
    return words
