"""An artifact: a manifest, and the attestations about it."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self, TypeVar, cast

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import attestation, manifest
from kvgraft.formats.attestation import Attestation, Claim
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.manifest import Chunk, StateManifest

C = TypeVar("C", bound=Claim)


class Artifact:
    """A well-formed manifest, with valid signatures that are about it. They may not be trusted ones."""

    def __init__(self, data: bytes, envelopes: Iterable[bytes] = ()) -> None:
        unique = list(dict.fromkeys(envelopes))
        limits.require_at_most(limits.ATTESTATIONS, len(unique), "attestations on one artifact")
        limits.require_at_most(limits.ALL_ATTESTATION_BYTES, sum(map(len, unique)), "bytes of attestations")
        limits.require_at_most(limits.MANIFEST_BYTES, len(data), "bytes in the manifest")
        self.data = data
        self.digest = Digest.of(data)
        self.attestations: Sequence[Attestation[Claim]] = [attestation.verify(e) for e in unique]
        for found in self.attestations:
            if found.subject != self.digest:
                raise IntegrityError(
                    f"the {found.claim.kind} attestation by key {found.signer.short} is for "
                    f"{found.subject.short}, but the manifest hashes to {self.digest.short}: "
                    "the manifest was edited, or the attestation was moved from another artifact"
                )
        self.manifest = manifest.parse(data)

    @classmethod
    def received(cls, data: bytes, envelopes: Iterable[bytes]) -> Self:
        """Open what a registry sent. It accepts only sound artifacts, so a malformed one is damaged."""
        try:
            return cls(data, envelopes)
        except InvalidInput as error:
            raise IntegrityError(f"the registry sent a damaged artifact: {error}") from None

    def __repr__(self) -> str:
        return f"Artifact({self.digest.short}, {self.tokens} tokens)"

    @property
    def state(self) -> StateManifest:
        """The manifest of a model's state. For plain data it raises `InvalidInput`."""
        if not isinstance(self.manifest, StateManifest):
            raise InvalidInput(f"{self.digest.short} holds plain data, not a model's state")
        return self.manifest

    @property
    def kind(self) -> str:
        return "state" if isinstance(self.manifest, StateManifest) else "data"

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The fingerprint under which its state was computed. It is empty for plain data."""
        return Fingerprint(self.state.fingerprint if self.kind == "state" else {})

    @property
    def tokens(self) -> int:
        """The length of its prompt."""
        return sum(self.state.tokens.segments) if self.kind == "state" else 0

    @property
    def prompt_digest(self) -> Digest | None:
        """A digest that all artifacts of one prompt share, whatever their fingerprints. None for data."""
        return Digest.of(canonical.encode(self.state.tokens)) if self.kind == "state" else None

    @cached_property
    def chunks(self) -> Sequence[Chunk]:
        """Each chunk once, in the manifest's order."""
        return list(dict.fromkeys(self.manifest.chunks()))

    @property
    def size(self) -> int:
        """The bytes of its chunks, uncompressed."""
        return sum(chunk.size for chunk in self.chunks)

    def claims(self, kind: type[C]) -> list[Attestation[C]]:
        """Return the attestations that make one kind of claim."""
        return [cast(Attestation[C], found) for found in self.attestations if isinstance(found.claim, kind)]
