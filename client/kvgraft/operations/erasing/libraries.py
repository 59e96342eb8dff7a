"""Telling what a library still uses from what an interrupted command left under its name.

An erasure may remove the second kind. The first needs `library rm`, or the library would break.
"""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import msgspec

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats import library_tags
from kvgraft.formats.attestation import Verification
from kvgraft.operations.erasing.prompts import Reader
from kvgraft.operations.erasing.search import Holder

T = TypeVar("T")

_MOST_NAMES_SHOWN = 10


# These have only the fields that say what a library uses. docs/format.md lists the rest.
class _Entry(msgspec.Struct):
    """A verified program in a library's index."""

    question: str
    program: str


class _File(msgspec.Struct):
    """An indexed file, with the digests of its shelves."""

    shelves: list[str]


class _Index(msgspec.Struct):
    """A library's index."""

    entries: dict[str, _Entry]
    files: dict[str, _File]


class _Page(msgspec.Struct):
    """A page of an indexed file."""

    text: str


class _Shelf(msgspec.Struct):
    """A record that holds some of a file's pages."""

    pages: list[_Page]


class _Library:
    """One library's index, which is read when it is first needed. It need not be trusted."""

    def __init__(self, reader: Reader, namespace: str, name: str) -> None:
        self._reader = reader
        self._namespace = namespace
        self._name = name

    def uses(self, tag: str) -> bool:
        if self._index is None:
            return False
        return library_tags.kind_of(tag) is None or bool(self.users(tag))

    def users(self, tag: str) -> list[str]:
        """List the entries and files that use a tag, by the names that `library rm` takes."""
        if library_tags.kind_of(tag) == "entry":
            return self._entries_under(tag)
        return self._files_by_tag.get(tag, [])

    @cached_property
    def _digests_by_tag(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for row in self._reader.connection.catalog.artifacts.listing(self._namespace, name=self._name):
            for name, _, tag in (whole.partition(":") for whole in row.tags):
                if name == self._name:
                    found.setdefault(tag, []).append(row.digest)
        return found

    def _record(self, digest: str, kind: type[T]) -> T | None:
        found = self._reader.stored(self._namespace, digest)
        if found is None:
            return None
        what = f"a record of {self._namespace}/{self._name}"
        if found.problem:
            raise InvalidInput(f"{what} is damaged, so repair it or remove the library: {found.problem}")
        return canonical.decode(found.data, kind, what)

    @cached_property
    def _index(self) -> _Index | None:
        digests = self._digests_by_tag.get(library_tags.INDEX)
        return self._record(digests[0], _Index) if digests else None

    @cached_property
    def _files_by_tag(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, file in self._index.files.items() if self._index else ():
            for tag in set(self._tags_of(file)):
                found.setdefault(tag, []).append(name)
        return found

    def _tags_of(self, file: _File) -> Iterator[str]:
        for digest in file.shelves:
            yield library_tags.shelf_tag(Digest(digest))
            if shelf := self._record(digest, _Shelf):
                yield from (library_tags.page_tag(page.text) for page in shelf.pages)

    def _entries_under(self, tag: str) -> list[str]:
        verified = set()
        for digest in self._digests_by_tag.get(tag, ()):
            with suppress(NotFound):
                signed = self._reader.connection.catalog.artifacts.get(self._namespace, digest).claims(
                    Verification
                )
                verified |= {(each.claim.question, each.claim.program) for each in signed}
        entries = self._index.entries if self._index else {}
        return [
            name
            for name, entry in entries.items()
            if (Digest.of(entry.question.encode()), Digest.of(entry.program.encode())) in verified
        ]


class Libraries:
    """The libraries of one registry, each read once."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._read: dict[tuple[str, str], _Library] = {}

    def _library(self, namespace: str, name: str) -> _Library:
        if (namespace, name) not in self._read:
            self._read[namespace, name] = _Library(self._reader, namespace, name)
        return self._read[namespace, name]

    def tags_in_use(self, holder: Holder) -> list[str]:
        """List those of an artifact's tags that a library still uses, each as `name:tag`."""
        used = []
        for whole in holder.tags:
            name, _, tag = whole.partition(":")
            if library_tags.is_in_library(whole) and self._library(holder.namespace, name).uses(tag):
                used.append(whole)
        return used

    def refuse_if_used(self, going: Iterable[Holder]) -> None:
        """Raise `InvalidInput` if a library uses any of these. It names the command that frees them."""
        used = [(holder, tag) for holder in going for tag in self.tags_in_use(holder)]
        if not used:
            return
        first, first_tag = used[0]
        name = first_tag.partition(":")[0]
        library = self._library(first.namespace, name)
        here = (tag.partition(":") for holder, tag in used if holder.namespace == first.namespace)
        tags = [tag for other, _, tag in here if other == name]
        users = sorted({user for tag in tags for user in library.users(tag)})[:_MOST_NAMES_SHOWN]
        shown = f"{first.namespace}/{library_tags.library_of(name)}"
        command = shlex.join(["kvgraft", "library", "rm", "-l", shown, "--", *(users or ["ENTRY_OR_FILE"])])
        raise InvalidInput(
            f"the library {shown} has this text in its index too: remove it there with `{command}`, "
            f"and then erase {first.namespace}/{first.digest} as well"
        )
