"""The worker for vLLM, in which a prompt is one segment and only whole steps are stored."""

import os
from collections.abc import Sequence
from typing import Any, Self

import kvgraft
from kvgraft import schedule
from kvgraft.errors import InvalidInput
from kvgraft.fingerprint import Fingerprint
from kvgraft.schedule import Step
from kvgraft_worker.base import prompt
from kvgraft_worker.base.prompt import Message, Prompt, Segments
from kvgraft_worker.core import canary, chat
from kvgraft_worker.core.machine import Machine
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from kvgraft_worker.engines.vllm import launch
from kvgraft_worker.engines.vllm.engine import VllmEngine, refuse_to_graft
from kvgraft_worker.engines.vllm.rendering import Renderer
from kvgraft_worker.worker import Worker


class _Machine(Machine):
    grafts = False

    def _measure(self, *, thorough: bool) -> None:
        # A server cannot run the probe, so it is matched on the declared fields.
        self.fingerprint = Fingerprint(self.engine.describe() | {"step": self._step})
        self.attested_canary = canary.of_whole_steps(self.engine, self._step)
        self._stock = self._current = True

    def plan(self, prompt: Prompt) -> list[Step]:
        tokens = [token for segment in prompt for token in segment]
        if len(tokens) < self._step:
            raise InvalidInput(
                f"with vLLM only whole steps of {self._step:,} tokens are stored, not {len(tokens):,}"
            )
        return schedule.plan(
            self.fingerprint.digest, [tokens[: -(len(tokens) % self._step) or None]], self._step
        )


class VllmWorker(Worker):
    _machine_type = _Machine
    _renderer: Renderer

    @classmethod
    def start(
        cls,
        config: str | os.PathLike[str] | None,
        model: str | None,
        registry: kvgraft.Registry,
        step: int | None,
    ) -> Self:
        arguments = launch.parse(config, model)
        step = launch.step_of(arguments, step)
        llm = launch.start(arguments, step)
        native = None if arguments.skip_tokenizer_init else llm.get_tokenizer()
        tokenizer = TransformersTokenizer(native) if hasattr(native, "added_tokens_decoder") else None
        worker = cls(VllmEngine(llm), tokenizer, registry, step)
        worker._renderer = Renderer(llm, arguments)
        return worker

    def chat(
        self, messages: Sequence[Message], tools: Sequence[Message] | None = None, **fields: Any
    ) -> Prompt:
        for message in chat.normalised(messages):
            prompt.check_text(message["content"], self._machine.engine)
        digest = self._tokenizer.digest if self._tokenizer else None
        return Prompt([self._renderer.tokens(messages, tools, fields)], "chat", digest)

    def _to_deposit(self, segments: Segments) -> Prompt:
        # A server tokenises a completion's text in one piece.
        if isinstance(segments, list | tuple) and all(isinstance(segment, str) for segment in segments):
            segments = ["".join(map(str, segments))]
        given = super()._to_deposit(segments)
        return Prompt([[token for segment in given for token in segment]], given.framing, given.tokenizer)

    _run = refuse_to_graft
