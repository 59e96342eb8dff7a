"""Finding the stored prompts that contain a text. They are token ids, so each needs its model's tokenizer."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import kvgraft
from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.connection import contents
from kvgraft.connection.connection import Connection
from kvgraft.connection.contents import Contents
from kvgraft.errors import InvalidInput, KvgraftError, NotFound
from kvgraft.formats import schedule
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.reference import DEFAULT_NAMESPACE
from kvgraft.transfer.source import Progress
from kvgraft_worker.base.prompt import Tokenizer, require_tokenizer
from kvgraft_worker.core.chat.prompts import opening_after
from kvgraft_worker.engines import llama, transformers
from kvgraft_worker.worker import Worker

_AROUND = 30


@dataclass(frozen=True, slots=True)
class Occurrence:
    """An artifact that contains a text, or that could not be searched."""

    namespace: str
    digest: str
    tags: tuple[str, ...]
    excerpt: str | None
    """The first place that has it, with a little on each side."""
    problem: str | None
    """Why it could not be searched."""


def _load(model: str, revision: str | None = None) -> Tokenizer:
    if llama.is_gguf(model):
        return llama.load_tokenizer(model)
    return transformers.load_tokenizer(model, revision)


class _Tokenizers:
    def __init__(self, connection: Connection, models: Sequence[str | Worker]) -> None:
        self._connection = connection
        self._given = [require_tokenizer(m._tokenizer) if isinstance(m, Worker) else _load(m) for m in models]
        self._named: dict[tuple[str, str], Tokenizer | None] = {}
        self._fitting: dict[Digest, Tokenizer] = {}

    def _of_its_model(self, namespace: str, artifact: Artifact) -> list[Tokenizer]:
        """Nothing is downloaded on the word of a key that this machine does not trust."""
        found = []
        for deposit in artifact.claims(Deposit):
            name = deposit.claim.model, deposit.claim.revision
            if name not in self._named and name[0]:
                on_the_hub = name[1] and self._connection.trust(namespace).accepts(deposit)
                with suppress(KvgraftError, OSError, ValueError):
                    if on_the_hub or files.expanded(name[0]).exists():
                        self._named[name] = None
                        self._named[name] = _load(name[0], name[1] or None)
            found.append(self._named.get(name))
        return list(filter(None, found))

    def find(self, namespace: str, artifact: Artifact) -> list[Tokenizer]:
        digest = artifact.state.tokens.tokenizer
        if digest is None:  # It was deposited as ids, so any may be right.
            return [*self._given, *self._of_its_model(namespace, artifact)]
        if digest not in self._fitting:
            for candidates in (self._given.copy, partial(self._of_its_model, namespace, artifact)):
                if fits := [each for each in candidates() if opening_after(each, digest) is not None]:
                    self._fitting[digest] = fits[0]
                    break
        return [self._fitting[digest]] if digest in self._fitting else []


def _plain(text: str, ignore_case: bool) -> str:
    spaced = " ".join(unicodedata.normalize("NFC", text).split())
    return spaced.casefold() if ignore_case else spaced


def _strings(value: object) -> Iterable[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return (text for item in value for text in _strings(item))
    return [value] if isinstance(value, str) else []


def _texts(found: Contents, tokenizers: _Tokenizers) -> list[str]:
    """Raises if it cannot be read."""
    if found.problem or not found.artifact:
        raise InvalidInput(found.problem)
    if found.artifact.kind == "data":
        with suppress(ValueError, RecursionError):  # A library's index and pages are JSON.
            return list(_strings(json.loads(found.data)))
        return [found.data.decode(errors="replace")]
    [tokens] = schedule.unpack_segments(found.data, [found.artifact.tokens])
    fitting = tokenizers.find(found.namespace, found.artifact)
    if texts := [t.decode(tokens, markers=True) for t in fitting if max(tokens) < t.size]:
        return texts
    raise InvalidInput(f"the tokenizer of {found.row.model or 'a model'} is missing, so name it with --model")


def find_text(
    registry: kvgraft.Registry,
    text: str,
    /,
    *,
    models: str | Worker | Sequence[str | Worker] = (),
    ignore_case: bool = False,
    all_namespaces: bool = False,
    progress: Progress | None = None,
) -> list[Occurrence]:
    """The artifacts whose prompt or data contains a text, and those that could not be searched.

    Any run of spaces and line ends matches any other. The text never leaves this machine. `models` gives
    the tokenizers that cannot be found by the name in a trusted deposit.
    """
    if not isinstance(text, str) or not (wanted := _plain(text, ignore_case)):
        raise InvalidInput("give a text to search for")
    connection, occurrences = registry._connection, []
    tokenizers = _Tokenizers(connection, [models] if isinstance(models, str | Worker) else models)
    namespaces = connection.namespaces() if all_namespaces else [connection.namespace]
    if not all_namespaces and connection.namespace != DEFAULT_NAMESPACE:
        is_empty = not next(connection.listing(connection.namespace, page_size=1), None)
        if is_empty and connection.namespace not in connection.used_namespaces():
            raise NotFound(f"there is no namespace {connection.namespace}: see `kvgraft namespace ls`")
    for found in contents.each(connection, namespaces, progress):
        where = found.namespace, found.row.digest, tuple(found.row.tags)
        try:
            wholes = [_plain(whole, ignore_case) for whole in _texts(found, tokenizers)]
        except InvalidInput as error:
            occurrences.append(Occurrence(*where, None, str(error)))
            continue
        if whole := next((whole for whole in wholes if wanted in whole), None):
            at = whole.index(wanted)
            occurrences.append(
                Occurrence(*where, whole[max(at - _AROUND, 0) : at + len(wanted) + _AROUND], None)
            )
    return occurrences
