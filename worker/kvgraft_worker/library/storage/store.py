"""A library in its registry. All that it holds is tagged under one name, which its plain data pins."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from kvgraft.base import backoff, canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.connection import plain_data
from kvgraft.connection.connection import Connection
from kvgraft.errors import Conflict, NotFound, TrustError
from kvgraft.formats import attestation, library_tags
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Verification
from kvgraft.formats.reference import Reference, check_name
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft_worker.library.storage import index
from kvgraft_worker.library.storage.index import Corrections, Index, LibraryEntry, Origins, Shelf

R = TypeVar("R", Index, Corrections, Origins)
T = TypeVar("T")

_ATTEMPTS = 20
_PIN_TAG = "pin"
_RECORDS = {
    Index: (library_tags.INDEX, index.INDEX_TYPE),
    Corrections: ("corrections", index.CORRECTIONS_TYPE),
    Origins: ("origins", index.ORIGINS_TYPE),
}


class _TagMoved(Exception):
    """Another writer moved a tag during an attempt to read or replace what it names."""


class LibraryStore:
    """Reads and writes the records and artifacts of one library, named `[namespace/]name`.

    It remembers the last version of each record that it parsed, by the record's tag.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        namespace, _, name = name.rpartition("/")
        self.connection = connection
        self.namespace = check_name(namespace or connection.namespace, "namespace")
        self.name = check_name(name, "library name")
        self._name = check_name(library_tags.name_of(name), "library name")
        self._parsed: dict[str, tuple[Digest, Any]] = {}
        self._has_set_pin = False

    def reference(self, tag: str) -> Reference:
        return Reference(self.namespace, self._name, tag)

    def target(self, tag: str) -> str:
        return f"{self.namespace}/{self._name}:{tag}"

    def _if_trusted(self, tag: str, read: Callable[[ArtifactWithSource], T]) -> T | None:
        """Check that what a tag names is trusted, and `read` it. Returns None if there is no such tag."""
        verifier = self.connection.verifier

        def attempt() -> T | None:
            counter = verifier.tags.counter(self.reference(tag))
            try:
                resolved = self.connection.resolver.resolve(self.target(tag), "graft")[0]
                verifier.check(resolved)
                return read(resolved)
            except NotFound:  # A writer removes the index that it has replaced.
                if counter == verifier.tags.counter(self.reference(tag)):
                    return None
                raise _TagMoved from None

        with suppress(_TagMoved):
            return backoff.retrying(_TagMoved, attempts=_ATTEMPTS)(attempt)
        raise Conflict(f"the library {self.name} keeps changing: try again")

    def _current(self, kind: type[R]) -> tuple[Digest, R] | None:
        """Read a record, with its digest. Trust is checked each time, and only the parsing is remembered."""
        tag, media_type = _RECORDS[kind]

        def parse(resolved: ArtifactWithSource) -> tuple[Digest, R]:
            if tag not in self._parsed or self._parsed[tag][0] != resolved.artifact.digest:
                content = plain_data.read(resolved, media_type)
                parsed = canonical.decode_versioned(content, kind, f"the library {self.name}", index.FORMAT)
                self._parsed[tag] = resolved.artifact.digest, parsed
            return self._parsed[tag]

        return self._if_trusted(tag, parse)

    def find(self) -> Index | None:
        current = self._current(Index)
        return current[1] if current else None

    def load(self) -> Index:
        return self.load_with_version()[1]

    def load_with_version(self) -> tuple[Digest, Index]:
        return self._required(self._current(Index))

    def version(self) -> Digest:
        """Return the digest of the index, without reading the index."""
        return self._required(self._if_trusted(library_tags.INDEX, lambda resolved: resolved.artifact.digest))

    def _required(self, found: T | None) -> T:
        if found:
            return found
        raise NotFound(
            f"there is no library {self.name} in the namespace {self.namespace}: "
            "start one with `kvgraft library add` or `kvgraft library index`"
        )

    def corrections(self) -> Corrections:
        current = self._current(Corrections)
        return current[1] if current else Corrections()

    def origins(self) -> dict[str, str]:
        current = self._current(Origins)
        return current[1].paths if current else {}

    def _replace(self, kind: type[R], change: Callable[[R | None], R | None]) -> tuple[R, R] | None:
        """Apply a change, again if another writer comes first. Returns what it replaced, and with what."""
        tag, media_type = _RECORDS[kind]
        reference = self.reference(tag)
        tags = self.connection.verifier.tags

        def attempt() -> tuple[R, R] | None:
            counter = tags.counter(reference)
            digest, old = self._current(kind) or (None, None)
            new = change(old)
            if new is None or new == old:
                return None
            try:
                self.connection.publisher.store_data(
                    reference, media_type, canonical.encode(new), after=counter
                )
            except Conflict:
                if counter == tags.counter(reference):
                    raise
                raise _TagMoved from None
            if digest is None or old is None:
                return None
            self._drop_if_untagged(digest)
            return old, new

        with suppress(_TagMoved):
            return backoff.retrying(_TagMoved, attempts=_ATTEMPTS)(attempt)
        raise Conflict(f"other writers keep changing the library {self.name}: try again")

    def pin(self) -> None:
        """Keep `gc` from the state that is about to be deposited.

        Retention spares a name that tags plain data. Until a new library has its index, a stand-in does that.
        """
        if self._has_set_pin or library_tags.INDEX in self._parsed or self.find():
            return
        self.connection.publisher.store_data(self.reference(_PIN_TAG), "application/json", b"{}")
        self._has_set_pin = True

    def update(self, change: Callable[[Index | None], Index]) -> None:
        """Change the index. Then remove what that has left unused."""

        def within_limits(old: Index | None) -> Index:
            new = change(old)
            limits.require_at_most(index.MOST_ENTRIES, len(new.entries), "entries in a library")
            limits.require_at_most(index.MOST_FILES, len(new.files), "files in a library")
            return new

        if replaced := self._replace(Index, within_limits):
            self._prune(*replaced)
        if self._has_set_pin:
            self.untag([_PIN_TAG])
            self._has_set_pin = False

    def update_corrections(self, change: Callable[[Corrections], Corrections]) -> None:
        self._replace(Corrections, lambda old: change(old or Corrections()))

    def add_origins(self, paths: dict[str, str]) -> None:
        self._replace(
            Origins, lambda old: Origins(paths=(old.paths if old else {}) | paths) if paths else None
        )

    def _prune(self, old: Index, new: Index) -> None:
        """Remove the artifacts, origins and corrections that only the `old` index used."""
        shelves = {*old.shelves()} - {*new.shelves()}
        pages = set(self._page_tags(shelves))
        if pages:
            pages.difference_update(self._page_tags(new.shelves()))
        entries = {e.tag for e in old.entries.values()} - {e.tag for e in new.entries.values()}
        self.untag([*entries, *pages, *map(library_tags.shelf_tag, shelves)])
        if files := old.files.keys() - new.files.keys():
            self._replace(
                Origins,
                lambda held: held and Origins(paths={n: p for n, p in held.paths.items() if n not in files}),
            )
        if names := old.entries.keys() - new.entries.keys():
            self._replace(Corrections, lambda held: held and held.without(names))

    def _drop_if_untagged(self, digest: Digest) -> None:
        artifacts = self.connection.catalog.artifacts
        row = artifacts.summary(self.namespace, digest)
        if row and not row.tags:
            with suppress(NotFound):
                artifacts.delete(self.namespace, digest)

    def _page_tags(self, shelves: Iterable[Digest]) -> Iterable[str]:
        for digest in shelves:
            with suppress(NotFound):
                yield from (library_tags.page_tag(page.text) for page in self.shelf(digest).pages)

    def untag(self, tags: Iterable[str]) -> None:
        for tag in tags:
            with suppress(NotFound):
                self.connection.catalog.tags.delete(self.reference(tag))

    def tags(self, fingerprint: str = "") -> set[str]:
        """List the tags of the library's undamaged artifacts, on the registry's word."""
        rows = self.connection.catalog.artifacts.listing(
            self.namespace, name=self._name, fingerprint=fingerprint
        )
        named = (tag.partition(":") for row in rows if not row.damaged_chunks for tag in row.tags)
        return {tag for name, _, tag in named if name == self._name}

    def remove(self) -> None:
        self._parsed.clear()
        self._has_set_pin = False
        rows = list(self.connection.catalog.artifacts.listing(self.namespace, name=self._name))
        if not rows:
            self.load()  # Raises `NotFound`, with its advice.
        named = (tag.partition(":") for row in rows for tag in row.tags)
        tags = {tag for name, _, tag in named if name == self._name}
        self.untag(sorted(tags, key=lambda tag: tag != library_tags.INDEX))  # The index goes first.

    def shelf(self, digest: Digest) -> Shelf:
        """Read a shelf. The index that names it is trusted, so its digest is all the proof that it needs."""
        [resolved] = self.connection.resolver.resolve(f"{self.namespace}/{digest}", "graft")
        content = plain_data.read(resolved, index.SHELF_TYPE)
        return canonical.decode_versioned(
            content, Shelf, f"a shelf of the library {self.name}", index.SECTIONS_FORMAT
        )

    def add_shelf(self, shelf: Shelf) -> Digest:
        content = canonical.encode(shelf)
        digest = Digest.of(plain_data.manifest_of(index.SHELF_TYPE, content))
        return self.connection.publisher.store_data(
            self.reference(library_tags.shelf_tag(digest)), index.SHELF_TYPE, content
        )

    def attest(self, entry: LibraryEntry, artifact: Artifact) -> None:
        claim = Verification(**entry.digests(), verifiers=entry.verifiers, signed_receipts=True)
        envelope = attestation.sign(self.connection.home.signing_key(), artifact.digest, claim).envelope
        self.connection.catalog.artifacts.attest(self.namespace, artifact.digest, [envelope])

    def require_verified(self, entry: LibraryEntry) -> Attestation[Verification]:
        """Raise unless a trusted key has signed that it verified this very entry, on any machine."""
        trust = self.connection.verifier.trust(self.namespace)
        digests = entry.digests()
        for resolved in self.connection.resolver.resolve(self.target(entry.tag), "graft"):
            for found in resolved.artifact.claims(Verification):
                if trust.accepts(found) and all(getattr(found.claim, n) == d for n, d in digests.items()):
                    return found
        raise TrustError(f"no trusted key has verified the entry {entry.id}")
