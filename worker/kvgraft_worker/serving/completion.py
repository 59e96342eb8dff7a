"""Running one request on the model, as a run of events."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import msgspec
import numpy as np

from kvgraft.base import files
from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import Reference
from kvgraft_worker.base import prompt
from kvgraft_worker.base.engine import Logits
from kvgraft_worker.base.prompt import Message, Segments
from kvgraft_worker.base.results import Departure, Result
from kvgraft_worker.core import decoding, departure
from kvgraft_worker.core.chat.prompts import Chat
from kvgraft_worker.core.chat.template import Template
from kvgraft_worker.core.learning.learner import Learner
from kvgraft_worker.core.prefill import Run
from kvgraft_worker.core.replies import reader
from kvgraft_worker.core.replies.splitting import Piece
from kvgraft_worker.core.replies.text import Detokenizer, StopStrings
from kvgraft_worker.core.replies.tool_calls import Call, Syntax
from kvgraft_worker.serving.errors import CONTEXT, ApiError
from kvgraft_worker.serving.from_library import Lookup, ServedLibrary
from kvgraft_worker.serving.requests import ChatRequest, TextRequest
from kvgraft_worker.worker import Worker

_TEXT_LENGTH = 16
"""OpenAI's default for /v1/completions."""
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True, slots=True)
class Began:
    result: Result | None
    """None if the library has answered, and the model does not run."""
    departure: Departure | None
    warnings: Sequence[str]
    library: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Scores:
    """Log-probabilities before any sampling: the chosen token's, and the likeliest tokens'."""

    chosen: tuple[str, float]
    top: list[tuple[str, float]]


@dataclass(frozen=True, slots=True)
class Delta:
    content: str
    reasoning: str
    scores: list[Scores] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Ended:
    reason: str
    tokens: int
    calls: Sequence[Call]


Event: TypeAlias = Began | Delta | Ended


class _PlainReader:
    calls: Sequence[Call] = ()
    held_spaces = ""

    def __init__(self, text: Detokenizer) -> None:
        self._text = text

    def add(self, token: int) -> list[Piece]:
        return [("content", self._text.add(token))]

    def finish(self) -> list[Piece]:
        return [("content", self._text.finish())]


class ServedModel:
    def __init__(
        self, worker: Worker, learner: Learner | None = None, library: ServedLibrary | None = None
    ) -> None:
        self._library = library
        self._worker, self._runner, self._learner = worker, worker._runner, learner
        self._tokenizer = prompt.require_tokenizer(worker._tokenizer)
        self._spelling = Detokenizer(self._tokenizer, joined=True)

    @property
    def context_length(self) -> int:
        return self._runner.engine.context_length

    def preload(self, reference: str) -> None:
        if files.is_archive(reference):
            raise InvalidInput(f"--preload takes a reference: run `kvgraft publish {reference}` first")
        for _ in range(3):  # Memory takes state in on its second use, and the first call skips the last step.
            self._worker.prefill([], context=reference)

    def complete(self, request: ChatRequest | TextRequest, check: Callable[[], None]) -> Iterator[Event]:
        """`check` is called between forward passes, and raises if the reply is no longer wanted."""
        started, engine, context = time.perf_counter(), self._runner.engine, self._context(request)
        is_text = isinstance(request, TextRequest)
        sampling = request.sampling(engine.vocabulary, _TEXT_LENGTH if is_text else engine.context_length)
        found = self._look_up(request)
        if found and found.answer is not None:
            yield from (Began(None, None, (), found.facts), Delta(found.answer, ""), Ended("stop", 0, ()))
            return
        if found and found.messages and isinstance(request, ChatRequest):
            request = msgspec.structs.replace(request, messages=found.messages)
        segments, warnings = (
            ([request.segment], []) if isinstance(request, TextRequest) else self._chat(request)
        )
        with self._runner.working():
            run = self._worker._run(
                segments,
                context,
                bool(request.kvgraft.fresh),
                sampling.max_new_tokens,
                lambda *_: check(),
                started,
                watch=False,
            )
            if self._learner and context is None and not request.kvgraft.fresh:
                self._learner.see(self._runner.fingerprint, engine.layout, run.prompt.segments)
            departed = self._departure(run) if request.kvgraft.explain else None
            yield Began(run.result, departed, warnings, found.facts if found else None)
            yield from self._reply(request, run, sampling, check)

    def _look_up(self, request: ChatRequest | TextRequest) -> Lookup | None:
        if self._library and isinstance(request, ChatRequest):
            return self._library.look_up(request)
        if request.kvgraft.library or request.kvgraft.verified_only:
            raise ApiError(400, "only chats use a library, on a server with --library", "kvgraft.library")
        return None

    def _context(self, request: ChatRequest | TextRequest) -> str | None:
        """Never a file: a caller must not be able to read the server's."""
        if (given := request.kvgraft.context) is None:
            return None
        try:
            Reference.parse(given, self._worker.registry.namespace)
            if files.is_archive(given):
                raise InvalidInput("it names an archive")
        except InvalidInput as error:
            raise ApiError(400, f"{CONTEXT} must be a reference: {error}", CONTEXT) from None
        return given

    def _chat(self, request: ChatRequest) -> tuple[Segments | Chat, list[str]]:
        template = Template(self._tokenizer)
        if request.reasoning_effort is not None and not template.reads("reasoning_effort"):
            raise ApiError(400, "this model's chat template has no reasoning_effort", "reasoning_effort")
        fields = {
            "chat_template_kwargs": request.chat_template_kwargs,
            "reasoning_effort": request.reasoning_effort,
        }
        messages = [self._with_reasoning_named(message) for message in request.messages]
        tools = request.tools if request.tool_choice == "auto" else None
        chat = Chat(self._tokenizer, self._runner.engine, messages, tools, fields)
        rendered = chat if request.kvgraft.context is not None else chat.prompt(reply=True)
        omissions = chat.left_out(reply=True)
        if omissions and omissions[0].whole:
            raise omissions[0]
        if tools and not (self._syntax or self._tokenizer.response_parser("", None)):
            raise ApiError(400, "tools cannot be used: kvgraft cannot read this model's tool calls", "tools")
        return rendered, list(map(str, omissions))

    @cached_property
    def _syntax(self) -> Syntax | None:
        return reader.call_syntax(self._tokenizer)

    @cached_property
    def _reasoning_field(self) -> str:
        source = self._tokenizer.template
        spellings = ((name, f) for name in _REASONING for f in (f".{name}", f"'{name}'", f'"{name}"'))
        return next((name for name, spelling in spellings if spelling in source), _REASONING[0])

    def _with_reasoning_named(self, message: Message) -> Message:
        """Clients send `reasoning_content` back as they got it, and the template may have another name."""
        given = message.get("reasoning_content") or message.get("reasoning")
        # gpt-oss's template rejects a call that has both reasoning and content.
        crowded = self._reasoning_field == "thinking" and message.get("tool_calls") and message.get("content")
        return {self._reasoning_field: given, **message} if given and not crowded else message

    def _departure(self, run: Run) -> Departure | None:
        if run.result.artifact is None:
            return None
        worker = self._worker
        return departure.find(
            worker._connection, worker._namespace, self._runner, self._tokenizer, run.prompt
        )

    def _reply(
        self,
        request: ChatRequest | TextRequest,
        run: Run,
        sampling: decoding.Sampling,
        check: Callable[[], None],
    ) -> Iterator[Event]:
        engine, stops, count = self._runner.engine, StopStrings(request.stops), 0
        reading: reader.ReplyReader | _PlainReader
        if isinstance(request, TextRequest):
            reading, top = _PlainReader(Detokenizer(self._tokenizer, joined=True)), request.logprobs
        else:
            tools = request.tools if request.tool_choice == "auto" else None
            reading = reader.ReplyReader(self._tokenizer, run.prompt, tools, self._syntax if tools else None)
            top = request.top_logprobs if request.logprobs else None

        def delta(pieces: Sequence[Piece], scores: list[Scores]) -> Delta:
            content, reasoning = (
                "".join(t for f, t in pieces if f == name) for name in ("content", "reasoning")
            )
            return Delta(stops.add(content), reasoning, scores)

        most = decoding.room(engine, run.prompt, sampling)
        for token, logits in decoding.tokens(run.context, run.logits, sampling, engine.stop_tokens, most):
            count += 1
            yield delta(reading.add(token), [] if top is None else [self._scores(token, logits, top)])
            # The reader holds trailing spaces back, and a stop string may end in them.
            if stops.stopped or stops.would_stop(reading.held_spaces):
                break
            check()
        last = delta(reading.finish(), [])
        yield Delta(last.content + stops.held, last.reasoning)
        calls = reading.calls[: None if getattr(request, "parallel_tool_calls", True) else 1]
        reason = "tool_calls" if calls else "stop" if stops.stopped or count < most else "length"
        yield Ended(reason, count, calls)

    def _scores(self, token: int, logits: Logits, top: int) -> Scores:
        values: Any = logits.floats().astype(np.float64)
        values -= values.max()
        values = np.maximum(values - np.log(np.exp(values).sum()), -9999)  # JSON has no infinity.
        best = np.flatnonzero(values >= np.partition(values, -top)[-top]) if top else ()

        def named(number: int) -> tuple[str, float]:
            return self._tokenizer.hidden.get(number) or self._spelling.text_of([number]), float(
                values[number]
            )

        return Scores(
            named(token), [named(n) for n in sorted(map(int, best), key=lambda n: -values[n])[:top]]
        )
