"""Decoding stored prompts. They are token ids, so each needs its model's tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft.formats import schedule
from kvgraft.operations.erasing.prompts import StoredPrompt
from kvgraft_worker.base import known_models
from kvgraft_worker.base.prompt import Tokenizer, require_tokenizer
from kvgraft_worker.chat.prompts import opening_after
from kvgraft_worker.corpus.framing import Framing
from kvgraft_worker.depositor import Depositor
from kvgraft_worker.engines import llama, transformers


def _load(model: str, revision: str | None = None) -> Tokenizer:
    if llama.is_gguf(model):
        return llama.load_tokenizer(model)
    return transformers.load_tokenizer(model, revision)


def _tokenizer_of(model: object) -> Tokenizer:
    if isinstance(model, Depositor):
        return require_tokenizer(model.core.tokenizer)
    if not isinstance(model, str):
        raise InvalidInput(f"a model is a name, a path or a Worker, not a {type(model).__name__}")
    return _load(model)


class Decoder:
    """The client's decoder, which it loads as an entry point. It loads each tokenizer once.

    It tries the given `models`, the workers on this connection, and the model that a deposit names.
    """

    def __init__(self, connection: Connection, models: Sequence[object]) -> None:
        self._connection = connection  # Its workers' tokenizers are found by it.
        self._given = [_tokenizer_of(model) for model in models]
        self._loaded: dict[tuple[str, str], Tokenizer | None] = {}
        self._fitting: dict[Digest, Tokenizer] = {}
        self._framings: dict[Digest, Framing] = {}

    def texts(self, prompt: StoredPrompt) -> list[str]:
        return [text for _, text in self._decoded(prompt)]

    def passages(self, prompt: StoredPrompt) -> list[list[str]]:
        found = []
        for tokenizer, text in self._decoded(prompt):
            if tokenizer.chat_digest not in self._framings:
                self._framings[tokenizer.chat_digest] = Framing(tokenizer)
            found.append(self._framings[tokenizer.chat_digest].passages(text))
        return found

    def _decoded(self, prompt: StoredPrompt) -> Iterator[tuple[Tokenizer, str]]:
        [tokens] = schedule.unpack_segments(prompt.data, [len(prompt.data) // schedule.TOKEN_BYTES])
        for tokenizer in self._tokenizers(prompt):
            if max(tokens) < tokenizer.size:
                yield tokenizer, tokenizer.decode(tokens, markers=True)

    def _tokenizers(self, prompt: StoredPrompt) -> list[Tokenizer]:
        in_use = known_models.tokenizers(self._connection)
        digest = prompt.tokenizer
        if digest is None:  # It was deposited as ids, so any that was given may be right.
            of_same_model = [tokenizer for tokenizer, model in in_use.items() if model == prompt.model]
            candidates = [*self._given, *(of_same_model or self._of_its_model(prompt))]
            return list({tokenizer.chat_digest: tokenizer for tokenizer in candidates}.values())
        if digest not in self._fitting:
            for group in (self._given, in_use, self._of_its_model(prompt)):
                if fit := next((each for each in group if opening_after(each, digest) is not None), None):
                    self._fitting[digest] = fit
                    break
        return [self._fitting[digest]] if digest in self._fitting else []

    def _of_its_model(self, prompt: StoredPrompt) -> Iterator[Tokenizer]:
        for name, revision in self._sources(prompt):
            if (name, revision) not in self._loaded:
                self._loaded[name, revision] = None
                with suppress(KvgraftError, OSError, ValueError):
                    self._loaded[name, revision] = _load(name, revision or None)
            if tokenizer := self._loaded[name, revision]:
                yield tokenizer

    def _sources(self, prompt: StoredPrompt) -> Iterator[tuple[str, str]]:
        """Names and revisions to load. Nothing is downloaded on the word of a key that is not trusted."""
        for found in prompt.attestations:
            claim = found.claim
            if not claim.model:
                continue
            with suppress(KvgraftError, OSError, ValueError):
                for path in known_models.paths(self._connection.home, claim.model):
                    yield path, ""
                if (
                    (claim.model, claim.revision) in self._loaded
                    or files.expanded(claim.model).exists()
                    or (claim.revision and self._connection.verifier.trust(prompt.namespace).accepts(found))
                ):
                    yield claim.model, claim.revision
