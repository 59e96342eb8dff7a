"""Signed tags. A client remembers each tag's highest counter, so a registry cannot roll one back."""

from pathlib import Path

from kvgraft import attestation, canonical, files
from kvgraft.artifact import Artifact
from kvgraft.attestation import Attestation, Tag
from kvgraft.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput, NotFound
from kvgraft.home import Home
from kvgraft.reference import Reference
from kvgraft.service import Service
from kvgraft.v1 import registry_pb2 as pb


class _Seen(canonical.Record, frozen=True):
    format: int
    highest: dict[str, tuple[int, Digest]]
    """The counter and the artifact, by fingerprint."""


class Tags:
    def __init__(self, service: Service, home: Home, folder: Path) -> None:
        self._service = service
        self._home = home
        self._folder = folder

    def _get(self, reference: Reference) -> pb.GetTagResponse:
        request = pb.GetTagRequest(namespace=reference.namespace, name=reference.name, tag=reference.tag)
        return self._service.call(request, pb.GetTagResponse)

    def _path(self, reference: Reference) -> Path:
        return self._folder / f"{Digest.of(str(reference).encode()).hex}.json"

    def _seen(self, reference: Reference) -> dict[str, tuple[int, Digest]]:
        path = self._path(reference)
        data = files.read(path)
        return canonical.decode_versioned(data, _Seen, str(path)).highest if data else {}

    def entries(self, reference: Reference) -> list[Attestation[Tag]]:
        """What the registry says that a tag holds, newest first. The signers may not be trusted."""
        try:
            entries = [attestation.verify_tag(data) for data in self._get(reference).attestations]
        except InvalidInput as error:
            raise IntegrityError(f"the registry sent a damaged tag for {reference}: {error}") from None
        if not entries:
            raise NotFound(f"there is no tag {reference} in {self._service.address}: see `kvgraft ls`")
        for entry in entries:
            signed = _reference_of(entry)
            if signed != reference:
                raise IntegrityError(f"the tag {reference} was repointed: its signature is for {signed}")
        return entries

    def advance(self, entry: Attestation[Tag], *, own: bool = False) -> None:
        """Remember a trusted tag's value, or refuse it if a later one has been seen.

        A value that this process has just set is `own`: another process may already have overtaken it.
        """
        reference, claim = _reference_of(entry), entry.claim
        value = (claim.counter, entry.subject)
        if self._seen(reference).get(claim.fingerprint) == value:
            return
        with self._home.locked():
            seen = self._seen(reference)
            counter, digest = seen.get(claim.fingerprint, (0, entry.subject))
            if counter >= claim.counter and digest != entry.subject:
                if own:
                    return
                raise IntegrityError(
                    f"the tag {reference} was rolled back: the registry gives {entry.subject.short} at "
                    f"counter {claim.counter}, but this machine has seen {digest.short} at counter {counter}"
                )
            seen[claim.fingerprint] = (max(counter, claim.counter), entry.subject)
            files.write(self._path(reference), canonical.encode(_Seen(1, seen)))

    def counter(self, reference: Reference) -> int:
        return self._get(reference).counter

    def sign(self, reference: Reference, artifact: Artifact) -> Attestation[Tag]:
        """The next value of a tag."""
        counters = [self.counter(reference), *(counter for counter, _ in self._seen(reference).values())]
        claim = Tag(
            namespace=reference.namespace,
            name=reference.name,
            tag=reference.tag,
            fingerprint=artifact.fingerprint.digest,
            counter=max(counters) + 1,
        )
        return attestation.sign(self._home.signing_key(), artifact.digest, claim)


def _reference_of(entry: Attestation[Tag]) -> Reference:
    return Reference(entry.claim.namespace, entry.claim.name, entry.claim.tag)
