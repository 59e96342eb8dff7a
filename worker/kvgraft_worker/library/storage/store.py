"""A library in its registry. All that it holds is tagged under one name, which retention spares."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from kvgraft.base import backoff, canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.connection import data
from kvgraft.connection.connection import Connection
from kvgraft.errors import Conflict, NotFound, TrustError
from kvgraft.formats import attestation
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Verification
from kvgraft.formats.reference import LIBRARY_PREFIX, Reference, check_name
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_worker.library.storage import index
from kvgraft_worker.library.storage.index import Entry, Index, Shelf

_ATTEMPTS = 20


class Store:
    def __init__(self, connection: Connection, name: str) -> None:
        """`name` is `[namespace/]name`."""
        namespace, _, name = name.rpartition("/")
        self.connection = connection
        self.namespace = check_name(namespace or connection.namespace, "namespace")
        self.name = check_name(name, "library name")
        self._name = check_name(LIBRARY_PREFIX + name, "library name")
        self._parsed: tuple[Digest, Index] | None = None

    def reference(self, tag: str) -> Reference:
        return Reference(self.namespace, self._name, tag)

    def target(self, tag: str) -> str:
        return f"{self.namespace}/{self._name}:{tag}"

    def _current(self) -> tuple[Digest, Index] | None:
        """Trust is checked each time. Only the parsing is remembered."""
        for _ in backoff.attempts(_ATTEMPTS):
            counter = self.connection.tags.counter(self.reference("index"))
            try:
                resolved = self.connection.resolve(self.target("index"), "graft")[0]
                self.connection.check(resolved)
                if not self._parsed or self._parsed[0] != resolved.artifact.digest:
                    content = data.read(resolved, index.INDEX_TYPE)
                    parsed = canonical.decode_versioned(
                        content, Index, f"the library {self.name}", index.FORMAT
                    )
                    self._parsed = resolved.artifact.digest, parsed
                return self._parsed
            except NotFound:  # A writer removes the index that it has replaced.
                if counter == self.connection.tags.counter(self.reference("index")):
                    return None
        raise Conflict(f"the library {self.name} keeps changing: try again")

    def find(self) -> Index | None:
        current = self._current()
        return current[1] if current else None

    def load(self) -> Index:
        if found := self.find():
            return found
        raise NotFound(
            f"there is no library {self.name} in the namespace {self.namespace}: "
            "start one with `kvgraft library add` or `kvgraft library index`"
        )

    def update(self, change: Callable[[Index | None], Index]) -> None:
        """Apply a change, again if another writer comes first. Then remove what it has left unused."""
        reference = self.reference("index")
        for _ in backoff.attempts(_ATTEMPTS):
            counter = self.connection.tags.counter(reference)
            old = self._current()
            new = change(old[1] if old else None)
            if old and new == old[1]:
                return
            limits.require_at_most(index.MOST_ENTRIES, len(new.entries), "entries in a library")
            limits.require_at_most(index.MOST_FILES, len(new.files), "files in a library")
            try:
                data.store(self.connection, reference, index.INDEX_TYPE, canonical.encode(new), after=counter)
            except Conflict:
                if counter == self.connection.tags.counter(reference):
                    raise
            else:
                if old:
                    self._prune(*old, new)
                return
        raise Conflict(f"other writers keep changing the library {self.name}: try again")

    def _prune(self, digest: Digest, old: Index, new: Index) -> None:
        shelves = {*old.shelves()} - {*new.shelves()}
        pages = set(self._page_tags(shelves))
        if pages:
            pages.difference_update(self._page_tags(new.shelves()))
        entries = {e.tag for e in old.entries.values()} - {e.tag for e in new.entries.values()}
        self.untag([*entries, *pages, *map(index.shelf_tag, shelves)])
        rows = self.connection.listing(self.namespace, digest=digest)
        if not any(row.tags for row in rows):
            with suppress(NotFound):
                request = pb.DeleteArtifactRequest(namespace=self.namespace, digest=digest)
                self.connection.service.call(request, pb.DeleteArtifactResponse)

    def _page_tags(self, shelves: Iterable[Digest]) -> Iterable[str]:
        for digest in shelves:
            with suppress(NotFound):
                yield from (index.page_tag(page.text) for page in self.shelf(digest).pages)

    def untag(self, tags: Iterable[str]) -> None:
        for tag in tags:
            with suppress(NotFound):
                request = pb.DeleteTagRequest(namespace=self.namespace, name=self._name, tag=tag)
                self.connection.service.call(request, pb.DeleteTagResponse)

    def tags(self, fingerprint: str = "") -> set[str]:
        """Those of its artifacts that are whole, on the registry's word."""
        rows = self.connection.listing(self.namespace, name=self._name, fingerprint=fingerprint)
        named = (tag.partition(":") for row in rows if not row.damaged_chunks for tag in row.tags)
        return {tag for name, _, tag in named if name == self._name}

    def remove(self) -> None:
        rows = list(self.connection.listing(self.namespace, name=self._name))
        if not rows:
            self.load()
        named = (tag.partition(":") for row in rows for tag in row.tags)
        self.untag(sorted({tag for name, _, tag in named if name == self._name}, key="index".__ne__))

    def shelf(self, digest: Digest) -> Shelf:
        """The index that names it is trusted, so its digest is all the proof that it needs."""
        [resolved] = self.connection.resolve(f"{self.namespace}/{digest}", "graft")
        content = data.read(resolved, index.SHELF_TYPE)
        return canonical.decode_versioned(content, Shelf, f"a shelf of the library {self.name}", index.FORMAT)

    def add_shelf(self, shelf: Shelf) -> Digest:
        content = canonical.encode(shelf)
        digest = Digest.of(data.manifest_of(index.SHELF_TYPE, content))
        return data.store(self.connection, self.reference(index.shelf_tag(digest)), index.SHELF_TYPE, content)

    def attest(self, entry: Entry, artifact: Artifact) -> None:
        claim = Verification(**entry.digests(), verifiers=entry.verifiers)
        envelope = attestation.sign(self.connection.home.signing_key(), artifact.digest, claim).envelope
        request = pb.AttestRequest(namespace=self.namespace, digest=artifact.digest, attestations=[envelope])
        self.connection.service.call(request, pb.AttestResponse)

    def require_verified(self, entry: Entry) -> None:
        """Raise unless a trusted key has signed that it verified this very entry, on any machine."""
        trust, digests = self.connection.trust(self.namespace), entry.digests()
        for resolved in self.connection.resolve(self.target(entry.tag), "graft"):
            for found in resolved.artifact.claims(Verification):
                if trust.accepts(found) and all(getattr(found.claim, n) == d for n, d in digests.items()):
                    return
        raise TrustError(f"no trusted key has verified the entry {entry.id}")
