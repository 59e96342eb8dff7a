"""A turn of a stored conversation: the third version of the manifest. See docs/format.md.

A turn names its parent, and lists only the steps that it adds. Their chunks are not stored one by one. They
are joined into *bundles*, and a bundle is cut into *packs*, which are what the store holds.
"""

import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self, cast

from msgspec import Meta

from kvgraft.base import canonical, limits
from kvgraft.base.canonical import Record
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import attestation, schedule
from kvgraft.formats.attestation import Attestation, TurnClaim
from kvgraft.formats.manifest import Chunk, Part, StoredStep, split_sizes

FORMAT = 3

SALT_BYTES = 32
"""Each pack starts with so many random bytes, so that its digest confirms no guess at its state."""
PACK_ROOM = limits.CHUNK_BYTES - SALT_BYTES
"""How much of its bundle each pack holds, but for the last."""

_Index = Annotated[int, Meta(ge=0, le=limits.CHUNKS)]


def name_digest(name: str) -> Digest:
    """Return the digest of a name that a request gives its caller, such as its `user`."""
    return Digest.of(b"kvgraft.caller-name.v1\0" + name.encode(errors="surrogatepass"))


def keyed(secret: bytes, digest: Digest | None) -> Digest:
    """Hash a caller, or one of its names, with a namespace's secret. None is the caller that names nobody."""
    return Digest.from_raw(hmac.digest(secret, digest.raw if digest else b"", "sha256"))


def index_name(caller: Digest, step_key: Digest) -> Digest:
    """Return the name under which a registry indexes one caller's step."""
    return Digest.of(b"kvgraft.turn-step.v1\0" + caller.raw + step_key.raw)


def pack_sizes(bundle_size: int) -> list[int]:
    whole, rest = divmod(bundle_size, PACK_ROOM)
    return [limits.CHUNK_BYTES] * whole + ([SALT_BYTES + rest] if rest else [])


class Bundle(Record, frozen=True):
    """Some parts of a turn's steps, which are stored and dropped together."""

    holds: tuple[tuple[_Index, _Index], ...]
    """The place in `steps`, and the part, of each one in order."""
    packs: tuple[Chunk, ...]


class TurnManifest(Record, frozen=True):
    """What one request added to a conversation."""

    format: int
    kind: Literal["turn"]
    caller: Digest
    fingerprint: Digest
    base: Digest | None
    """The artifact that the conversation starts from. All its turns name the same one."""
    parent: Digest | None
    after: Digest
    """The key of the step before `steps`, or the fingerprint's digest if they open the prompt."""
    start: Annotated[int, Meta(ge=0, le=limits.TOKENS)]
    """How many tokens come before them."""
    steps: Annotated[tuple[StoredStep, ...], Meta(min_length=1)]
    """A part has no chunks if an earlier turn holds it, or if no graft needs it."""
    bundles: Annotated[tuple[Bundle, ...], Meta(min_length=1)]
    """The first starts with the tokens of `steps`. Each other holds parts of one step."""
    releases: tuple[Digest, ...]
    """Packs of earlier turns that this branch no longer needs."""

    @property
    def token_count(self) -> int:
        """How many tokens its own steps have."""
        return sum(step.tokens for step in self.steps)

    def packs(self) -> Iterator[Chunk]:
        return (pack for bundle in self.bundles for pack in bundle.packs)


@dataclass(frozen=True, slots=True)
class PackedPart:
    """One part of one step, and where in a bundle its chunks begin."""

    key: Digest
    part: int
    chunks: tuple[Chunk, ...]
    bundle: Bundle
    offset: int


class StoredTurn:
    """A well-formed turn with a valid signature, which may not be a trusted one."""

    def __init__(self, data: bytes, envelope: bytes) -> None:
        limits.require_at_most(limits.MANIFEST_BYTES, len(data), "bytes in a turn's manifest")
        self.data = data
        self.digest = Digest.of(data)
        found = attestation.verify(envelope)
        if not isinstance(found.claim, TurnClaim) or found.subject != self.digest:
            raise IntegrityError(f"the turn {self.digest.short} came with an attestation of something else")
        self.attestation = cast(Attestation[TurnClaim], found)
        self.manifest = canonical.decode_versioned(data, TurnManifest, "a turn's manifest", FORMAT)
        if self.manifest.format != FORMAT or canonical.encode(self.manifest) != data:
            raise InvalidInput(f"a turn's manifest is not canonical JSON of format {FORMAT}")
        self._check_bundles()

    @classmethod
    def received(cls, data: bytes, envelope: bytes) -> Self:
        """Open what a registry sent. It accepts only sound turns, so a malformed one is damaged."""
        try:
            return cls(data, envelope)
        except InvalidInput as error:
            raise IntegrityError(f"the registry sent a damaged turn: {error}") from None

    @property
    def token_bytes(self) -> int:
        """How much of the first bundle is tokens."""
        return self.manifest.token_count * schedule.TOKEN_BYTES

    @property
    def artifacts(self) -> set[Digest]:
        """The artifacts that it was computed after. It is no more to be trusted than they are."""
        served = self.attestation.claim.served
        base = self.manifest.base
        return {*(served.grafted_artifacts if served else ()), *([base] if base else ())}

    @cached_property
    def parts(self) -> list[PackedPart]:
        """All that it holds, in the order of its bundles."""
        found = []
        for number, bundle in enumerate(self.manifest.bundles):
            offset = 0 if number else self.token_bytes
            for place, part in bundle.holds:
                step = self.manifest.steps[place]
                found.append(PackedPart(step.key, part, step.parts[part], bundle, offset))
                offset += sum(chunk.size for chunk in step.parts[part])
        return found

    def _check_bundles(self) -> None:
        """Raise unless each listed part is in one bundle, and the packs have just the room for that."""
        manifest = self.manifest
        steps = manifest.steps
        limits.require_at_most(limits.TOKENS, manifest.start + manifest.token_count, "tokens in a turn")
        listed = [(at, part) for at, step in enumerate(steps) for part, has in enumerate(step.parts) if has]
        if sorted(held for bundle in manifest.bundles for held in bundle.holds) != listed:
            raise InvalidInput("a turn's bundles do not hold just the parts that its steps list")
        for number, bundle in enumerate(manifest.bundles):
            sizes = [chunk.size for at, part in bundle.holds for chunk in steps[at].parts[part]]
            limits.require_at_most(limits.CHUNK_BYTES, max(sizes, default=0), "bytes in a chunk")
            size = sum(sizes) + (0 if number else self.token_bytes)
            if not size or [pack.size for pack in bundle.packs] != pack_sizes(size):
                raise InvalidInput("a turn's packs do not have the sizes that its steps give")
        digests = [pack.digest for pack in manifest.packs()]
        if len(set(digests)) != len(digests):
            raise InvalidInput("a turn lists one pack twice")

    def check_layout(self, layout: Sequence[Part]) -> None:
        """Raise unless its chunks have the sizes that a model's layout gives."""

        def fits(part: Part, step: StoredStep, chunks: Sequence[Chunk]) -> bool:
            sizes = [chunk.size for chunk in chunks]
            size = part.size(step.tokens) if part.tensors else sum(sizes)  # Opaque bytes can have any size.
            return not sizes or sizes == split_sizes(size)

        for step in self.manifest.steps:
            pairs = zip(layout, step.parts, strict=False)
            if len(step.parts) != len(layout) or not all(fits(part, step, chunks) for part, chunks in pairs):
                raise IntegrityError(
                    f"the turn {self.digest.short} does not have this model's layout of state"
                )

    def require_exact(self) -> None:
        """Raise if no machine could compute its bytes again."""
        if self.attestation.claim.served:
            raise InvalidInput(
                f"{self.digest.short} is served state, which cannot be replayed: its bytes depend on the "
                "batch that its server was running"
            )

    def check_follows(self, parent: "StoredTurn | None") -> None:
        """Raise unless this is the turn after `parent` or, with none, the first of its conversation."""
        ours = self.manifest
        if ours.parent != (parent.digest if parent else None):
            raise IntegrityError(f"the turn {self.digest.short} came without its parent")
        if parent is None:
            return
        theirs = parent.manifest
        # Laundering: a turn drops the name of the artifact that its conversation rests on.
        if (ours.caller, ours.fingerprint, ours.base) != (theirs.caller, theirs.fingerprint, theirs.base):
            raise IntegrityError(
                f"the turn {self.digest.short} has another caller, fingerprint or base than its parent"
            )
