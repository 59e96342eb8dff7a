"""Mirroring namespaces. Each registry's verified log says what it holds, and the difference is carried over.

Nothing is signed, and the order makes sure that a run that is cut short has added no trust. Revocations,
disputes and tombstones go first, so what they take away is never offered. Retirements go last, since a
retired key's signatures are good only if the log has them before its retirement.
"""

import base64
import threading
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvgraft.base.digest import Bytes, Digest
from kvgraft.catalog.tokens import rights_in
from kvgraft.connection.connection import Connection
from kvgraft.errors import (
    Conflict,
    Denied,
    IntegrityError,
    InvalidInput,
    KvgraftError,
    NotFound,
    Unauthenticated,
    Unreachable,
)
from kvgraft.formats import attestation
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Claim, Deposit, Tag
from kvgraft.formats.log_format import Entry, hidden
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.reference import Reference, check_name, one_or_more
from kvgraft.operations import encryption
from kvgraft.operations.disuse import Expired
from kvgraft.operations.erasing import mirrored, naming
from kvgraft.operations.erasing.prompts import Reader
from kvgraft.operations.holdings import Holdings
from kvgraft.operations.version_order import Placement, Versions
from kvgraft.transfer.source import Progress


@dataclass(frozen=True, slots=True)
class Mirrored:
    """What one run changed at the destination."""

    artifacts: int = 0
    """Those that were added, were repaired, or gained attestations."""
    chunks: int = 0
    chunk_bytes: int = 0
    tags: int = 0
    """Values that were set, and changes of immutability."""
    removed: int = 0
    """Tags' values and artifacts."""
    signers: int = 0
    notices: int = 0
    """Revocations, retirements, disputes, and tombstones that were left or lifted."""
    problems: tuple[str, ...] = ()
    """What could not be carried over, and why. The rest was."""


@dataclass(slots=True)
class _Reading:
    """A namespace's log, as far as it has been read and proven."""

    holdings: Holdings
    size: int = 0
    edge: list[bytes] = field(default_factory=list)
    is_examined: bool = False
    standing: mirrored.Standing = field(default_factory=mirrored.Standing)
    versions: Versions = field(default_factory=Versions)
    expired: Expired = field(default_factory=Expired)
    last_signer: tuple[str, str] | None = None
    """The key and name in its latest entry about a signer. Until it has one, it takes any key."""
    in_step: tuple[object, ...] = ()
    """At a destination: how things stood when a run last left nothing to do."""

    def noting(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            self.standing.add(entry)
            self.versions.add(entry)
            self.expired.add(entry)
            if entry.leaf.event in ("signer-add", "signer-remove") and entry.body:
                self.last_signer = str(entry.body.key), entry.body.detail
            yield entry


_readings: WeakKeyDictionary[Connection, dict[str, _Reading]] = WeakKeyDictionary()
_one_at_a_time = threading.Lock()


def _read(connection: Connection, namespace: str) -> _Reading:
    """Up to now. One that fails half way is forgotten, since its entries are not proven."""
    kept, head = _readings.setdefault(connection, {}), connection.verifier.log.sync(namespace)[1]
    reading = kept.pop(namespace, None) or _Reading(Holdings((), namespace))
    reading.holdings.add(
        reading.noting(connection.verifier.log.reader.walk(namespace, head, reading.size, reading.edge))
    )
    reading.size, kept[namespace] = head.size, reading
    return reading


class _Namespace:
    """One run in one namespace. `ours` is the source as it was when the run began."""

    def __init__(self, source: Connection, destination: Connection, name: str, prune: bool) -> None:
        self._source, self._destination, self._name, self._prune = source, destination, name, prune
        self._there = destination.catalog
        self._start = _read(source, name)
        self._ours = self._start.holdings
        if not self._ours.is_used:
            raise NotFound(f"there is no namespace {name} in {source.catalog.address}")
        self.counts: Counter[str] = Counter()
        self._problems: list[tuple[str, str]] = []
        self._may_add = True
        self.retired = self._ours.retired

    def _theirs(self) -> Holdings:
        return _read(self._destination, self._name).holdings

    def _standing(self, theirs: _Reading) -> tuple[object, ...]:
        return self._source.catalog.address, self._prune, self._ours.entries, theirs.holdings.entries

    def is_due(self) -> bool:
        theirs = _read(self._destination, self._name)
        return theirs.in_step != self._standing(theirs)

    def finish(self) -> list[str]:
        """Returns the problems, but for those with what the source has changed meanwhile."""
        if not self._problems:
            theirs = _read(self._destination, self._name)
            theirs.in_step = self._standing(theirs)
            return []
        log, start = self._source.verifier.log, self._start
        later = log.reader.walk(self._name, log.sync(self._name)[1], start.size, [*start.edge])
        moved = Holdings(later, self._name).touched - {""}
        return [problem for subject, problem in self._problems if subject not in moved]

    @contextmanager
    def _carrying(self, what: str, subject: str = "") -> Iterator[None]:
        """One thing that is refused or damaged must not hold up the rest."""
        try:
            yield
        except (Unreachable, Unauthenticated):
            raise
        except KvgraftError as error:
            self._problems.append((subject, f"{what}: {error}"))

    @contextmanager
    def _counting(self, counted: str, what: str) -> Iterator[None]:
        """Carry one change, and count it if it was made."""
        with self._carrying(what):
            yield
            self.counts[counted] += 1

    def _decides(self, subject: str) -> bool:
        """Whether the source has ever had it. Anything else is the destination's own."""
        return self._prune or subject in self._ours.touched

    def withdraw(self) -> None:
        theirs = self._theirs()
        for key in sorted(self._ours.revoked - theirs.revoked):
            with self._counting("notices", f"the revocation of {key:.12}"):
                self._there.signers.end_key(key, revoke=True)
        before = len(self._problems)
        for envelope in sorted(self._ours.disputes - theirs.disputes):
            with self._counting("notices", f"a dispute in {self._name}"):
                self._there.log.add_dispute(self._name, base64.b64decode(envelope))
        if self._ours.is_encrypted and not theirs.is_encrypted:
            with self._carrying(f"{self._name} is encrypted, so its mirror must be"):
                encryption.encrypt(
                    self._destination, self._name, False, self._destination.catalog.is_embedded, None
                )
        self._may_add = len(self._problems) == before
        due = defaultdict(list)
        for erasure, digest in filter(
            lambda tombstone: tombstone not in theirs.erasures, self._ours.erasures
        ):
            due[erasure].append(digest)
        for erasure, digests in due.items():
            with self._carrying(f"an erasure in {self._name}"):
                self._bury(erasure, digests)

    def _bury(self, erasure: str, digests: list[str]) -> None:
        # The source's own search could not see the versions that it had let expire.
        versions = {}
        if spared := self._start.expired.artifacts.keys() & self._theirs().artifacts.keys():
            tags = naming.fellow_values(digests, naming.history(self._source, self._name))
            versions = {(self._name, digest): tags[digest] for digest in spared & tags.keys()}
        buried, problems = mirrored.bury(
            self._source, self._destination, self._name, erasure, digests, self._ours.artifacts, versions
        )
        self.counts["notices"] += buried
        self._problems += [("", problem) for problem in problems]

    def _erased_there(self) -> set[str]:
        """The artifacts that have a tombstone of the destination's own."""
        ours = {erasure for erasure, _ in self._ours.erasures}
        standing = _read(self._destination, self._name).standing.erasures
        return {digest for digest, erasures in standing.items() if not erasures <= ours}

    def _lift(self) -> None:
        """Lift the source's tombstones that it has lifted itself."""
        lifted = {digest for _, digest in self._ours.erasures} - self._start.standing.erasures.keys()
        standing = _read(self._destination, self._name).standing.erasures
        for digest in sorted(lifted & standing.keys() - self._erased_there()):
            with self._carrying(f"the lifting of {self._name}/{digest:.19}"):
                self.counts["notices"] += len(self._there.tombstones.lift(self._name, digest))

    def destroy_erased(self) -> None:
        """After the removals, since what the source had only removed may be an earlier copy."""
        if self._theirs().erasures:
            with self._carrying(f"an erasure in {self._name}"):
                mirrored.finish(self._destination, self._name)

    def unfinished_keys(self) -> set[str]:
        """Those with a signature that could not be carried."""
        ours, failed = self._ours, {subject for subject, _ in self._problems}
        signatures = [
            d
            for subject in failed
            for d in (*ours.artifacts.get(subject, ()), *ours.tags.get(subject, {}).values())
        ]
        signatures += [
            d for values in ours.tags.values() for d in values.values() if ours.signed[d][1] in failed
        ]
        return {ours.signed[digest][0] for digest in (signatures if self._may_add else ours.signed)}

    def retire(self, known_to_all: set[str], unfinished: set[str]) -> None:
        theirs = self._theirs()
        for key in sorted(known_to_all - theirs.retired - theirs.revoked):
            what = f"the retirement of {key:.12}"
            if key in unfinished:
                self._problems.append(("", f"{what} waits until all that the key signed has been carried"))
            else:
                with self._counting("notices", what):
                    self._there.signers.end_key(key, revoke=False)

    def carry(self, progress: Progress | None) -> None:
        if not self._may_add:
            self._problems.append(("", f"nothing is added to {self._name} until that is mended"))
            return
        self._lift()
        reading, damaged = _read(self._destination, self._name), set()
        if not reading.is_examined:  # Only a listing shows damage, and that is slow.
            damaged = {
                row.digest
                for row in self._destination.catalog.artifacts.listing(self._name)
                if row.damaged_chunks
            }
            reading.is_examined = True
        self._add_artifacts(self._ours.artifacts.keys(), damaged, progress)
        theirs = self._theirs()
        placement = self._placement(theirs)
        for tag in self._ours.tags | theirs.tags:
            ours = self._ours.tags.get(tag, {}), tag in self._ours.immutable
            there = self._values_to_follow(tag, theirs), tag in theirs.immutable
            if ours != there:
                with self._carrying(f"a tag in {self._name}", tag):
                    plain = self._spelled(tag, theirs)
                    with self._carrying(f"{self._name}/{plain}", tag):
                        self._follow_tag(Reference.parse_tag(plain, self._name), theirs, placement)
        held = {*theirs.artifacts}
        # An artifact goes with its last tag, but the source may have kept it.
        self._add_artifacts(held - (theirs := self._theirs()).artifacts.keys(), set(), None)
        self._add_untagged_versions()
        self._remove_artifacts(theirs)
        self._follow_signers(theirs)
        self._add_delegations(theirs)

    def _values_to_follow(self, tag: str, theirs: Holdings) -> dict[Digest | None, Digest | None]:
        """A tag's values at the destination, but for those that only the source's disuse speaks against."""
        held = theirs.tags.get(tag, {})
        expired = self._start.expired.tags.get(tag)
        if not expired:
            return held

        def is_spared(fingerprint: Digest | None) -> bool:
            if fingerprint in self._ours.tags.get(tag, {}):
                return False
            artifact = theirs.signed[held[fingerprint]][1]
            if artifact == expired.get(fingerprint):
                return artifact in self._start.expired.artifacts or artifact in self._ours.artifacts
            return not self._decides(artifact)

        return {fingerprint: value for fingerprint, value in held.items() if not is_spared(fingerprint)}

    def _add_untagged_versions(self) -> None:
        """Give their names to the artifacts whose tags have moved on, so that retention counts them."""
        reading = _read(self._destination, self._name)
        placement = Placement(self._start.versions, reading.versions, ())
        for name, digest in self._start.versions.lacking_in(reading.versions, reading.holdings.artifacts):
            with self._carrying(f"{self._name}/{digest:.19}", digest):
                self._there.tags.add_version(self._name, name, digest, placement.next_newer(name, digest))
                placement.add(name, digest)

    def _remove_artifacts(self, theirs: Holdings) -> None:
        """Those that the source lacks, unless one of the destination's own tags holds them."""
        expired = self._start.expired
        tagged = set()
        for tag, values in theirs.tags.items():
            for fingerprint, value in values.items():
                artifact = theirs.signed[value][1]
                if artifact != expired.tags.get(tag, {}).get(fingerprint):
                    tagged.add(artifact)
        going = sorted(filter(self._decides, theirs.artifacts.keys() - self._ours.artifacts.keys() - tagged))
        for digest in going:
            if digest not in expired.artifacts:
                with self._counting("removed", f"{self._name}/{digest:.19}"):
                    self._there.artifacts.delete(self._name, digest)
        with self._carrying(f"the removal of what is unused in {self._name}"):
            unused = (digest for digest in going if digest in expired.artifacts)
            self.counts["removed"] += expired.remove_from(self._destination, self._name, unused)

    def _placement(self, theirs: Holdings) -> Placement:
        unsettled = {
            self._ours.signed[value][1]
            for tag, values in self._ours.tags.items()
            for fingerprint, value in values.items()
            if theirs.tags.get(tag, {}).get(fingerprint) != value
        }
        return Placement(self._start.versions, _read(self._destination, self._name).versions, unsettled)

    def _add_artifacts(self, among: Container[str], damaged: set[str], progress: Progress | None) -> None:
        erased_there = self._erased_there()
        theirs = self._theirs()
        due = [
            digest
            for digest, signed in self._ours.artifacts.items()
            if digest not in erased_there
            if digest in among and (digest in damaged or not signed <= theirs.artifacts.get(digest, set()))
        ]
        reader = Reader(self._destination)
        for done, digest in enumerate(due, 1):
            with self._carrying(f"{self._name}/{digest:.19}", digest):
                if not (erased_there and mirrored.is_refused(self._source, reader, self._name, digest)):
                    self._add_artifact(digest, theirs, damaged=digest in damaged)
            if progress:
                progress(done, len(due))

    def _counts(self, found: Attestation[Claim], theirs: Holdings) -> bool:
        ours = self._ours
        return not (
            found.signer in ours.revoked or found.signer in theirs.revoked or found.digest in ours.too_late
        )

    def _add_artifact(self, digest: str, theirs: Holdings, *, damaged: bool) -> None:
        whole, logged = self._source.catalog.artifacts.get(self._name, digest), self._ours.artifacts[digest]
        if not logged <= {found.digest for found in whole.attestations}:
            raise IntegrityError("the source withholds an attestation that its log has: run `kvgraft audit`")
        good = [a for a in whole.attestations if a.digest in logged and self._counts(a, theirs)]
        artifact = Artifact(whole.data, [found.envelope for found in good])
        if not artifact.claims(Deposit):
            return
        if digest in theirs.artifacts and not damaged:
            # A registry keeps only a key's first attestation of each kind.
            there = {
                (a.signer, a.claim.kind)
                for a in self._destination.catalog.artifacts.get(self._name, digest).attestations
            }
            if there >= {(found.signer, found.claim.kind) for found in good}:
                return
        source, moved = self._source.resolver.source(self._name), []

        def load(chunk: Chunk) -> Bytes:
            stored = source.stored(chunk)
            moved.append(len(stored))
            return stored

        with self._destination.publisher.upload(self._name) as upload:
            missing = upload.lease(artifact.chunks)
            source.expect(chunks := [chunk for chunk in artifact.chunks if chunk.digest in missing])
            upload.send(chunks, load)
            upload.commit(artifact, mirrored=True)
        self.counts.update(artifacts=1, chunks=len(moved), chunk_bytes=sum(moved))

    def _spelled(self, tag: str, theirs: Holdings) -> str:
        """The log hides a file's name, so that comes from the artifact that has the tag."""
        for connection, held in ((self._source, self._ours), (self._destination, theirs)):
            digests = (held.signed[value][1] for value in held.tags.get(tag, {}).values())
            rows = (connection.catalog.artifacts.summary(self._name, digest) for digest in digests)
            listed = (each for row in rows if row for each in row.tags)
            if plain := held.spellings.get(tag) or next((t for t in listed if hidden(t) == tag), None):
                return plain
        raise IntegrityError(f"no artifact has {tag}, which the log sets: run `kvgraft audit`")

    def _follow_tag(self, tag: Reference, theirs: Holdings, placement: Placement) -> None:
        name = hidden(f"{tag.name}:{tag.tag}")
        wanted = self._ours.tags.get(name, {})
        held = self._values_to_follow(name, theirs)
        differing = {
            fingerprint
            for fingerprint in {*wanted, *held}
            if wanted.get(fingerprint) != held.get(fingerprint)
        }
        new = [
            e
            for e in self._signed(tag, {wanted[f] for f in differing & {*wanted}})
            if self._counts(e, theirs) and e.subject in theirs.artifacts
        ]
        # A value that cannot be carried must not leave an older one in its place.
        stale = [
            fingerprint
            for fingerprint in (differing & {*held}) - {entry.claim.fingerprint for entry in new}
            if self._decides(f"{name} {fingerprint}" if wanted else name)
        ]
        frozen = name in theirs.immutable
        is_only_expired = not wanted and bool(self._start.expired.tags.get(name))
        freeze = name in self._ours.immutable if self._decides(name) and not is_only_expired else frozen
        if frozen and (new or stale or not freeze):
            self._there.tags.set_immutable(tag, False)
            self.counts["tags"] += not freeze
        try:
            for entry in new:
                _, before = theirs.signed.get(held.get(entry.claim.fingerprint), ("", ""))
                self._set_tag(entry, before, placement.next_newer(tag.name, entry.subject))
                placement.add(tag.name, entry.subject)
            for fingerprint in stale:
                # If the source only let its artifact expire, that still goes by its use here.
                keep = theirs.signed[held[fingerprint]][1] in self._start.expired.artifacts
                self._there.tags.delete(tag, fingerprint=fingerprint, keep_artifacts=keep)
                self.counts["removed"] += 1
        finally:
            if freeze and (new or stale or not frozen) and (new or len(held) > len(stale)):
                self._there.tags.set_immutable(tag, True)
                self.counts["tags"] += not frozen

    def _set_tag(self, entry: Attestation[Tag], held: str, older_than: str) -> None:
        name = f"{entry.claim.name}:{entry.claim.tag}"
        with self._carrying(f"{self._name}/{name}", hidden(name)):
            try:
                self._there.tags.set(self._name, entry.envelope, mirrored=True, older_than=older_than)
                self.counts["tags"] += 1
            except Conflict:
                if held != entry.subject:  # Or else the destination made the same artifact, and tagged it.
                    raise

    def _signed(self, tag: Reference, digests: set[Digest | None]) -> list[Attestation[Tag]]:
        """These values of a tag, oldest first."""
        found = (
            [entry for entry in self._source.verifier.tags.entries(tag) if entry.digest in digests]
            if digests
            else []
        )
        if len(found) < len(digests):
            raise IntegrityError("the source's tag is not what its log says: run `kvgraft audit`")
        return found[::-1]

    def _add_delegations(self, theirs: Holdings) -> None:
        """Ended ones too, whose revocations are there by now, so that their keys' disputes count."""
        for envelope in sorted(self._ours.delegations - theirs.delegations):
            with self._carrying(f"a delegation in {self._name}"):
                found = attestation.verify_delegation(base64.b64decode(envelope))
                is_safe = attestation.delegation_id(found) not in self._ours.revoked - theirs.revoked
                if is_safe and not {found.signer, found.claim.key} & (
                    theirs.revoked | theirs.retired | self._ours.revoked
                ):
                    with self._counting("signers", f"the delegation to {found.claim.name}"):
                        self._there.signers.add_delegation(self._name, found.envelope)

    def _follow_signers(self, theirs: Holdings) -> None:
        ours = self._ours.signers
        for key in filter(self._decides, sorted(theirs.signers.keys() - ours.keys())):
            with self._counting("signers", f"the signer {theirs.signers[key]} of {self._name}"):
                self._there.signers.unregister(self._name, key)
        for key, name in sorted(ours.items() - theirs.signers.items()):
            if key not in theirs.revoked | theirs.retired | self._ours.revoked:
                with self._counting("signers", f"the signer {name} of {self._name}"):
                    self._there.signers.register(self._name, key, name)
        # A source whose signers have all gone takes no key, and so its mirror must take none.
        if self._start.last_signer and not _read(self._destination, self._name).last_signer:
            key, name = self._start.last_signer
            with self._counting("signers", f"the former signer {name} of {self._name}"):
                self._there.signers.unregister(self._name, key, mirrored_name=name)


def mirror(
    source: Connection,
    destination: Connection,
    namespaces: Iterable[str],
    prune: bool,
    progress: Progress | None,
) -> Mirrored:
    names = [check_name(name, "namespace") for name in dict.fromkeys(one_or_more(namespaces))] or [
        source.namespace
    ]
    if source.catalog.address == destination.catalog.address:
        raise InvalidInput("the source and the destination are the same registry")
    token = destination.catalog.tokens.current()
    if lacking := [name for name in names if "admin" not in rights_in(token, name)]:
        raise Denied(f"a mirror needs the admin right in {lacking[0]} at {destination.catalog.address}")
    with _one_at_a_time:
        every = [_Namespace(source, destination, name, prune) for name in names]
        runs = [run for run in every if run.is_due()]
        for run in runs:
            run.withdraw()
        for run in runs:
            run.carry(progress)
            run.destroy_erased()
        # A namespace that was read before a retirement may lack the key's last signatures.
        retired = set.intersection(*(run.retired for run in every))
        unfinished = {key for run in runs for key in run.unfinished_keys()} if retired else set()
        for run in runs:
            run.retire(retired, unfinished)
        problems = dict.fromkeys(problem for run in runs for problem in run.finish())
    return Mirrored(**sum((run.counts for run in runs), Counter[str]()), problems=tuple(problems))
