"""A loaded model and its registry, as kvgraft's own packages use them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Self

from kvgraft.connection.connection import Connection
from kvgraft.connection.resolver import Target
from kvgraft.errors import InvalidInput
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Source
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.reference import Reference
from kvgraft.transfer.source import ArtifactWithSource, Progress
from kvgraft_worker.base import known_models, prompt
from kvgraft_worker.base.prompt import ChatRenderer, Prompt, Segments, Tokenizer
from kvgraft_worker.chat import contexts, dates
from kvgraft_worker.chat.prompts import Chat, Question
from kvgraft_worker.chat.rendering import Chats
from kvgraft_worker.core import counting, deposit, prefill
from kvgraft_worker.core.model_runner import GraftingRunner, ModelRunner, WholeStepRunner
from kvgraft_worker.core.prefill import PromptRun, RunOptions


class WorkerCore:
    """What a `Depositor` or a `Worker` is made of. It takes arguments that are already checked and parsed.

    The server, the corpus, the library and the benchmarks build on this, and programs on the public classes.
    """

    def __init__(
        self,
        connection: Connection,
        runner: ModelRunner,
        tokenizer: Tokenizer | None,
        renderer: ChatRenderer | None = None,
    ) -> None:
        self.connection = connection
        self.runner = runner
        self.tokenizer = tokenizer
        self.namespace = connection.namespace
        """Where prefixes are looked up."""
        self.chats = Chats(tokenizer, runner.engine, renderer, connection.home)
        known_models.note_tokenizer(connection, tokenizer, runner.engine.origin.model)

    @property
    def fingerprint(self) -> Fingerprint:
        """The model's fingerprint as it is now."""
        with self.runner.working():
            return self.runner.fingerprint

    def looking_in(self, namespace: str) -> Self:
        """Return the same model, with its prefixes looked up in another namespace."""
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def tokenise(self, segments: Segments) -> Prompt:
        """Turn segments into a prompt that fits the model."""
        tokens = prompt.tokenise(segments, self.tokenizer, self.runner.engine)
        prompt.check(tokens, self.runner.engine)
        return tokens

    def deposit(
        self,
        segments: Segments,
        tag: Reference | None,
        sources: Sequence[Source] = (),
        progress: Progress | None = None,
    ) -> Artifact:
        """Compute, sign and store a prompt's state."""
        with self.runner.working(signing=True):
            tokens = self._as_deposited(segments)
            self.runner.probe_before_signing()
            return deposit.deposit(
                self.connection, self.runner, tokens, tag, sources, progress, self.tokenizer
            )

    def find_deposit(self, segments: Segments, tag: Reference | None) -> Artifact | None:
        """Return this key's earlier deposit of a prompt, after giving it the tag."""
        with self.runner.working():
            return deposit.earlier(self.connection, self.runner, self._as_deposited(segments), tag)

    def _as_deposited(self, segments: Segments) -> Prompt:
        if not isinstance(self.runner, WholeStepRunner):
            return self.tokenise(segments)
        # A server tokenises a completion's text in one piece, and knows no segments.
        if isinstance(segments, list | tuple) and all(isinstance(segment, str) for segment in segments):
            segments = ["".join(map(str, segments))]
        tokens = self.tokenise(segments)
        return replace(tokens, segments=[list(chain(*tokens))])

    def renewed_prompt(self, resolved: ArtifactWithSource) -> Prompt:
        """Return a trusted artifact's prompt. A date that it states becomes today's, unless it is pinned."""
        stored = contexts.prompt_of(self.connection.verifier.checked(resolved), self.tokenizer)
        return dates.renewed(stored, self.tokenizer, self.chats.now())

    def run(
        self, segments: Segments | Question | Chat, context: Target | None, options: RunOptions
    ) -> PromptRun:
        """Run a prompt to its logits, after a named context if there is one. Call it in `runner.working`."""
        runner = self.runner
        connection = self.connection
        if not isinstance(runner, GraftingRunner):
            raise InvalidInput(
                "with vLLM a worker only deposits and replays: to graft, serve with kvgraft's connector"
            )
        with counting.named_miss(connection, context if options.is_counted else None, runner.fingerprint):
            try:
                named = contexts.resolve(
                    connection.resolver, context, runner.fingerprint, self.tokenizer, fresh=options.fresh
                )
            finally:
                # Resolving reads the log, which may have told of an erasure.
                runner.follow_purges(connection.home)
                self.chats.follow_purges()
            tokens = contexts.whole_prompt(named, segments, self.tokenizer, runner.engine)
            prompt.check(tokens, runner.engine)
            request = prefill.PrefillRequest(tokens, named, self.namespace, self.tokenizer, options)
            return prefill.run(connection, runner, request)
