"""Signed tags. Each value of a tag has a counter, which its signer raises. The rules:

1. A value is signed for the very namespace, name and tag that were asked for.
2. The home remembers the highest counter that it has seen, for each tag and fingerprint.
3. A value with no higher counter than that is refused, unless it names the same artifact.
4. A counter that the home cannot save is left as a reminder, and counts just the same.
"""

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
    """The file that has one tag's highest counters."""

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
        """Yield the values that the home could not save: each reminder's name, fingerprint and value."""
        start = self._reminder_start(reference)
        for name in self._home.reminders.starting_with(start):
            with suppress(ValueError, InvalidInput):
                fingerprint, counter, digest = name.removeprefix(start).split(".")
                yield name, f"sha256:{fingerprint}", (int(counter), Digest(f"sha256:{digest}"))

    def seen(self, reference: Reference) -> HighestCounters:
        """Return the highest counters that this home has seen of a tag."""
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
        """Return what the registry says that a tag holds, newest first. The signers may not be trusted."""
        try:
            entries = [attestation.verify_tag(data) for data in self._catalog.tags.get(reference).envelopes]
        except InvalidInput as error:
            raise IntegrityError(f"the registry sent a damaged tag for {reference}: {error}") from None
        if not entries:
            raise NotFound(f"there is no tag {reference} in {self._catalog.address}: see `kvgraft ls`")
        for entry in entries:
            signed = _reference_of(entry)
            # Substitution: another tag's validly signed value is given for this one.
            if signed != reference:
                raise IntegrityError(f"the tag {reference} was repointed: its signature is for {signed}")
        return entries

    def advance(self, entry: Attestation[Tag], known: HighestCounters) -> None:
        """Remember a trusted tag's value, or refuse it if a later one was `known` before it was asked for.

        Another process of this home may have overtaken it since then, which is no rollback.
        """
        claim = entry.claim
        known_counter, known_artifact = known.get(claim.fingerprint, (0, entry.subject))
        if claim.counter > known_counter:
            self._remember(entry)
        # Rollback: an earlier value of the tag is given again, with its valid signature.
        elif entry.subject != known_artifact:
            raise IntegrityError(
                f"the tag {_reference_of(entry)} was rolled back: the registry gives {entry.subject.short} "
                f"at counter {claim.counter}, but this machine has seen {known_artifact.short} at counter "
                f"{known_counter}"
            )

    def _remember(self, entry: Attestation[Tag]) -> None:
        reference = _reference_of(entry)
        claim = entry.claim
        try:
            with self._home.locked(_LOCK_SECONDS):
                seen = self.seen(reference)
                seen_counter, _ = seen.get(claim.fingerprint, (0, None))
                if claim.counter > seen_counter:
                    seen[claim.fingerprint] = (claim.counter, entry.subject)
                    files.write(self._path(reference), canonical.encode(_Seen(format=1, highest=seen)))
        except StorageError:
            spelled = f"{claim.fingerprint.hex}.{claim.counter}.{entry.subject.hex}"
            self._home.reminders.leave(self._reminder_start(reference) + spelled)
        for name, fingerprint, (counter, _) in self._reminded(reference):
            if fingerprint == claim.fingerprint and counter < claim.counter:
                self._home.reminders.remove(name)

    def counter(self, reference: Reference) -> int:
        """Return a tag's counter, on the registry's word."""
        return self._catalog.tags.get(reference).counter

    def sign(self, reference: Reference, artifact: Artifact, after: int | None = None) -> Attestation[Tag]:
        """Sign the next value of a tag. With `after`, raise `Conflict` unless that is the tag's counter."""
        # Read first: what another process of this home has set since then is a conflict, not a head start.
        seen = [counter for counter, _ in self.seen(reference).values()]
        current = self._catalog.tags.get(reference)
        if after is not None and current.counter != after:
            raise Conflict(f"the tag {reference} has moved on to counter {current.counter}")
        latest = _latest_claim(current)
        path = reference.path or (latest.path if latest else "")
        claim = Tag(
            namespace=reference.namespace,
            name=reference.name,
            tag=reference.tag,
            fingerprint=artifact.fingerprint.digest,
            counter=max([current.counter, *seen]) + 1,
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
