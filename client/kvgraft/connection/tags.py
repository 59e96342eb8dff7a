"""Signed tags. A client remembers each tag's highest counter, so a registry cannot roll one back."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from kvgraft.base import canonical, files
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.catalog.tags import TagValues
from kvgraft.config.home import Home
from kvgraft.config.reminders import of_tags
from kvgraft.errors import Conflict, IntegrityError, InvalidInput, NotFound, StorageError
from kvgraft.formats import attestation
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Tag
from kvgraft.formats.reference import Reference, is_hashed

HighestCounters: TypeAlias = dict[str, tuple[int, Digest]]
"""A tag's counter and artifact, by fingerprint."""

_LOCK_SECONDS = 10


class _Seen(canonical.Record, frozen=True):
    format: int
    highest: HighestCounters


class Tags:
    """Reads and signs one registry's tags. `folder` has the highest counter that was seen of each."""

    def __init__(self, catalog: Catalog, home: Home, folder: Path) -> None:
        self._catalog = catalog
        self._home = home
        self._folder = folder

    def _path(self, reference: Reference) -> Path:
        return self._folder / f"{Digest.of(str(reference).encode()).hex}.json"

    def _reminder_start(self, reference: Reference) -> str:
        return f"{of_tags(self._folder.parent.name)}{self._path(reference).stem[:16]}."

    def _reminded(self, reference: Reference) -> Iterator[tuple[str, str, tuple[int, Digest]]]:
        """The values that the home could not save: each reminder's name, fingerprint and value."""
        start = self._reminder_start(reference)
        for name in self._home.reminders.starting_with(start):
            with suppress(ValueError, InvalidInput):
                fingerprint, counter, digest = name.removeprefix(start).split(".")
                yield name, f"sha256:{fingerprint}", (int(counter), Digest(f"sha256:{digest}"))

    def seen(self, reference: Reference) -> HighestCounters:
        path = self._path(reference)
        data = files.read(path)
        try:
            saved = {} if data is None else canonical.decode_versioned(data, _Seen, str(path)).highest
        except InvalidInput as error:
            raise IntegrityError(
                f"{error}. It held the last value seen of {reference}: remove it, and run `kvgraft audit`"
            ) from None
        for _, fingerprint, value in self._reminded(reference):
            saved[fingerprint] = max(value, saved.get(fingerprint, value))
        return saved

    def entries(self, reference: Reference) -> list[Attestation[Tag]]:
        """What the registry says that a tag holds, newest first. The signers may not be trusted."""
        try:
            entries = [attestation.verify_tag(data) for data in self._catalog.tags.get(reference).envelopes]
        except InvalidInput as error:
            raise IntegrityError(f"the registry sent a damaged tag for {reference}: {error}") from None
        if not entries:
            raise NotFound(f"there is no tag {reference} in {self._catalog.address}: see `kvgraft ls`")
        for entry in entries:
            signed = _reference_of(entry)
            if signed != reference:
                raise IntegrityError(f"the tag {reference} was repointed: its signature is for {signed}")
        return entries

    def advance(self, entry: Attestation[Tag], known: HighestCounters) -> None:
        """Remember a trusted tag's value, or refuse it if a later one was `known` before it was asked for.

        Another process of this home may have overtaken it since then, which is no rollback.
        """
        reference, claim = _reference_of(entry), entry.claim
        counter, digest = known.get(claim.fingerprint, (0, entry.subject))
        if counter >= claim.counter:
            if digest != entry.subject:
                raise IntegrityError(
                    f"the tag {reference} was rolled back: the registry gives {entry.subject.short} at "
                    f"counter {claim.counter}, but this machine has seen {digest.short} at counter {counter}"
                )
            return
        path, value = self._path(reference), (claim.counter, entry.subject)
        try:
            with self._home.locked(_LOCK_SECONDS):
                seen = self.seen(reference)
                if seen.get(claim.fingerprint, (0,))[0] < claim.counter:
                    files.write(path, canonical.encode(_Seen(1, seen | {claim.fingerprint: value})))
        except StorageError:
            spelled = f"{claim.fingerprint.hex}.{claim.counter}.{entry.subject.hex}"
            self._home.reminders.leave(self._reminder_start(reference) + spelled)
        for name, fingerprint, older in self._reminded(reference):
            if fingerprint == claim.fingerprint and older[0] < claim.counter:
                self._home.reminders.remove(name)

    def counter(self, reference: Reference) -> int:
        return self._catalog.tags.get(reference).counter

    def sign(self, reference: Reference, artifact: Artifact, after: int | None = None) -> Attestation[Tag]:
        """The next value of a tag. With `after`, the registry refuses it if the tag has moved past that."""
        # Read first: what another process of this home has set since then is a conflict, not a head start.
        seen = [counter for counter, _ in self.seen(reference).values()]
        current = self._catalog.tags.get(reference)
        counters = [current.counter, *seen]
        if after is not None and counters[0] != after:
            raise Conflict(f"the tag {reference} has moved on to counter {counters[0]}")
        latest = _latest_claim(current)
        path = reference.path or (latest.path if latest else "")
        claim = Tag(
            namespace=reference.namespace,
            name=reference.name,
            tag=reference.tag,
            fingerprint=artifact.fingerprint.digest,
            counter=max(counters) + 1,
            file=reference.is_file or bool(latest and latest.file),
            path=path if is_hashed(reference.tag) else "",
            rebuilt_from=reference.rebuilt_from,
            date_is_pinned=reference.date_is_pinned,
        )
        return attestation.sign(self._home.signing_key(), artifact.digest, claim)


def _latest_claim(current: TagValues) -> Tag | None:
    with suppress(InvalidInput, IntegrityError):  # Setting a damaged tag again is how it is repaired.
        return attestation.verify_tag(current.envelopes[0]).claim if current.envelopes else None
    return None


def _reference_of(entry: Attestation[Tag]) -> Reference:
    return Reference(entry.claim.namespace, entry.claim.name, entry.claim.tag)
