"""Indexing files: each page is an artifact of its own, at its own position."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import msgspec

from kvgraft.base.digest import Digest
from kvgraft.errors import Erased, InvalidInput, KvgraftWarning, LimitExceeded, NotFound
from kvgraft.formats import library_tags
from kvgraft.transfer.source import Progress
from kvgraft_worker.base.limited_process import LimitedProcess
from kvgraft_worker.library import prompts
from kvgraft_worker.library.pages import documents, file_names, paging
from kvgraft_worker.library.pages.file_names import FoundFile
from kvgraft_worker.library.pages.formats.reading import ExtractedText, Section, Unreadable
from kvgraft_worker.library.results import Indexed
from kvgraft_worker.library.storage import index, state_dates
from kvgraft_worker.library.storage.index import File, Index, Page, Shelf
from kvgraft_worker.library.workspace import Workspace

_SAVE_SECONDS = 30
_QUESTION_TOKENS = 64


class _Files:
    """Reads the files to index, which takes two passes. One that fails is not tried again in the second."""

    def __init__(self, found: Sequence[FoundFile], encoding: str | None, process: LimitedProcess) -> None:
        self.found = found
        self._encoding = encoding
        self._process = process
        self._failures: dict[FoundFile, str] = {}

    def read(self, skip: Callable[[str], None]) -> Iterator[tuple[FoundFile, ExtractedText]]:
        """Yield each file that can be read, and tell `skip` of each other.

        A file that was itself named is an error instead, unless it is a document that has no text to give.
        """
        for each in self.found:
            if each in self._failures:
                skip(self._failures[each])
                continue
            try:
                reading = documents.read(each.path, self._encoding, self._process)
            except (InvalidInput, NotFound) as error:
                if each.folder is None and not isinstance(error, Unreadable):
                    raise
                self._failures[each] = str(error)
                skip(str(error))
            else:
                yield each, reading


def _cuts(sections: Sequence[Section], size: int) -> Iterator[tuple[str, paging.Cut]]:
    """Cut sections into pages, each with its section's name. No page spans two sections."""
    lines = 0
    for section in sections:
        for cut in paging.cut(section.text, size):
            yield section.name, paging.Cut(cut.text, lines + cut.first_line, lines + cut.last_line)
        lines += section.text.count("\n") + 1


def _digest(sections: Sequence[Section]) -> Digest:
    return Digest.of("\n".join(section.text for section in sections).encode())


class PageDepositor:
    """Deposits the pages that this machine has no state for."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._stored = space.store.tags(space.worker.fingerprint.digest)
        self.report = Indexed()

    def deposit(self, page: str, where: str, *, renew: bool = False) -> None:
        """Deposit a page unless it has state. With `renew`, state with an earlier day's date is redone."""
        worker = self._space.worker
        tag = library_tags.page_tag(page)
        self.report.pages += 1
        if tag in self._stored and not (renew and state_dates.is_stale(worker.core, self._space.store, tag)):
            return
        prompt = worker.chat(prompts.page(page))
        engine = worker.core.runner.engine
        if prompt.token_count + _QUESTION_TOKENS > engine.context_length:
            raise LimitExceeded(
                f"the page at {where} has {prompt.token_count:,} tokens, which leaves no room for a "
                f"question in {engine.context_limit} of {engine.context_length:,}: index with a smaller "
                "--page-size"
            )
        self._space.store.pin()
        worker.deposit(prompt, self._space.store.target(tag))
        self._stored.add(tag)
        self.report.pages_computed += 1
        self.report.tokens_computed += prompt.token_count


def deposit_here(space: Workspace, current: Index, progress: Progress | None) -> Indexed:
    pages = PageDepositor(space)
    total = sum(file.pages for file in current.files.values())
    for shelf in map(space.store.shelf, current.shelves()):
        for page in shelf.pages:
            pages.deposit(page.text, f"{shelf.file}:{page.first_line}", renew=True)
            if progress:
                progress(pages.report.pages, total)
    pages.report.files = len(current.files)
    return pages.report


def _known_vectors(space: Workspace, file: File | None) -> dict[str, tuple[bytes, ...]]:
    known: dict[str, tuple[bytes, ...]] = {}
    for digest in file.shelves if file else ():
        with suppress(NotFound):
            known |= {page.text: page.vectors for page in space.store.shelf(digest).pages}
    return known


def _require_not_erased(space: Workspace, parts: Sequence[str]) -> None:
    """Check a text whole, since no single page need hold all of an erased text."""
    whole = "\n".join(parts)
    space.store.connection.catalog.tombstones.check_prompt(space.store.namespace, text=whole)


def _erased_meanwhile(space: Workspace, unsaved: dict[str, File]) -> list[str]:
    """Name the files that have lost a shelf. Until the index lists one, `erase` takes it for a leftover."""
    stored = space.store.tags()
    return [
        name
        for name, file in unsaved.items()
        if not stored.issuperset(map(library_tags.shelf_tag, file.shelves))
    ]


def index_files(
    space: Workspace,
    paths: Sequence[str | os.PathLike[str]],
    size: int,
    encoding: str | None,
    progress: Progress | None,
) -> Indexed:
    if type(size) is not int or not paging.SMALLEST_SIZE <= size <= paging.LARGEST_SIZE:
        raise InvalidInput(
            f"a page has from {paging.SMALLEST_SIZE} to {paging.LARGEST_SIZE:,} characters, not {size!r}"
        )
    skipped: list[str] = []

    def skip(reason: str) -> None:
        skipped.append(reason)
        warnings.warn(f"skipping a file: {reason}", KvgraftWarning, stacklevel=1)

    with LimitedProcess() as process:
        files = _Files(file_names.walk(paths, skip), encoding, process)
        report = _index(space, files, size, skip, progress)
    report.skipped = skipped
    return report


def _index(
    space: Workspace, given: _Files, size: int, skip: Callable[[str], None], progress: Progress | None
) -> Indexed:
    current = space.store.find()
    held = current.files if current else {}
    names = file_names.Names(held, space.store.origins())
    origins = {each.origin for each in given.found}
    skipped: list[str] = []
    named: dict[FoundFile, str] = {}
    total = 0
    # A file that cannot be read is found before hours of work, not after.
    with warnings.catch_warnings(action="ignore", category=KvgraftWarning):
        for each, reading in given.read(skipped.append):
            named[each] = names.give(each, _digest(reading.sections), origins)
            total += sum(len(section.text.strip()) for section in reading.sections)
    if not total and held.keys().isdisjoint(named.values()):
        raise InvalidInput(
            "there is no text to index in these files" + "".join(f": {why}" for why in skipped[:1])
        )
    embedder = space.embedder(current)
    pages = PageDepositor(space)
    unsaved: dict[str, File] = {}
    pages.report.removed = names.gone()
    done = 0
    saved_at = time.monotonic()

    def save(removed: Sequence[str]) -> None:
        def change(old: Index) -> Index:
            files = {n: file for n, file in (old.files | unsaved).items() if file.pages and n not in removed}
            return msgspec.structs.replace(old, files=files)

        for name in _erased_meanwhile(space, unsaved):
            del unsaved[name]
            pages.report.files -= 1
            pages.report.erased.append(f"{name}: part of it was erased while it was being indexed")
        space.store.add_origins({name: names.origins[name] for name, file in unsaved.items() if file.pages})
        space.update(change)
        unsaved.clear()

    def store_file(name: str, sections: Sequence[Section]) -> File:
        nonlocal done
        known = _known_vectors(space, held.get(name))
        cuts = _cuts(sections, size)
        shelves = []
        before = pages.report.pages
        while batch := list(islice(cuts, index.SHELF_PAGES)):
            run = []
            for section, cut in batch:
                pages.deposit(cut.text, f"{name}:{cut.first_line}")
                vectors = known.get(cut.text) or embedder.embed(cut.text)
                run.append(Page(cut.text, cut.first_line, cut.last_line, vectors, section))
                done += len(cut.text)
                if progress:
                    progress(done, total)
            # Computing these pages took a while, and the shelf would bring back one that was erased since.
            _require_not_erased(space, [page.text for page in run])
            version = index.SECTIONS_FORMAT if any(page.section for page in run) else index.FORMAT
            shelves.append(space.store.add_shelf(Shelf(version, space.store.name, name, tuple(run))))
        return File(_digest(sections), size, pages.report.pages - before, tuple(shelves))

    for each, reading in given.read(skip):
        sections = reading.sections
        name = named.get(each) or names.give(each, _digest(sections), origins)
        try:
            _require_not_erased(space, [section.text for section in sections])
            unsaved[name] = store_file(name, sections)
        except Erased as error:
            pages.report.erased.append(f"{each.path}: {error}")
            continue
        if unsaved[name].shelves:
            pages.report.files += 1
        if reading.gaps:
            sentence = f"{each.path} is read only in part: {'; '.join(reading.gaps)}"
            pages.report.incomplete.append(sentence)
            warnings.warn(sentence, KvgraftWarning, stacklevel=1)
        if time.monotonic() > saved_at + _SAVE_SECONDS:
            save([])
            saved_at = time.monotonic()
    # Removed last, so that a renamed file's pages are still there to be kept.
    save(pages.report.removed)
    return pages.report
