"""The manifest: what an artifact holds. Its SHA-256 is the artifact's digest. See docs/format.md."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta

from kvgraft.base import canonical, limits
from kvgraft.base.canonical import Record
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import schedule
from kvgraft.formats.fingerprint import Fingerprint, Value

FORMAT = 1
SPARSE_FORMAT = 2
"""The format of a manifest that leaves out some rows of sliding windows, which no graft reads."""
FORMATS = (FORMAT, SPARSE_FORMAT)

KEY_START_BYTES = 4
"""How much of each key a registry lists."""

ITEM_SIZES = {
    "bool": 1, "uint8": 1, "int8": 1, "float8_e4m3fn": 1, "float8_e5m2": 1,
    "int16": 2, "float16": 2, "bfloat16": 2,
    "int32": 4, "float32": 4,
    "int64": 8, "float64": 8,
}  # fmt: skip

ROWS = -1
"""In a shape, this stands for the number of tokens in the step."""

_Count = Annotated[int, Meta(ge=1, le=limits.TOKENS)]
_Label = Annotated[str, Meta(max_length=200)]


# A long prompt has thousands of chunks and steps. Hidden from Python's collector, they set it off less often.
class Chunk(Record, frozen=True, gc=False):
    """The name of some content: the digest and size of its bytes before they are encoded."""

    digest: Digest
    size: Annotated[int, Meta(ge=1)]


class Tensor(Record, frozen=True):
    """The layout of one tensor in a part."""

    name: _Label
    dtype: _Label
    shape: Annotated[tuple[Annotated[int, Meta(ge=ROWS, le=1 << 31)], ...], Meta(max_length=8)]

    def size(self, rows: int) -> int:
        return ITEM_SIZES[self.dtype] * math.prod(rows if n == ROWS else n for n in self.shape)


class Part(Record, frozen=True):
    """Tensors that are stored together for a step. With no tensors, the part is opaque bytes."""

    rank: Annotated[int, Meta(ge=0, le=1 << 16)]
    group: _Label
    mode: Literal["append", "snapshot"]
    window: Annotated[int, Meta(ge=1, le=1 << 31)] | None
    """For a sliding window, its size: a graft needs only the last `window - 1` rows."""
    tensors: tuple[Tensor, ...]

    def size(self, rows: int) -> int:
        return sum(tensor.size(rows) for tensor in self.tensors)

    @property
    def width(self) -> int:
        """The item size of most of its bytes, which is what the codec splits by."""
        if not self.tensors:
            return 1
        largest = max(self.tensors, key=lambda tensor: tensor.size(1))
        return ITEM_SIZES[largest.dtype]


class StoredStep(Record, frozen=True, gc=False):
    """One step of a prompt, and the chunks that hold its state."""

    key: Digest
    tokens: _Count
    parts: tuple[tuple[Chunk, ...], ...]
    """The chunks of each part of the layout. A snapshot or window rows that were left out have none."""


class ManifestTokens(Record, frozen=True):
    """A prompt: the chunks that hold its tokens, the length of each segment, and how it was made."""

    chunks: tuple[Chunk, ...]
    segments: Annotated[tuple[_Count, ...], Meta(min_length=1)]
    framing: Literal["raw", "chat"]
    tokenizer: Digest | None


class _Manifest(Record, frozen=True, tag_field="kind"):
    """What every kind of manifest has."""

    format: int


class StateManifest(_Manifest, frozen=True, tag="state"):
    """A model's state for one prompt. `parts` is the layout that each of its `steps` follows."""

    fingerprint: dict[_Label, Value]
    tokens: ManifestTokens
    parts: Annotated[tuple[Part, ...], Meta(min_length=1, max_length=1024)]
    steps: Annotated[tuple[StoredStep, ...], Meta(min_length=1)]

    def chunks(self) -> Iterator[Chunk]:
        yield from self.tokens.chunks
        for step in self.steps:
            for part in step.parts:
                yield from part

    def check(self) -> None:
        """Raise unless the chunks have exactly the sizes that the tokens and the layout give."""
        step_size = self.fingerprint.get("step")
        if type(step_size) is not int or step_size < 1:
            raise InvalidInput("the manifest's fingerprint has no step size")
        count = sum(self.tokens.segments)
        limits.require_at_most(limits.TOKENS, count, "tokens in the manifest")
        _check_split(self.tokens.chunks, count * schedule.TOKEN_BYTES, "the tokens")
        for index, part in enumerate(self.parts):
            self._check_part(index, part)
        if self.format != format_for(self.parts, self.steps):
            raise InvalidInput(f"the manifest has format {self.format}, but leaves no rows out")

    def _check_part(self, index: int, part: Part) -> None:
        is_appended = part.mode == "append"
        row_dimensions = 1 if is_appended else 0
        for tensor in part.tensors:
            if tensor.dtype not in ITEM_SIZES or tensor.shape.count(ROWS) != row_dimensions:
                raise InvalidInput(f"the manifest's tensor {tensor.name!r} has a bad dtype or shape")
        may_be_left_out = not is_appended or (part.window is not None and self.format == SPARSE_FORMAT)
        size_with_one_row = part.size(1)
        for number, step in enumerate(self.steps):
            if len(step.parts) != len(self.parts):
                raise InvalidInput(f"step {number} of the manifest has the wrong number of parts")
            chunks = step.parts[index]
            if not chunks and may_be_left_out:
                continue
            if not part.tensors:  # Opaque bytes can have any size.
                size = sum(chunk.size for chunk in chunks)
            elif is_appended:
                size = size_with_one_row * step.tokens
            else:
                size = size_with_one_row
            _check_split(chunks, size, f"step {number}")

    def check_steps(self, segments: Sequence[Sequence[int]]) -> None:
        """Prove that the step keys are those of these tokens."""
        step_size = int(self.fingerprint["step"])
        # The tokens may run far past the steps; a manifest must not make us hash them all.
        wanted = sum(step.tokens for step in self.steps) + step_size
        covered = []
        for segment in segments[: len(self.steps)]:
            covered.append(segment[: max(0, min(wanted, step_size * len(self.steps)))])
            wanted -= len(segment)
        planned = schedule.plan(Fingerprint(self.fingerprint).digest, covered, step_size)
        expected = [(step.key, len(step.tokens)) for step in planned[: len(self.steps)]]
        if expected != [(step.key, step.tokens) for step in self.steps]:
            raise IntegrityError("the manifest's step keys are not those of its tokens")


class DataManifest(_Manifest, frozen=True, tag="data"):
    """Plain signed content, for any machine."""

    media_type: _Label
    content: tuple[Chunk, ...]

    def chunks(self) -> Iterator[Chunk]:
        return iter(self.content)

    def check(self) -> None:
        canonical.require_format(self.format, FORMAT, "the manifest of plain data")
        _check_split(self.content, sum(chunk.size for chunk in self.content), "the content")


Manifest = StateManifest | DataManifest


def format_for(parts: Sequence[Part], steps: Sequence[StoredStep]) -> int:
    """Return the format of a manifest with these steps. It is sparse only if some rows are left out."""
    appended = [index for index, part in enumerate(parts) if part.mode == "append"]
    return FORMAT if all(step.parts[index] for step in steps for index in appended) else SPARSE_FORMAT


def split_sizes(size: int) -> list[int]:
    """Return the sizes of the chunks of a part: whole chunks, then the rest."""
    whole, rest = divmod(size, limits.CHUNK_BYTES)
    sizes = [limits.CHUNK_BYTES] * whole
    if rest:
        sizes.append(rest)
    return sizes


def _check_split(chunks: Sequence[Chunk], size: int, what: str) -> None:
    sizes = [chunk.size for chunk in chunks]
    limits.require_at_most(limits.CHUNK_BYTES, max(sizes, default=0), "bytes in a chunk")
    if not size or sum(sizes) != size or sizes != split_sizes(size):
        raise InvalidInput(f"the manifest's chunks for {what} do not have the sizes that its layout gives")


def parse(data: bytes) -> Manifest:
    """Parse a manifest, and raise unless it is canonical, within the limits and consistent."""
    limits.require_at_most(limits.MANIFEST_BYTES, len(data), "bytes in the manifest")
    if (found := canonical.format_of(data, "the manifest")) not in FORMATS:
        canonical.require_format(found, max(FORMATS), "the manifest")
    manifest: Manifest = canonical.decode(data, Manifest, "the manifest")  # type: ignore[arg-type]
    if canonical.encode(manifest) != data:
        raise InvalidInput("the manifest is not canonical JSON")
    chunks = list(manifest.chunks())
    limits.require_at_most(limits.CHUNKS, len(chunks), "chunks in the manifest")
    if len(set(chunks)) != len({chunk.digest for chunk in chunks}):
        raise InvalidInput("the manifest gives one chunk two sizes")
    manifest.check()
    return manifest
