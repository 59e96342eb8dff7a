"""What an engine must do. Schedule, keys, transfer and trust exist once, above this."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from kvgraft.digest import Bytes, Digest
from kvgraft.errors import UnsupportedModel
from kvgraft.fingerprint import Value
from kvgraft.manifest import Part


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a model came from. It goes in attestations, to help people, and never in a fingerprint."""

    model: str = ""
    revision: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)


class Logits(Protocol):
    """The last position's logits."""

    @property
    def native(self) -> Any:
        """As the engine's own kind of array."""

    def digest(self) -> Digest:
        """Of their bytes, in their own dtype."""

    def floats(self) -> npt.NDArray[np.float32]: ...


def require_numbers(scores: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    if not np.isfinite(scores.max()):
        raise UnsupportedModel(
            "the model's logits are NaN or infinite: if it overflows float16, use bfloat16"
        )
    return scores


@dataclass(frozen=True, slots=True)
class ArrayLogits:
    native: npt.NDArray[np.float32]

    def digest(self) -> Digest:
        return Digest.of(self.native.tobytes())

    def floats(self) -> npt.NDArray[np.float32]:
        return self.native


@dataclass(frozen=True, slots=True)
class Slot:
    """Memory for one part of one step. The model can see it only after `keep` and `Context.resume`."""

    targets: Sequence[Bytes]
    keep: Callable[[], None] = lambda: None
    lasting: bool = False
    """Whether the targets are the cache itself, and so cost nothing to hold on to."""
    filled: bool = False
    """Whether it still holds what its label names, from an earlier graft."""


class Context(Protocol):
    """The state of one prompt."""

    def expect(self, steps: Sequence[Sequence[int]]) -> None:
        """Announce the steps that will be exported, for an engine that can only run a whole prompt."""

    def advance(self, tokens: Sequence[int]) -> None:
        """Run a step for its state alone."""

    def run(self, tokens: Sequence[int]) -> Logits:
        """Run a step."""

    def export(self, part: int) -> Sequence[Bytes]:
        """One part of the last step's state. It stays valid while later steps run."""

    def slot(self, part: int, start: int, rows: int, size: int, label: object = None) -> Slot:
        """Where to put a part of the step of `rows` tokens at `start`. Called from several threads.

        `label` names the content, so that an engine can see that it has those very bytes there already.
        """

    def resume(self, position: int) -> None:
        """Go on from `position`, on the slots that were kept. Slots past it are ignored.

        If the engine cannot read one, it raises `IntegrityError`, and the context is empty again.
        """

    def release(self) -> Any:
        """Hand the state to the caller, as the engine's own kind of cache."""


class Engine(Protocol):
    origin: Origin
    layout: tuple[Part, ...]
    vocabulary: int
    stop_tokens: Collection[int]
    context_length: int
    context_limit: str
    """What sets `context_length`, for messages."""

    def working(self) -> AbstractContextManager[None]:
        """Surrounds all use of the model, and leaves the model and the process as it found them."""

    def changed(self, *, careful: bool) -> bool:
        """Whether `describe` might now give another answer. It is cheap, unless it is `careful`."""

    def describe(self, *, thorough: bool = False) -> dict[str, Value]:
        """The declared fields of the fingerprint. Also brings the attributes above up to date."""

    def open(self, capacity: int, *, stock: bool = False) -> Context:
        """An empty context with room for `capacity` tokens. A `stock` one takes none of our fast paths."""
