"""The search of an erasure: which artifacts hold a prompt's text, share a part of it, or cannot be told."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self, TypeAlias

from kvgraft.formats import library_tags, marks
from kvgraft.formats.log_format import hidden
from kvgraft.formats.marks import Mark
from kvgraft.formats.reference import tag_of_file
from kvgraft.formats.schedule import TOKEN_BYTES
from kvgraft.operations.erasing.prompts import Reader, StoredPrompt
from kvgraft.transfer.source import Progress

Holds: TypeAlias = Literal["named", "all", "part", "unknown"]

# What an earlier value of a named tag must share to go too. The secret may be any line of the prompt.
_VERSION_CHARACTERS = 12
_VERSION_TOKENS = 4
# What any other prompt must share to be listed.
_ALIKE_WORDS = 8
# A library cuts no page shorter than this, but for a file's last.
_PAGE_CHARACTERS = 32

_REASONS = {
    marks.TOKENS: "its prompt contains that one",
    marks.TEXT: "it contains that text",
    marks.FILES: "it was made from the same files",
    marks.PROMPT: "it has the same prompt",
}


@dataclass(frozen=True, slots=True)
class Holder:
    """An artifact that holds a prompt, or may hold part of it."""

    namespace: str
    digest: str
    tags: tuple[str, ...]
    reason: str
    holds: Holds = "all"
    """`named`, `all` of the text, a `part` of it, or `unknown` if it could not be searched."""


def holder_of(prompt: StoredPrompt, reason: str, holds: Holds) -> Holder:
    return Holder(prompt.namespace, prompt.digest, prompt.tags, reason, holds)


def marks_of(reader: Reader, prompt: StoredPrompt, *, partial: bool = False) -> list[Mark]:
    """Make the marks for a prompt's tombstone. A `partial` one lets in a longer prompt that contains it."""
    digest = prompt.digest
    found = [
        marks.of_files(digest, {source.digest for source in deposit.sources})
        for deposit in prompt.deposits
        if deposit.sources
    ]
    if prompt.tokens:
        found.append(marks.of_tokens(digest, marks.PROMPT if partial else marks.TOKENS, prompt.tokens))
    if partial:
        return found
    rest = len(prompt.tokens) % (prompt.step * TOKEN_BYTES) if prompt.step else 0
    if 0 < rest < len(prompt.tokens):
        found.append(marks.of_tokens(digest, marks.START, prompt.tokens[:-rest]))
    return found + [marks.of_text(digest, passages) for passages in reader.passages(prompt)]


@dataclass(frozen=True, slots=True)
class Named:
    """An artifact that is to be erased, with as much as is still known of it."""

    digest: str
    prompt: StoredPrompt | None
    marks: Sequence[Mark]
    text: str = ""
    """Its passages, joined."""

    @classmethod
    def of(cls, reader: Reader, digest: str, prompt: StoredPrompt | None, kept: Sequence[Mark]) -> Self:
        """Describe an artifact from its prompt, if any, and the marks that its tombstone has `kept`."""
        if prompt is None:
            return cls(digest, None, kept)
        text = " ".join(passage for passages in reader.passages(prompt) for passage in passages)
        return cls(digest, prompt, [*kept, *marks_of(reader, prompt)], text)

    def has(self, kind: str) -> bool:
        return any(mark.kind == kind for mark in self.marks)

    @property
    def why_unknown(self) -> str:
        """Why its text is not known, and what to do."""
        if self.prompt and not self.prompt.problem:
            return f"{self.prompt.missing_tokenizer}, or give the text with --text"
        return f"{self.digest:.19} is {'damaged' if self.prompt else 'gone'}, so give its text with --text"


@dataclass(slots=True)
class Found:
    """The result of a search: the artifacts that must go, and those that are only reported."""

    going: list[Holder] = field(default_factory=list)
    kept: list[Holder] = field(default_factory=list)


def _pieces(whole: Sequence[object], size: int) -> Iterator[tuple[object, ...]]:
    """Yield every run of `size` neighbouring items."""
    return zip(*(whole[start:] for start in range(size)), strict=False)


def _ids(tokens: bytes) -> Sequence[int]:
    return memoryview(tokens).cast("I")


def _shared_start(first: bytes, second: bytes) -> int:
    """Count the tokens with which two packed prompts both start."""
    length = min(len(first), len(second))
    differing = int.from_bytes(first[:length]) ^ int.from_bytes(second[:length])
    return (length - (differing.bit_length() + 7) // 8) // TOKEN_BYTES


def _file_names(prompt: StoredPrompt) -> set[str]:
    return {source.name for deposit in prompt.deposits for source in deposit.sources}


def _is_files_tag(tag: str, prompt: StoredPrompt) -> bool:
    """Tell whether `name:tag`, in plain or hidden form, is what a corpus would call a prompt's file."""
    tag = tag.rpartition("/")[2]
    name = tag.partition(":")[0]
    return any(hidden(f"{name}:{tag_of_file(file)}") == hidden(tag) for file in _file_names(prompt))


def _ids_decide(named: Named, other: StoredPrompt) -> bool:
    """Tell whether two prompts that were deposited as ids, and cannot be decoded, differ by those ids."""
    if other.tokenizer or not named.has(marks.TOKENS):
        return False
    if named.prompt is None:
        return True
    models = {named.prompt.model, other.model} - {""}
    if named.prompt.tokenizer or len(models) > 1:
        return False
    # The same text in another place may have other tokens at its edges, but has the same in its middle.
    tokens = named.prompt.tokens
    quarter = len(tokens) // (4 * TOKEN_BYTES) * TOKEN_BYTES
    return other.tokens.find(tokens[quarter : len(tokens) - quarter]) in (-1, quarter)


class Search:
    """One pass over some namespaces, for the named prompts and the `texts` that the user gave.

    `versions` has the tag that each earlier value once had, by its namespace and digest. Given `texts` say
    what the secret is, so with them no artifact goes for sharing some other part of a prompt.
    """

    def __init__(
        self,
        reader: Reader,
        named: Sequence[Named],
        texts: Collection[str] = (),
        versions: Mapping[tuple[str, str], str] | None = None,
    ) -> None:
        self._reader = reader
        self._named = named
        self._texts = texts
        self._versions = versions or {}
        self._marks = [mark for each in named for mark in each.marks]
        self._starts = [mark for mark in self._marks if mark.kind == marks.START]
        self._prompts = [each.prompt for each in named if each.prompt]
        self._phrases = {piece for each in named for piece in _pieces(each.text.split(), _ALIKE_WORDS)}

    def run(
        self, namespaces: Sequence[str], progress: Progress | None = None, skip: Container[str] = ()
    ) -> Found:
        found = Found()
        for other in self._reader.each(namespaces, progress, skip):
            texts = self._reader.texts(other)
            if reason := self._why_it_holds_all(other, texts):
                found.going.append(holder_of(other, reason, "all"))
            elif not self._texts and (reason := self._why_its_part_goes(other, texts)):
                found.going.append(holder_of(other, reason, "part"))
            elif reason := self._why_it_is_unknown(other, texts):
                found.kept.append(holder_of(other, reason, "unknown"))
            elif reason := self._why_it_is_alike(other, texts):
                found.kept.append(holder_of(other, reason, "part"))
        return found

    def _why_it_holds_all(self, other: StoredPrompt, texts: Sequence[str]) -> str | None:
        if any(other.digest == each.digest for each in self._named):
            return "it is the same artifact"
        if other.tokens and any(other.tokens == prompt.tokens for prompt in self._prompts):
            return _REASONS[marks.PROMPT]
        whole = "\0".join(texts)
        kinds = {
            mark.kind
            for mark in marks.matching(self._marks, tokens=other.tokens, text=whole, files=other.files)
        }
        if any(text in whole for text in self._texts):
            kinds.add(marks.TEXT)
        return next((reason for kind, reason in _REASONS.items() if kind in kinds), None)

    def _why_its_part_goes(self, other: StoredPrompt, texts: Sequence[str]) -> str | None:
        pages = (text for text in self._library_texts(other, texts) if len(text) >= _PAGE_CHARACTERS)
        if any(page in each.text for page in pages for each in self._named):
            return "it has a page of that text"
        tag = self._versions.get((other.namespace, other.digest))
        if tag and any(self._shares_a_passage(other, each) for each in self._named):
            return f"it was once {tag}, and has part of that text"
        if tag and _is_files_tag(tag, other):
            return "it is an earlier version of that file"
        # This is what a server learns of a prompt.
        if not other.tags and marks.matching(self._starts, tokens=other.tokens, is_wanted=True):
            return "it has no tag, and is that prompt without its last, partial step"
        return None

    def _library_texts(self, other: StoredPrompt, texts: Sequence[str]) -> Sequence[str]:
        """Return the texts of a library's record or page.

        Pages are read too, since an interrupted `index` leaves some that no record has.
        """
        if other.kind == "data" and any(map(library_tags.is_in_library, other.tags)):
            return texts
        if any(map(library_tags.is_page, other.tags)):
            return [" ".join(passages) for passages in self._reader.passages(other)]
        return []

    def _shares_a_passage(self, other: StoredPrompt, named: Named) -> bool:
        passages = [passage for found in self._reader.passages(other) for passage in found]
        if named.text and passages:
            pieces = set(_pieces(named.text, _VERSION_CHARACTERS))
            return any(
                passage in named.text or not pieces.isdisjoint(_pieces(passage, _VERSION_CHARACTERS))
                for passage in passages
            )
        if named.prompt is None or named.prompt.tokenizer or other.tokenizer:
            return False  # Two chats share their framing, which only a tokenizer can tell from their text.
        pieces = set(_pieces(_ids(named.prompt.tokens), _VERSION_TOKENS))
        return not pieces.isdisjoint(_pieces(_ids(other.tokens), _VERSION_TOKENS))

    def _why_it_is_unknown(self, other: StoredPrompt, texts: Sequence[str]) -> str | None:
        if other.problem:
            return f"it could not be read, so repair it or name it too: {other.problem}"
        if not texts and (self._texts or any(each.has(marks.TEXT) for each in self._named)):
            return other.missing_tokenizer
        if self._texts:
            return None
        for named in self._named:
            if not named.has(marks.TEXT) and (texts or not _ids_decide(named, other)):
                return named.why_unknown
        return None

    def _why_it_is_alike(self, other: StoredPrompt, texts: Sequence[str]) -> str | None:
        if tag := self._versions.get((other.namespace, other.digest)):
            return f"it was once {tag}"
        for prompt in self._prompts:
            shared = _shared_start(other.tokens, prompt.tokens)
            length = len(prompt.tokens) // TOKEN_BYTES
            if shared and (2 * shared > length or shared * TOKEN_BYTES == len(other.tokens)):
                return f"it shares the first {shared:,} of those {length:,} tokens"
            if names := _file_names(other) & _file_names(prompt):
                return f"it was also made from a file named {min(names)}"
        if any(not self._phrases.isdisjoint(_pieces(text.split(), _ALIKE_WORDS)) for text in texts):
            return "it shares a passage with that text"
        return None
