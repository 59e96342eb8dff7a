"""Stored prompts, as a search reads them: their token ids, their files and their decoded text."""

import json
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from typing import Protocol, cast

from kvgraft.base import parallel
from kvgraft.base.digest import Digest
from kvgraft.catalog.artifacts import ArtifactSummary
from kvgraft.connection.connection import Connection
from kvgraft.errors import Denied, IntegrityError, InvalidInput, KvgraftError, NotFound
from kvgraft.formats import attestation, marks
from kvgraft.formats.attestation import Attestation, Deposit
from kvgraft.formats.manifest import DataManifest
from kvgraft.transfer.source import Progress


@dataclass(frozen=True, slots=True)
class StoredPrompt:
    """What an artifact was made from."""

    namespace: str
    digest: str
    tags: tuple[str, ...]
    kind: str
    attestations: Sequence[Attestation[Deposit]] = ()
    """Its deposits, with their signatures."""
    tokenizer: Digest | None = None
    """None if it was deposited as token ids."""
    step: int = 0
    data: bytes = b""
    """Its packed token ids, or its plain data."""
    problem: str = ""
    """Why it could not be read."""

    @property
    def tokens(self) -> bytes:
        return self.data if self.kind == "state" else b""

    @property
    def deposits(self) -> list[Deposit]:
        return [found.claim for found in self.attestations]

    @property
    def files(self) -> set[str]:
        """The digests of the files that any of its deposits names."""
        return {source.digest for deposit in self.deposits for source in deposit.sources}

    @property
    def model(self) -> str:
        return next((deposit.model for deposit in self.deposits), "")

    @property
    def missing_tokenizer(self) -> str:
        """What to say if the prompt cannot be decoded."""
        return f"the tokenizer of {self.model or 'a model'} is missing, so name it with --model"


class TokenDecoder(Protocol):
    """Turns token ids into text. Each method gives a result for each tokenizer that may have made them."""

    def texts(self, prompt: StoredPrompt) -> list[str]:
        """Decode the whole prompt, with its control tokens."""

    def passages(self, prompt: StoredPrompt) -> list[list[str]]:
        """Decode what the prompt's author wrote: each message in plain form, without the chat's framing."""


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in (*value, *value.values()):
            yield from _strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
        # A library's pages, in order. A text may run from one to the next.
        pages = [item["text"] for item in value if isinstance(item, dict) and "text" in item]
        if len(pages) > 1:
            yield " ".join(map(str, pages))


class Reader:
    """Reads a registry's prompts. It counts as no use, and nothing is cached.

    `models` name tokenizers, beside those that the decoder finds by itself.
    """

    def __init__(self, connection: Connection, models: object = ()) -> None:
        self.connection = connection
        self._models = list(models) if isinstance(models, list | tuple) else [models]
        if self._models:
            _ = self._decoder  # A model that cannot be loaded is an error before anything is done.

    @cached_property
    def _decoder(self) -> TokenDecoder:
        """Load the decoder through an entry point, since the client does not import the worker."""
        entries = metadata.entry_points(group="kvgraft.decoders")
        if not entries:
            raise KvgraftError("the decoder of prompts is missing: install kvgraft again")
        decoder: TokenDecoder = next(iter(entries)).load()(self.connection, self._models)
        return decoder

    def texts(self, prompt: StoredPrompt) -> list[str]:
        """Return a prompt's texts in plain form, or none if it is damaged or its tokenizer is missing."""
        if prompt.problem:
            return []
        if prompt.kind == "state":
            return [marks.plain(text) for text in self._decoder.texts(prompt)]
        with suppress(ValueError, RecursionError):  # A library's index and pages are JSON.
            return [marks.plain(text) for text in _strings(json.loads(prompt.data))] or [""]
        return [marks.plain(prompt.data.decode(errors="replace"))]

    def passages(self, prompt: StoredPrompt) -> list[list[str]]:
        """List, for each way to decode a prompt, the passages that another must have to hold its text."""
        if prompt.problem:
            return []
        if prompt.kind == "state":
            return [found for found in self._decoder.passages(prompt) if found]
        written = [text for text in self.texts(prompt) if text]
        return [written] if written else []

    def each(
        self, namespaces: Sequence[str], progress: Progress | None = None, skip: Container[str] = ()
    ) -> Iterator[StoredPrompt]:
        """Read the prompts of all the artifacts in some namespaces, but for the digests to `skip`."""
        connection = self.connection
        rows = [
            (name, row)
            for name in namespaces
            for row in connection.catalog.artifacts.listing(name)
            if row.digest not in skip
        ]
        threads = 1 if connection.catalog.is_embedded else parallel.CALL_THREADS
        with closing(parallel.ordered(lambda item: self._read(*item), rows, threads)) as read:
            for done, found in enumerate(read, 1):
                if progress:
                    progress(done, len(rows))
                if found:
                    yield found

    def stored(self, namespace: str, digest: str) -> StoredPrompt | None:
        """Read an artifact's prompt, if the artifact is stored."""
        row = self.connection.catalog.artifacts.summary(namespace, digest)
        return self._read(namespace, row) if row else None

    def _read(self, namespace: str, row: ArtifactSummary) -> StoredPrompt | None:
        """Read a listed artifact's prompt. Returns None if it has just been removed."""
        prompt = StoredPrompt(namespace, row.digest, row.tags, row.kind)
        try:
            artifact = self.connection.catalog.artifacts.get(namespace, row.digest)
            prompt = replace(prompt, attestations=artifact.claims(Deposit))
            held = artifact.manifest
            if isinstance(held, DataManifest):
                chunks = held.content
            else:
                chunks = held.tokens.chunks
                prompt = replace(prompt, tokenizer=held.tokens.tokenizer, step=int(held.fingerprint["step"]))
            return replace(prompt, data=self.connection.resolver.source(namespace).content(chunks))
        except NotFound:
            return None
        except IntegrityError as error:
            return replace(prompt, problem=str(error))

    def stored_or_removed(self, namespace: str, digest: str) -> StoredPrompt | None:
        """Read an artifact's prompt even if it was removed, as an admin can until it is collected."""
        with suppress(NotFound, Denied, IntegrityError, InvalidInput):
            return self.stored(namespace, digest) or self._removed(namespace, digest)
        return None

    def _removed(self, namespace: str, digest: str) -> StoredPrompt:
        reply = self.connection.catalog.tombstones.removed(namespace, digest)
        signed = [attestation.verify(envelope) for envelope in reply.deposits]
        return StoredPrompt(
            namespace,
            digest,
            tags=(),
            kind=reply.kind,
            attestations=[
                cast(Attestation[Deposit], each) for each in signed if isinstance(each.claim, Deposit)
            ],
            tokenizer=reply.tokenizer,
            step=reply.step,
            data=self.connection.resolver.source(namespace).content(reply.chunks),
        )
