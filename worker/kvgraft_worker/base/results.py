"""What a worker returns."""

from dataclasses import dataclass, field
from typing import Any

from kvgraft.connection.misses import MissReason


@dataclass(frozen=True, slots=True)
class Result:
    logits: Any = field(repr=False)
    """Of the prompt's last position, with shape (vocabulary,)."""
    logits_sha256: str
    """The SHA-256 of their bytes, in hex."""
    grafted: int
    """Prompt tokens whose state was restored."""
    computed: int
    """Prompt tokens that the model ran."""
    artifact: str | None
    """The digest of the artifact that was grafted."""
    miss_reason: MissReason | None
    """None on a hit. Set if nothing was grafted, or if a failure cut the graft short."""
    seconds: float
    """From the call to the logits: the time to first token."""

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Result.__slots__}


@dataclass(frozen=True, slots=True)
class Prefill(Result):
    """A prompt, run to its last position."""

    cache: Any = field(repr=False)
    """The caller's own, to go on with in the engine."""


@dataclass(frozen=True, slots=True)
class Generation(Result):
    """A prompt and its reply."""

    text: str
    """Empty if the worker has no tokenizer."""
    tokens: list[int]
    """Without the token that ended the reply."""
    finish_reason: str
    """`stop`, or `length` if `max_new_tokens` or the model's context ran out."""


@dataclass(frozen=True, slots=True)
class Replayed:
    """The verdict on an artifact that was computed again."""

    digest: str
    matches: bool
    step: int | None = None
    """If it does not match: the first step that differs, from zero."""
    tensor: str | None = None
    """And the first tensor that differs there."""
    own_deposit: bool = False
    """Whether this key also deposited it, in which case its replay counts for no policy."""
    adopted: bool = False
    """Whether this key signed it as its own deposit, in place of another key."""
    tags: tuple[str, ...] = ()
    """The tags that were signed anew."""
