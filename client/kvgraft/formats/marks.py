"""Marks: the hashes by which an erased prompt is known again, also inside a longer one. See docs/format.md.

A run's checksum can be rolled along a prompt, so one pass finds where it may be, and its digest then decides.
The checksum covers over half of the run, so that it confirms no guess at a short piece.
"""

import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count, islice
from operator import sub
from typing import Protocol, TypeVar

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats.schedule import TOKEN_BYTES

FILES = "files"
"""Matches a prompt whose deposit names all these files."""
TOKENS = "tokens"
"""Matches a prompt that contains these token ids."""
TEXT = "text"
"""Matches a prompt whose text contains all these passages."""
PROMPT = "prompt"
"""Matches just these token ids. It is for a prompt of which only a part had to go."""
START = "start"
"""Matches a wanted prefix of just these token ids, which are the prompt's whole steps."""

_SQUARES = [byte * byte for byte in range(256)]


@dataclass(frozen=True, slots=True)
class Run:
    """A file, or a run of token ids or of characters, known by its hash."""

    digest: str
    length: int = 0
    checksum: int = 0


@dataclass(frozen=True, slots=True)
class Mark:
    """Runs that a prompt must all have, to be taken for an erased artifact's."""

    artifact: str
    kind: str
    runs: Sequence[Run]


class AnyRun(Protocol):
    """A `Run`, or the message that carries one."""

    @property
    def digest(self) -> str: ...
    @property
    def length(self) -> int: ...
    @property
    def checksum(self) -> int: ...


class AnyMark(Protocol):
    """A `Mark`, or the message that carries one."""

    @property
    def kind(self) -> str: ...
    @property
    def runs(self) -> Sequence[AnyRun]: ...


M = TypeVar("M", bound=AnyMark)


def plain(text: str) -> str:
    """The form in which texts are compared: composed, with one space for each run of white space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _code_points(text: str) -> bytes:
    """Packed as token ids are."""
    return text.encode("utf-32-le", errors="surrogatepass")


def _window(length: int) -> int:
    return 1 << (length.bit_length() - 1)


def _squares(packed: bytes) -> Iterable[int]:
    return map(_SQUARES.__getitem__, packed[::TOKEN_BYTES])


def _run(packed: bytes) -> Run:
    length = len(packed) // TOKEN_BYTES
    end = packed[-_window(length) * TOKEN_BYTES :]
    return Run(length=length, digest=Digest.of(packed), checksum=sum(_squares(end)))


def of_tokens(artifact: str, kind: str, tokens: bytes) -> Mark:
    return Mark(artifact=artifact, kind=kind, runs=[_run(tokens)])


def of_text(artifact: str, passages: Iterable[str]) -> Mark:
    """The passages are `plain`, and none is empty."""
    longest = sorted(set(passages), key=lambda passage: (-len(passage), passage))[: limits.BATCH]
    return Mark(artifact=artifact, kind=TEXT, runs=[_run(_code_points(passage)) for passage in longest])


def of_files(artifact: str, digests: Iterable[str]) -> Mark:
    return Mark(artifact=artifact, kind=FILES, runs=[Run(digest=digest) for digest in sorted(digests)])


def check(mark: AnyMark) -> None:
    if mark.kind not in (FILES, TOKENS, TEXT, PROMPT, START) or not mark.runs:
        raise InvalidInput("a mark needs a known kind, and at least one run")
    limits.require_at_most(limits.SOURCE_FILES, len(mark.runs), "runs in a mark")
    for run in mark.runs:
        Digest(run.digest)


def _runs_in(packed: bytes, runs: Iterable[AnyRun]) -> set[str]:
    """The digests of those runs that occur in a sequence."""
    by_window: dict[int, dict[int, list[AnyRun]]] = defaultdict(dict)
    for run in runs:
        if 0 < run.length <= len(packed) // TOKEN_BYTES:
            by_window[_window(run.length)].setdefault(run.checksum, []).append(run)
    if not by_window:
        return set()
    sums = array("Q", accumulate(_squares(packed), initial=0))
    found = set()
    for window, by_checksum in by_window.items():
        checksums = map(sub, islice(sums, window, None), sums)
        for end in compress(count(window), map(by_checksum.__contains__, checksums)):
            for run in by_checksum[sums[end] - sums[end - window]]:
                if run.digest in found or run.length > end:
                    continue
                if Digest.of(packed[(end - run.length) * TOKEN_BYTES : end * TOKEN_BYTES]) == run.digest:
                    found.add(run.digest)
    return found


def matching(
    marks: Sequence[M],
    *,
    tokens: bytes = b"",
    text: str = "",
    files: Collection[str] = (),
    is_wanted: bool = False,
) -> list[M]:
    """The marks that a prompt has. Its `text` is `plain`."""
    if not marks:
        return []

    def runs_of(kind: str) -> list[AnyRun]:
        return [run for mark in marks if mark.kind == kind for run in mark.runs]

    whole = {Digest.of(tokens)}
    present: dict[str, Collection[str]] = {
        FILES: set(files),
        TOKENS: _runs_in(tokens, runs_of(TOKENS)),
        TEXT: _runs_in(_code_points(text), runs_of(TEXT)),
        PROMPT: whole,
        START: whole if is_wanted else (),
    }
    return [mark for mark in marks if all(run.digest in present.get(mark.kind, ()) for run in mark.runs)]
