"""A corpus: one artifact for each file of a folder."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvgraft.base import documents, text
from kvgraft.catalog import Catalog
from kvgraft.connection.connection import Connection
from kvgraft.errors import Erased, ImmutableTag, InvalidInput, NotFound
from kvgraft.formats.attestation import Deposit, Source
from kvgraft.formats.reference import Reference, tag_of_file
from kvgraft.transfer.source import Progress
from kvgraft_worker.corpus import shares
from kvgraft_worker.corpus.shares import CorpusOutcome, OnOutcome, Share
from kvgraft_worker.depositor import Depositor

_MOST_FILES = 1_000_000


def _name(path: Path) -> str:
    return unicodedata.normalize("NFC", os.fsencode(path.as_posix()).decode(errors="replace"))


def _files(paths: Sequence[str]) -> dict[str, Path]:
    """Find the files, keyed by their paths within the folder, wherever that is mounted."""
    found: dict[str, Path] = {}
    for given in paths:
        if given in ("", documents.STANDARD_INPUT):
            raise InvalidInput("a corpus is made of files and folders")
        if not os.path.exists(given):  # noqa: PTH110
            raise NotFound(f"there is no file or folder {given}")
        root = Path(given)
        inside = text.files_in(root, _MOST_FILES) if root.is_dir() else [root]
        if not inside:
            raise InvalidInput(f"the folder {given} has no files")
        for path in inside:
            name = _name(path.relative_to(root if root.is_dir() else root.parent))
            if found.setdefault(name, path) != path:
                raise InvalidInput(
                    f"{found[name]} and {path} would get one tag: give a folder that holds both"
                )
    return found


def _full(tag: Reference) -> str:
    return f"{tag.namespace}/{tag.name}:{tag.tag}"


class Corpus:
    """Files, each of which becomes an artifact with the tag `name:its--path`. It lists them at once.

    `shard=(i, n)` takes share `i`, from 0, of `n`. With `prune`, a deposit also removes the tags of that
    share whose files have gone. With `raw`, a file is a prompt as it is, and not a system message.
    """

    def __init__(
        self,
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        name: str | None = None,
        *,
        shard: tuple[int, int] = (0, 1),
        prune: bool = False,
        raw: bool = False,
        encoding: str | None = None,
    ) -> None:
        self._paths = [
            os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
        ]
        self._name = name
        self._share = Share.of(shard)
        self._prune = prune
        self._raw = raw
        self._encoding = encoding
        if name and ":" in name:
            raise InvalidInput("a corpus takes a name without a tag: each file's path becomes its tag")
        if not self._paths:
            raise InvalidInput("a corpus needs a file or a folder")
        files = _files(self._paths)
        if prune and not (name and all(Path(path).is_dir() for path in self._paths)):
            raise InvalidInput("pruning needs the corpus's name and its whole folders, not single files")
        if prune and not any(map(self._may_have_text, files.values())):
            raise InvalidInput("every file is empty or binary, so pruning would remove the whole corpus")

    def _may_have_text(self, path: Path) -> bool:
        try:
            return bool(documents.read_one(str(path), "", self._encoding).text)
        except (InvalidInput, NotFound) as error:
            return not isinstance(error, text.BinaryFile)

    def deposit(
        self, worker: Depositor, *, on_outcome: OnOutcome | None = None, progress: Progress | None = None
    ) -> list[CorpusOutcome]:
        """Deposit the files that are new or edited. One that fails is reported, and the rest go on."""
        name = Reference.parse_tag(self._name, worker.registry.namespace) if self._name else None
        in_share = [(file, path) for file, path in _files(self._paths).items() if self._share.holds(file)]
        outcomes = shares.each(
            in_share, lambda item: self._deposit(worker, name, *item), on_outcome, progress
        )
        if name and self._prune:
            # Last, so that a renamed file of this share keeps its artifact.
            no_text = {outcome.file for outcome in outcomes if outcome.status == "skipped"}
            connection = worker.core.connection
            gone = list(self._gone(connection, name, no_text))
            outcomes += shares.each(gone, lambda item: _remove(connection.catalog, *item), on_outcome)
        return outcomes

    def _deposit(self, worker: Depositor, name: Reference | None, file: str, path: Path) -> CorpusOutcome:
        tag = name and replace(name, tag=tag_of_file(file), is_file=True, path=file)
        try:
            read = documents.read_one(str(path), file, self._encoding)
            if not read.text:
                return CorpusOutcome("skipped", file, reason="it is empty")
            prompt = (
                documents.as_segments([read]) if self._raw else worker.chat(documents.as_messages([read]))
            )
            earlier = worker.core.find_deposit(prompt, tag)
            artifact = earlier or worker.core.deposit(prompt, tag, [Source(read.name, read.digest)])
        except text.BinaryFile as error:
            return CorpusOutcome("skipped", file, reason=str(error))
        except (InvalidInput, NotFound, ImmutableTag, Erased) as error:
            return CorpusOutcome("failed", file, reason=str(error))
        return shares.stored(artifact, _full(tag) if tag else None, file, computed=not earlier)

    def _gone(
        self, connection: Connection, name: Reference, no_text: set[str | None]
    ) -> Iterator[tuple[str, Reference, int]]:
        """Each file of this share that has a tag and no text, with that tag and its counter."""
        rows = connection.catalog.artifacts.listing(name.namespace, name=name.name)
        named = (tag.partition(":") for row in rows for tag in row.tags)
        tags = {tag for other, _, tag in named if other == name.name}
        # The folder is read after the tags, so a file that another run has just added is in it.
        for tag in sorted(tags - {tag_of_file(file) for file in _files(self._paths) if file not in no_text}):
            reference = replace(name, tag=tag)
            spelled = tag.replace("--", "/")
            if tag_of_file(spelled) == tag and not self._share.holds(spelled):
                continue
            with suppress(NotFound):
                entries = connection.verifier.tags.entries(reference)
                deposits: list[Deposit] = []
                for entry in entries:
                    artifact = connection.catalog.artifacts.get(name.namespace, entry.subject)
                    deposits += [signed.claim for signed in artifact.claims(Deposit)]
                sources = [source.name for deposit in deposits for source in deposit.sources]
                files = [source for source in sources if tag_of_file(source) == tag]
                file = next(iter(files), spelled)
                # An old tag has no signed `file`. It is known by its deposit, which has no time either.
                has_old_deposit = not all(deposit.computed_tokens for deposit in deposits)
                is_a_files_tag = entries[0].claim.file or (files and has_old_deposit)
                is_broken_link = any(
                    os.path.lexists(p) and not p.exists() for p in (Path(root, file) for root in self._paths)
                )
                if is_a_files_tag and self._share.holds(file) and not is_broken_link:
                    yield file, reference, entries[0].claim.counter


def _remove(catalog: Catalog, file: str, tag: Reference, counter: int) -> CorpusOutcome:
    try:
        with suppress(NotFound):
            catalog.tags.delete(tag, counter=counter)
    except ImmutableTag as error:
        return CorpusOutcome("failed", file, _full(tag), reason=str(error))
    return CorpusOutcome("pruned", file, _full(tag))
