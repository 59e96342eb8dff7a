"""The worker: a model and a registry."""

import copy
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Any, Self

import kvgraft
from kvgraft.base import files, limits
from kvgraft.base.digest import Digest
from kvgraft.connection.connection import Target
from kvgraft.errors import FingerprintMismatch, InvalidInput
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Source
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import Reference
from kvgraft.formats.schedule import DEFAULT_STEP, check_step
from kvgraft.transfer.source import ArtifactWithSource, Progress
from kvgraft_worker.base import prompt
from kvgraft_worker.base.engine import Context, GraftingEngine, Logits
from kvgraft_worker.base.prompt import ChatRenderer, Message, Prompt, Segments, Tokenizer
from kvgraft_worker.base.results import Generation, Prefill, Replayed, Result
from kvgraft_worker.core import chat, decoding, deposit, graft, replay
from kvgraft_worker.core.model_runner import GraftingRunner, ModelRunner, WholeStepRunner
from kvgraft_worker.engines import llama, transformers, vllm

# Room for a reply, beside the prompt. A longer one costs one copy of the state.
_SPARE_TOKENS = 256


@dataclass(frozen=True, slots=True)
class _Question:
    """What follows a context, framed as that context was."""

    text: str


@dataclass(frozen=True, slots=True)
class _Run:
    context: Context
    logits: Logits
    result: Result


def _connected(registry: kvgraft.Registry | None) -> kvgraft.Registry:
    if registry is not None and not isinstance(registry, kvgraft.Registry):
        raise InvalidInput(f"registry must come from kvgraft.connect(), and is a {type(registry).__name__}")
    return registry or kvgraft.connect()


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
        self._connection = registry._connection
        self._namespace = registry.namespace
        self._tokenizer = tokenizer
        self._runner = runner
        self._renderer = renderer

    @classmethod
    def _grafting(
        cls, engine: GraftingEngine, tokenizer: Tokenizer | None, registry: kvgraft.Registry | None, step: int
    ) -> Self:
        registry = _connected(registry)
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
        registry = _connected(registry)
        request = transformers.Request(
            str(model), revision, adapter, dtype, device, threads, attention, reserve, align_weights
        )
        return cls._grafting(*transformers.load(request, registry._connection.home.weights), registry, step)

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
        registry = _connected(registry)
        request = llama.Request.of(model, device, threads, flash_attention, check_step(step))
        return cls._grafting(*llama.load(request, registry._connection.home.weights), registry, step)

    @staticmethod
    def from_vllm(
        config: str | os.PathLike[str] | None = None,
        *,
        model: str | None = None,
        registry: kvgraft.Registry | None = None,
        step: int | None = None,
    ) -> "Worker":
        """Start vLLM on a pinned schedule, from a file for `vllm serve --config`, to deposit and replay."""
        registry = _connected(registry)
        engine, tokenizer, renderer, step = vllm.start(config, model, step)
        return Worker(WholeStepRunner(engine, step), tokenizer, registry, renderer)

    @property
    def fingerprint(self) -> Fingerprint:
        """Everything that decides this worker's bits."""
        with self._runner.working():
            return self._runner.fingerprint

    def refresh(self) -> None:
        """Measure the fingerprint again. Needed after a small edit that passes a version counter by."""
        self._runner.refresh()

    def chat(
        self, messages: Sequence[Message], tools: Sequence[Message] | None = None, **fields: Any
    ) -> Prompt:
        """Render OpenAI-style messages with the model's template.

        After a user's or a tool's message, the prompt ends where the reply starts. After any other, it
        ends where the next question starts: that is the context to deposit. `fields` are the request's
        others, which only vLLM reads.
        """
        if self._renderer:
            texts = [message["content"] for message in chat.normalised(messages)]
            prompt.check_plain_texts(texts, self._tokenizer, self._runner.engine)
            digest = self._tokenizer.digest if self._tokenizer else None
            return Prompt([self._renderer.tokens(messages, tools, fields)], "chat", digest)
        return chat.prompt(prompt.require_tokenizer(self._tokenizer), self._runner.engine, messages, tools)

    def deposit(
        self,
        segments: Segments,
        name: str | None = None,
        *,
        sources: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Artifact:
        """Compute, sign and store a prompt's state. `sources` has file names and their `sha256:…`."""
        tag = None if name is None else Reference.parse_tag(name, self.registry.namespace)
        if not isinstance(sources or {}, Mapping):
            raise InvalidInput("sources must map each file's name to its sha256:…")
        files = [Source(str(file), Digest(digest)) for file, digest in (sources or {}).items()]
        limits.require_at_most(limits.SOURCE_FILES, len(files), "source files")
        with self._runner.working(signing=True):
            tokens = self._to_deposit(segments)
            self._runner.probe_before_signing()
            return deposit.deposit(self._connection, self._runner, tokens, tag, files, progress)

    def find_deposit(self, segments: Segments, name: str | None = None) -> Artifact | None:
        """This key's earlier deposit of a prompt, which it tags as `name`. It reads and computes no state."""
        tag = None if name is None else Reference.parse_tag(name, self.registry.namespace)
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
        self, target: Target, /, name: str | None = None, *, progress: Progress | None = None
    ) -> Artifact:
        """Deposit a trusted artifact's tokens for this machine, by default under the same tag."""
        resolved = self._connection.resolve(target)[0]
        trusted = self._connection.check(resolved)
        if name is None and not files.is_archive(target):
            reference = Reference.parse(str(target), self.registry.namespace)
            name = None if reference.digest else f"{reference.namespace}/{reference.name}:{reference.tag}"
        sources = {source.name: source.digest for source in trusted.claim.sources}
        return self.deposit(self._prompt_of(resolved), name, sources=sources, progress=progress)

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
            resolved = self._connection.resolve_for(reference, self._runner.fingerprint, trusted=False)
            return replay.replay(self._connection, self._runner, resolved, old, cutoff, progress)

    def prefill(
        self,
        segments: Segments,
        *,
        context: Target | None = None,
        fresh: bool = False,
        progress: Progress | None = None,
    ) -> Prefill:
        """Run a prompt, grafting its longest trusted prefix.

        With `context`, a reference or an archive, the prompt is that artifact's and then `segments`, and
        a graft that fails is an error. With `fresh`, nothing is grafted.
        """
        started = time.perf_counter()
        with self._runner.working():
            run = self._run(segments, context, fresh, _SPARE_TOKENS, progress, started)
            return Prefill(**run.result._fields(), cache=run.context.release())

    def generate(
        self,
        segments: Segments | _Question,
        *,
        context: Target | None = None,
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
        started = time.perf_counter()
        sampling = decoding.Sampling(max_new_tokens, temperature, top_k, top_p, seed)
        stream = on_text and decoding.TextStream(prompt.require_tokenizer(self._tokenizer), on_text)
        reply: list[int] = []

        def decode() -> tuple[Result, str]:
            """In a frame of its own, which an out-of-memory error can clear to free the cache."""
            spare = min(max_new_tokens, 4 * _SPARE_TOKENS)
            run, engine = self._run(segments, context, fresh, spare, progress, started), self._runner.engine
            most = min(max_new_tokens, engine.context_length - run.result.grafted - run.result.computed + 1)
            for token in decoding.tokens(run.context, run.logits, sampling, engine.stop_tokens, most):
                reply.append(token)
                if stream:
                    stream.update(reply)
                if until and until(prompt.require_tokenizer(self._tokenizer).decode(reply)):
                    return run.result, "stop"
            return run.result, "stop" if len(reply) < most else "length"

        with self._runner.working():
            result, finish = decode()
        if stream:
            stream.update(reply, final=True)
        text = self._tokenizer.decode(reply) if self._tokenizer else ""
        return Generation(**result._fields(), text=text, tokens=reply, finish_reason=finish)

    def ask(self, question: str, context: Target, **options: Any) -> Generation:
        """`generate` a reply to a question after a deposited context: as a chat turn, unless that is raw."""
        if not isinstance(question, str) or not question.strip():
            raise InvalidInput("the question is empty")
        return self.generate(_Question(question), context=context, **options)

    def _looking_in(self, namespace: str) -> Self:
        """The same model, with its prefixes looked up in another namespace."""
        other = copy.copy(self)
        other._namespace = namespace
        return other

    def _prompt_of(self, resolved: ArtifactWithSource) -> Prompt:
        tokens = resolved.artifact.state.tokens
        ours = (self._tokenizer.digest, self._tokenizer.chat_digest) if self._tokenizer else ()
        if tokens.tokenizer and ours and tokens.tokenizer not in ours:
            raise FingerprintMismatch(
                f"{resolved.label} was made with another tokenizer or chat template, so its tokens are not "
                "what this model expects: deposit its source files again"
            )
        return Prompt(resolved.segments(), tokens.framing, tokens.tokenizer)

    def _after(self, start: Prompt, segments: Segments | _Question) -> Prompt:
        engine = self._runner.engine
        if isinstance(segments, _Question):
            tokenizer, text = prompt.require_tokenizer(self._tokenizer), segments.text
            segments = [chat.question(tokenizer, engine, start, text) if start.framing == "chat" else text]
        rest = prompt.tokenise(segments, self._tokenizer, engine, first=False)
        return Prompt([*start, *rest], start.framing, start.tokenizer)

    def _run(
        self,
        segments: Segments | _Question,
        target: Target | None,
        fresh: bool,
        spare: int,
        progress: Progress | None,
        started: float,
    ) -> _Run:
        runner, connection = self._runner, self._connection
        if not isinstance(runner, GraftingRunner):
            raise InvalidInput(
                "with vLLM a worker only deposits and replays: to graft, serve with kvgraft's connector"
            )
        if target is None:
            if isinstance(segments, _Question):
                raise InvalidInput("a question needs a context: name a reference or an archive")
            resolved, tokens = None, prompt.tokenise(segments, self._tokenizer, runner.engine)
        else:
            # A fresh run takes only the tokens, and any machine's will do.
            resolved = connection.resolve_for(target, runner.fingerprint, any_machine=fresh)
            tokens = self._after(self._prompt_of(resolved), segments)
        prompt.check(tokens, runner.engine)
        steps, context = runner.plan(tokens), runner.open(tokens.tokens + spare)
        if fresh:
            hit = graft.FRESH
        elif resolved:
            hit = graft.graft_named(runner, context, steps, resolved, progress)
        else:
            hit = graft.graft_prefix(connection, self._namespace, runner, context, steps, tokens, progress)
        computing = time.perf_counter()
        logits = decoding.first_logits(context, steps[hit.steps :], progress)
        result = Result(
            logits=logits.native,
            logits_sha256=logits.digest().hex,
            grafted=steps[hit.steps].start,
            computed=tokens.tokens - steps[hit.steps].start,
            artifact=hit.artifact,
            miss_reason=hit.miss_reason,
            seconds=time.perf_counter() - started,
        )
        runner.pace.observe(steps[hit.steps :], started + result.seconds - computing)
        if hit.source:
            hit.source.start_deferred_writes()
        return _Run(context, logits, result)
