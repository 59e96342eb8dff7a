"""The worker: a model and a registry."""

import copy
import inspect
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import Any, Self, cast

import kvgraft
from kvgraft.base import files, limits
from kvgraft.base.digest import Digest
from kvgraft.connection.resolver import Target
from kvgraft.errors import InvalidInput
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Source
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import Reference
from kvgraft.formats.schedule import DEFAULT_STEP, check_step
from kvgraft.operations import moving
from kvgraft.transfer.source import ArtifactWithSource, Progress, latest
from kvgraft_worker.base import known_models, prompt
from kvgraft_worker.base.arguments import connected, require_functions
from kvgraft_worker.base.caller import NOBODY, Caller
from kvgraft_worker.base.engine import GraftingEngine
from kvgraft_worker.base.prompt import ChatRenderer, Message, Prompt, Segments, Tokenizer
from kvgraft_worker.base.results import Departure, Generation, Prefill, Replayed
from kvgraft_worker.chat import contexts, dates, settings
from kvgraft_worker.chat.prompts import Chat, Question
from kvgraft_worker.chat.rendering import Chats
from kvgraft_worker.core import decoding, departure, deposit, generation, prefill, replay
from kvgraft_worker.core.generation import Stream
from kvgraft_worker.core.learning import leases
from kvgraft_worker.core.learning.renewal import Renewal
from kvgraft_worker.core.model_runner import GraftingRunner, ModelRunner, WholeStepRunner
from kvgraft_worker.core.prefill import Run
from kvgraft_worker.engines import llama, transformers, vllm

# Room for a reply, beside the prompt. A longer one costs one copy of the state.
_SPARE_TOKENS = 256


class Worker:
    """Made by one of the `from_` methods. Calls from several threads take turns."""

    def __init__(
        self,
        runner: ModelRunner,
        tokenizer: Tokenizer | None,
        registry: kvgraft.Registry,
        renderer: ChatRenderer | None = None,
    ) -> None:
        self.registry = registry
        self._connection = registry.connection
        self._namespace = registry.namespace
        self._tokenizer = tokenizer
        self._runner = runner
        self._chats = Chats(tokenizer, runner.engine, renderer, self._connection.home)
        self._renewal = Renewal(self._connection, tokenizer, self._chats.now)
        known_models.note_tokenizer(self._connection, tokenizer, runner.engine.origin.model)

    @classmethod
    def _grafting(
        cls, engine: GraftingEngine, tokenizer: Tokenizer | None, registry: kvgraft.Registry | None, step: int
    ) -> Self:
        registry = connected(registry)
        return cls(GraftingRunner(engine, step), tokenizer, registry)

    @classmethod
    def from_transformers(
        cls,
        model: Any,
        tokenizer: Any = None,
        *,
        registry: kvgraft.Registry | None = None,
        step: int = DEFAULT_STEP,
        align_weights: bool = False,
    ) -> Self:
        """Work with a causal language model that the caller has loaded, with or without PEFT adapters.

        The caller can still change it, so each call first reads all its weights.
        `align_weights` copies its weights to aligned memory, so their file's layout cannot change the bits.
        """
        return cls._grafting(*transformers.wrap(model, tokenizer, align_weights), registry, step)

    @classmethod
    def from_pretrained(
        cls,
        model: str,
        *,
        revision: str | None = None,
        adapter: str | None = None,
        dtype: str | None = None,
        device: str | None = None,
        threads: int | None = None,
        attention: str | None = None,
        reserve: int = 0,
        registry: kvgraft.Registry | None = None,
        step: int = DEFAULT_STEP,
        align_weights: bool = False,
    ) -> Self:
        """Load a model from a hub name or a folder, as the command line does.

        On the CPU, `reserve` bytes of memory for state are made ready while the model loads.
        """
        registry = connected(registry)
        request = transformers.Request(
            str(model), revision, adapter, dtype, device, threads, attention, reserve, align_weights
        )
        engine, tokenizer = transformers.load(request, registry.connection.home.weights)
        known_models.note_path(registry.connection.home, str(model))
        return cls._grafting(engine, tokenizer, registry, step)

    @classmethod
    def from_llama_cpp(
        cls,
        model: Any,
        *,
        device: str | None = None,
        threads: int | None = None,
        flash_attention: bool | None = None,
        registry: kvgraft.Registry | None = None,
        step: int = DEFAULT_STEP,
    ) -> Self:
        """Load a GGUF file. Given a `llama_cpp.Llama`, its file is loaded, by default with its settings."""
        registry = connected(registry)
        request = llama.Request.of(model, device, threads, flash_attention, check_step(step))
        engine, tokenizer = llama.load(request, registry.connection.home.weights)
        known_models.note_path(registry.connection.home, request.path)
        return cls._grafting(engine, tokenizer, registry, step)

    @staticmethod
    def from_vllm(
        config: str | os.PathLike[str] | None = None,
        *,
        model: str | None = None,
        registry: kvgraft.Registry | None = None,
        step: int | None = None,
    ) -> "Worker":
        """Start vLLM on a pinned schedule, from a file for `vllm serve --config`, to deposit and replay."""
        registry = connected(registry)
        engine, tokenizer, renderer, step = vllm.start(config, model, step)
        if model:
            known_models.note_path(registry.connection.home, model)
        return Worker(WholeStepRunner(engine, step), tokenizer, registry, renderer)

    @property
    def fingerprint(self) -> Fingerprint:
        """Everything that decides this worker's bits."""
        with self._runner.working():
            return self._runner.fingerprint

    def refresh(self) -> None:
        """Measure the fingerprint again, from every weight."""
        self._runner.refresh()

    def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        *,
        progress: Progress | None = None,
        **fields: Any,
    ) -> Prompt:
        """Render OpenAI-style messages with the model's template.

        After a user's or a tool's message, the prompt ends where the reply starts. After any other, it
        ends where the next question starts: that is the context to deposit. `fields` are the request's
        others, such as `chat_template_kwargs`, or `user` and `cache_salt`, which name the prompt's caller.
        They can also be the template's own options, and a `date` to give it in place of today's.
        A chat that the template would not show whole is refused. `progress` may raise to cancel the call.
        """
        require_functions(progress=progress)
        return self._chats.prompt(messages, tools, fields, progress)

    def deposit(
        self,
        segments: Segments,
        name: str | None = None,
        *,
        sources: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Artifact:
        """Compute, sign and store a prompt's state. `sources` has file names and their `sha256:…`."""
        require_functions(progress=progress)
        tag = None if name is None else Reference.parse_tag(name, self.registry.namespace)
        if not isinstance(sources or {}, Mapping):
            raise InvalidInput("sources must map each file's name to its sha256:…")
        files = [Source(str(file), Digest(digest)) for file, digest in (sources or {}).items()]
        limits.require_at_most(limits.SOURCE_FILES, len(files), "source files")
        return self._deposit(segments, tag, files, progress)

    def _deposit(
        self, segments: Segments, tag: Reference | None, files: Sequence[Source], progress: Progress | None
    ) -> Artifact:
        with self._runner.working(signing=True):
            tokens = self._to_deposit(segments)
            self._runner.probe_before_signing()
            return deposit.deposit(
                self._connection, self._runner, tokens, tag, files, progress, self._tokenizer
            )

    def deposit_wanted(self) -> Artifact | None:
        """Deposit one of the prefixes that servers want for this fingerprint. None if none is waiting.

        A prefix that fails is a warning, and the next is tried. If the chat template states the date,
        the first call of a day also asks for the prefixes in use again, with that day's date.
        """
        self._renewal.post_stale(self.fingerprint)

        def deposit_dated(wanted: Prompt, progress: Progress) -> Artifact:
            return self.deposit(self._renewal.with_its_date(wanted), progress=progress)

        return leases.deposit_next(self._connection, self._runner, self.fingerprint, deposit_dated)

    def find_deposit(self, segments: Segments, name: str | None = None) -> Artifact | None:
        """This key's earlier deposit of a prompt, which it tags as `name`. It reads and computes no state."""
        tag = None if name is None else Reference.parse_tag(name, self.registry.namespace)
        return self._find_deposit(segments, tag)

    def _find_deposit(self, segments: Segments, tag: Reference | None) -> Artifact | None:
        with self._runner.working():
            return deposit.earlier(self._connection, self._runner, self._to_deposit(segments), tag)

    def _to_deposit(self, segments: Segments) -> Prompt:
        # A server tokenises a completion's text in one piece, and knows no segments.
        in_one_piece = isinstance(self._runner, WholeStepRunner)
        if in_one_piece and isinstance(segments, list | tuple) and all(isinstance(s, str) for s in segments):
            segments = ["".join(map(str, segments))]
        tokens = prompt.tokenise(segments, self._tokenizer, self._runner.engine)
        prompt.check(tokens, self._runner.engine)
        return replace(tokens, segments=[[*chain(*tokens)]]) if in_one_piece else tokens

    def rebuild(
        self,
        target: Target,
        /,
        name: str | None = None,
        *,
        plain: bool = False,
        progress: Progress | None = None,
    ) -> Artifact:
        """Deposit a trusted artifact's tokens for this machine, by default under the same tag.

        A date that its chat template states becomes today's, unless it was pinned.
        A prompt from an encrypted namespace goes only to another such, unless `plain` allows it.
        """
        require_functions(progress=progress)
        resolved = latest(self._connection.resolver.resolve(target))
        trusted = self._connection.verifier.check(resolved)
        tag = None if name is None else Reference.parse_tag(name, self.registry.namespace)
        if resolved.tag and tag in (None, same := Reference.parse(str(target), self.registry.namespace)):
            tag = replace(same, rebuilt_from=resolved.edition)
        if not plain:
            namespace = tag.namespace if tag else self.registry.namespace
            moving.require_protection(self._connection, resolved, self._connection, namespace)
        return self._deposit(self._renewed(resolved), tag, trusted.claim.sources, progress)

    def _renewed(self, resolved: ArtifactWithSource) -> Prompt:
        stored = contexts.prompt_of(self._connection.verifier.checked(resolved), self._tokenizer)
        return dates.renewed(stored, self._tokenizer, self._chats.now())

    def replay(
        self,
        reference: str,
        /,
        *,
        adopt: str | None = None,
        before: datetime | None = None,
        progress: Progress | None = None,
    ) -> Replayed:
        """Compute an artifact again. Sign a replay if every chunk is equal, and a dispute if not.

        `adopt` is the id of a key that has leaked. If the artifact is right, that key's deposit and tags
        are signed anew with this machine's key: with `before`, only those logged before then.
        """
        if files.is_archive(reference):
            raise InvalidInput(f"a replay is recorded in a registry: run `kvgraft publish {reference}` first")
        old, cutoff = KeyId(adopt) if adopt else None, before.timestamp() if before else None
        with self._runner.working(signing=True):
            self._runner.probe_before_signing()
            resolved = self._connection.resolver.resolve_for(
                reference, self._runner.fingerprint, trusted=False
            )
            return replay.replay(self._connection, self._runner, resolved, old, cutoff, progress)

    def prefill(
        self,
        segments: Segments,
        *,
        context: Target | None = None,
        caller: str | None = None,
        fresh: bool = False,
        progress: Progress | None = None,
    ) -> Prefill:
        """Run a prompt, grafting its longest trusted prefix.

        With `context`, a reference or an archive, the prompt is that artifact's and then `segments`, and
        a graft that fails is an error. With `fresh`, nothing is grafted. Steps that this worker keeps
        from a call are used only for the same `caller`, such as a user's id.
        """
        started = time.perf_counter()
        require_functions(progress=progress)
        with self._runner.working():
            run = self._run(
                segments, context, prompt.caller_of(segments, caller), fresh, _SPARE_TOKENS, progress, started
            )
            return Prefill(
                **run.result._fields(), cache=run.context.release(), prompt_token_ids=run.prompt.token_ids
            )

    def generate(
        self,
        segments: Segments | Question,
        *,
        context: Target | None = None,
        caller: str | None = None,
        fresh: bool = False,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        until: Callable[[str], bool] | None = None,
        on_text: Callable[[str], None] | None = None,
        progress: Progress | None = None,
    ) -> Generation:
        """`prefill`, then decode: greedily, or with a `temperature` by sampling.

        The reply also ends once `until` is true of its text so far. `on_text` streams it.
        """
        require_functions(on_text=on_text)
        sampling = decoding.Sampling(max_new_tokens, temperature, top_k, top_p, seed)
        pieces = self._pieces(
            segments, context, prompt.caller_of(segments, caller), fresh, sampling, until, progress
        )
        if on_text:
            prompt.require_tokenizer(self._tokenizer)
        started = time.perf_counter()
        with self._runner.working(), closing(pieces(started)) as reply:
            while True:
                try:
                    piece = next(reply)
                except StopIteration as end:
                    return cast(Generation, end.value)
                if on_text:
                    on_text(piece)

    def stream(
        self,
        segments: Segments,
        *,
        context: Target | None = None,
        caller: str | None = None,
        fresh: bool = False,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        until: Callable[[str], bool] | None = None,
        progress: Progress | None = None,
    ) -> Stream:
        """As `generate`, but an iterator over the text. Other calls can run between its pieces."""
        prompt.require_tokenizer(self._tokenizer)
        sampling = decoding.Sampling(max_new_tokens, temperature, top_k, top_p, seed)
        pieces = self._pieces(
            segments, context, prompt.caller_of(segments, caller), fresh, sampling, until, progress
        )
        return Stream(self._runner, pieces(None))

    def ask(self, question: str, context: Target, **options: Any) -> Generation:
        """`generate` a reply to a question after a deposited context: as a chat turn, unless that is raw.

        `options` are those of `generate`, and the template's own: by name, or in `chat_template_kwargs`.
        """
        if not isinstance(question, str):
            raise InvalidInput(
                f"the question must be a str, not a {type(question).__name__}: "
                "for messages, use chat and generate"
            )
        if not question.strip():
            raise InvalidInput("the question is empty")
        of_generate = inspect.signature(Worker.generate).parameters
        others = {name: options.pop(name) for name in list(options) if name not in of_generate}
        asked = Question(question, settings.of_a_question(others, self._tokenizer))
        return self.generate(asked, context=context, **options)

    def find_departure(self, segments: Segments) -> Departure | None:
        """After a partial hit: where a prompt leaves the stored one. Otherwise None."""
        with self._runner.working():
            tokens = prompt.tokenise(segments, self._tokenizer, self._runner.engine)
            prompt.check(tokens, self._runner.engine)
            return departure.find(self._connection, self._namespace, self._runner, self._tokenizer, tokens)

    def _looking_in(self, namespace: str) -> Self:
        """The same model, with its prefixes looked up in another namespace."""
        other = copy.copy(self)
        other._namespace = namespace
        return other

    def _pieces(
        self,
        segments: Segments | Question,
        target: Target | None,
        caller: Caller,
        fresh: bool,
        sampling: decoding.Sampling,
        until: Callable[[str], bool] | None,
        progress: Progress | None,
    ) -> Callable[[float | None], generation.Pieces]:
        """Checks the arguments now. Nothing runs before the first piece is asked for."""
        require_functions(until=until, progress=progress)
        if until:
            prompt.require_tokenizer(self._tokenizer)

        def pieces(started: float | None) -> generation.Pieces:
            run = self._run(
                segments,
                target,
                caller,
                fresh,
                sampling.max_new_tokens,
                progress,
                started or time.perf_counter(),
            )
            return (yield from generation.reply(run, self._runner.engine, self._tokenizer, sampling, until))

        return pieces

    def _warm_up(self, reference: str) -> str | None:
        """Graft a context without counting that in the statistics. Returns its artifact's digest."""
        with self._runner.working():
            run = self._run([], reference, NOBODY, False, 0, None, time.perf_counter(), is_warm_up=True)
            return run.result.artifact

    def _run(
        self,
        segments: Segments | Question | Chat,
        target: Target | None,
        caller: Caller,
        fresh: bool,
        reply_tokens: int,
        progress: Progress | None,
        started: float,
        *,
        watch: bool = True,
        is_warm_up: bool = False,
    ) -> Run:
        runner, connection = self._runner, self._connection
        if not isinstance(runner, GraftingRunner):
            raise InvalidInput(
                "with vLLM a worker only deposits and replays: to graft, serve with kvgraft's connector"
            )
        is_counted = not (fresh or is_warm_up)
        with prefill.counting_named_miss(connection, target, runner.fingerprint, is_counted=is_counted):
            try:
                resolved = contexts.resolve(
                    connection, target, runner.fingerprint, self._tokenizer, fresh=fresh
                )
            finally:
                runner.follow_purges(connection.home)
                self._chats.follow_purges()
            tokens = contexts.whole_prompt(resolved, segments, self._tokenizer, runner.engine)
            prompt.check(tokens, runner.engine)
            spare = min(reply_tokens, 4 * _SPARE_TOKENS)
            request = prefill.Request(
                tokens, resolved, caller, fresh, spare, progress, started, watch, self._tokenizer, is_counted
            )
            return prefill.run(connection, self._namespace, runner, request)
