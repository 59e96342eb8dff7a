"""Indexing files: each page is an artifact of its own, at its own position."""

import os
import time
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from kvgraft.base import limits, text
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, KvgraftWarning, LimitExceeded, NotFound
from kvgraft.transfer.source import Progress
from kvgraft_worker.library import paging, prompts
from kvgraft_worker.library.results import Indexed
from kvgraft_worker.library.storage import index
from kvgraft_worker.library.storage.index import File, Index, Page, Shelf
from kvgraft_worker.library.workspace import Workspace

_SAVE_SECONDS = 30
_QUESTION_TOKENS = 64


def _name(path: Path) -> str:
    """As a citation gives it: from the current folder, if it lies under that."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100
    shown = whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole
    return unicodedata.normalize("NFC", os.fsencode(shown.as_posix()).decode(errors="replace"))


def find(paths: Iterable[str | os.PathLike[str]]) -> dict[str, tuple[Path, str | None]]:
    """Each file by name, with the name of the folder that it was found in."""
    found: dict[str, tuple[Path, str | None]] = {}
    for path in map(Path, paths):
        if path.is_dir():
            inside = text.files_in(path, index.MOST_FILES)
            if not inside:
                raise InvalidInput(f"the folder {path} has no files")
            found |= {_name(file): (file, _name(path)) for file in inside}
        elif path.exists():
            found[_name(path)] = path, None
        else:
            raise NotFound(f"there is no file or folder {path}")
    limits.require_at_most(index.MOST_FILES, len(found), "files")
    return found


def _texts(found: dict[str, tuple[Path, str | None]], encoding: str | None) -> Iterator[tuple[str, str]]:
    for name, (path, folder) in found.items():
        try:
            yield name, text.decode(text.read_file(path), str(path), encoding)
        except text.BinaryFile as error:
            if folder is None:
                raise
            warnings.warn(f"skipping a file: {error}", KvgraftWarning, stacklevel=1)


def _gone(held: Iterable[str], found: dict[str, tuple[Path, str | None]]) -> list[str]:
    """A folder with none of the files that are held under its name is another folder, and removes nothing."""
    gone: set[str] = set()
    for folder in {folder for _, folder in found.values() if folder}:
        under = {
            n
            for n in held
            if Path(n).is_relative_to(folder) and Path(n).is_absolute() == Path(folder).is_absolute()
        }
        if under & found.keys():
            gone |= {name for name in under - found.keys() if not Path(name).exists()}
    return sorted(gone)


class Pages:
    """Deposits the pages that this machine has no state for."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._stored = space.store.tags(space.worker.fingerprint.digest)
        self.report = Indexed()

    def deposit(self, page: str, where: str) -> None:
        worker, tag = self._space.worker, index.page_tag(page)
        self.report.pages += 1
        if tag in self._stored:
            return
        prompt, engine = worker.chat(prompts.page(page)), worker._runner.engine
        if prompt.tokens + _QUESTION_TOKENS > engine.context_length:
            raise LimitExceeded(
                f"the page at {where} has {prompt.tokens:,} tokens, which leaves no room for a question in "
                f"{engine.context_limit} of {engine.context_length:,}: index with a smaller --page-size"
            )
        worker.deposit(prompt, self._space.store.target(tag))
        self._stored.add(tag)
        self.report.pages_computed += 1
        self.report.tokens_computed += prompt.tokens


def deposit_here(space: Workspace, current: Index, progress: Progress | None) -> Indexed:
    pages, total = Pages(space), sum(file.pages for file in current.files.values())
    for shelf in map(space.store.shelf, current.shelves()):
        for page in shelf.pages:
            pages.deposit(page.text, f"{shelf.file}:{page.first_line}")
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
    found, current = find(paths), space.store.find()
    # A file that cannot be read is found before hours of work, not after.
    with warnings.catch_warnings(action="ignore", category=KvgraftWarning):
        total = sum(len(content.strip()) for _, content in _texts(found, encoding))
    held = current.files if current else {}
    if not total and not found.keys() & held.keys():
        raise InvalidInput("there is no text to index in these files")
    embedder, pages = space.embedder(current), Pages(space)
    unsaved: dict[str, File] = {}
    pages.report.removed = _gone(held, found)
    done, saved_at = 0, time.monotonic()

    def save(removed: Sequence[str]) -> None:
        def change(old: Index) -> Index:
            files = {n: file for n, file in (old.files | unsaved).items() if file.pages and n not in removed}
            return msgspec.structs.replace(old, files=files)

        space.update(change)
        unsaved.clear()

    for name, content in _texts(found, encoding):
        known, cuts = _known_vectors(space, held.get(name)), paging.cut(content, size)
        shelves, before = [], pages.report.pages
        while batch := list(islice(cuts, index.SHELF_PAGES)):
            run = []
            for cut in batch:
                pages.deposit(cut.text, f"{name}:{cut.first_line}")
                run.append(
                    Page(
                        cut.text,
                        cut.first_line,
                        cut.last_line,
                        known.get(cut.text) or embedder.embed(cut.text),
                    )
                )
                done += len(cut.text)
                if progress:
                    progress(done, total)
            shelves.append(space.store.add_shelf(Shelf(index.FORMAT, space.store.name, name, tuple(run))))
        unsaved[name] = File(Digest.of(content.encode()), size, pages.report.pages - before, tuple(shelves))
        pages.report.files += bool(shelves)
        if time.monotonic() > saved_at + _SAVE_SECONDS:
            save([])
            saved_at = time.monotonic()
    # Removed last, so that a renamed file's pages are still there to be kept.
    save(pages.report.removed)
    return pages.report
