"""vLLM as an engine that computes and exports. Grafts happen in the connector."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from kvgraft.errors import UnsupportedModel
from kvgraft.formats import codec
from kvgraft.formats.fingerprint import Value
from kvgraft_worker.base.engine import ArrayLogits, Origin, PendingChunk, ready_chunks
from kvgraft_worker.engines.vllm import checkpoint, identity


class VllmExporter:
    """vLLM cuts the steps itself, so the whole prompt runs first, and its steps are read afterwards."""

    def __init__(self, llm: Any, ranks: Sequence[identity.Rank], vocabulary: int) -> None:
        self._llm = llm
        self._ranks = range(len(ranks))
        self._places = [
            (number, group) for number, rank in enumerate(ranks) for group in range(len(rank.parts))
        ]
        """The rank of each part, and which of that rank's groups it is."""
        self._vocabulary = vocabulary
        self._step = -1

    def expect(self, steps: Sequence[Sequence[int]], wanted: Sequence[Sequence[bool]]) -> None:
        from vllm import SamplingParams

        by_rank = [
            [list(compress(parts, (owner == rank for owner, _ in self._places))) for parts in wanted]
            for rank in self._ranks
        ]
        self._llm.collective_rpc("kvgraft_expect", args=(by_rank,))
        prompt = {"prompt_token_ids": [token for step in steps for token in step]}
        sampling = SamplingParams(max_tokens=1, temperature=0, logprobs=-1, detokenize=False)
        [result] = self._llm.generate(prompt, sampling, use_tqdm=False)
        scores = result.outputs[0].logprobs[0]
        self._logits = np.array([scores[token].logprob for token in range(self._vocabulary)], np.float32)

    def advance(self, tokens: Sequence[int]) -> None:
        self._step += 1

    def run(self, tokens: Sequence[int]) -> ArrayLogits:
        """Return the logits that `expect` computed. vLLM gives them only for the last step."""
        self.advance(tokens)
        return ArrayLogits(self._logits)

    def export(self, part: int) -> list[PendingChunk]:
        rank, group = self._places[part]
        content = self._llm.collective_rpc("kvgraft_read", args=(rank, self._step, group))[rank]
        if content is None:
            raise UnsupportedModel(f"vLLM did not run step {self._step} of this model as one forward pass")
        return ready_chunks([codec.as_bytes(content)])


class VllmEngine:
    """A vLLM `LLM` that deposits and replays. `_ranks` has what each of its processes said of itself."""

    stop_tokens: Collection[int] = frozenset()
    context_limit = "vLLM's --max-model-len"

    def __init__(self, llm: Any) -> None:
        self.llm = llm
        config = llm.llm_engine.vllm_config
        self._ranks = []
        for reply in llm.collective_rpc("kvgraft_describe"):
            rank = msgspec.json.decode(reply, type=identity.Rank | str)
            if isinstance(rank, str):
                raise UnsupportedModel(rank)
            self._ranks.append(rank)
        self.layout = tuple(part for rank in self._ranks for part in rank.parts)
        model = config.model_config
        self.origin = Origin(checkpoint.public_name(model), checkpoint.revision(model))
        self.vocabulary: int = model.get_vocab_size()
        self.context_length: int = model.max_model_len - 1  # A request must have room to reply.
        # The last rank is in the stage that drafts.
        if longest_draft := llm.collective_rpc("kvgraft_longest_draft")[-1]:
            self.context_length = min(self.context_length, longest_draft)
            self.context_limit = "the context of vLLM's draft model"

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def changed(self, *, careful: bool) -> bool:
        return False  # Nobody else can reach its processes.

    def describe(self, *, thorough: bool = False) -> dict[str, Value]:
        return identity.combined(self._ranks)

    def open(self, capacity: int) -> VllmExporter:
        return VllmExporter(self.llm, self._ranks, self.vocabulary)
