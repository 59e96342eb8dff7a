"""Stock transformers on a worker's model, to measure and check against."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import DynamicCache

from kvgraft_worker.engines.torch.tensors import TorchLogits
from kvgraft_worker.engines.transformers.cache import argument_name


def forward(model: Any, passes: Iterable[Sequence[int]], cache: Any = None) -> tuple[TorchLogits, int, Any]:
    """A forward pass for each run of tokens. Returns the last logits, their best token, and the cache."""
    cache = DynamicCache(config=model.config) if cache is None else cache
    given = {str(argument_name(model)): cache}
    with torch.no_grad():
        for tokens in passes:
            ids = torch.tensor([tokens], device=model.device)
            logits = model(input_ids=ids, **given, use_cache=True, logits_to_keep=1).logits[0, -1]
    return TorchLogits(logits), int(logits.argmax()), cache


def steps(segments: Iterable[Sequence[int]], step: int) -> list[Sequence[int]]:
    return [segment[at : at + step] for segment in segments for at in range(0, len(segment), step)]
