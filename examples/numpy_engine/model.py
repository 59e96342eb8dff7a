"""A tiny causal transformer with seeded random weights. It knows nothing of kvgraft."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.float32]

VOCABULARY = 320
POSITIONS = 1024
LAYERS = 2
HEADS = 2
HEAD_SIZE = 16
WIDTH = HEADS * HEAD_SIZE


class Cache:
    """Keys and values, indexed by layer, keys or values, head, position and channel."""

    def __init__(self) -> None:
        # Room for every position: the strides never change, and a long reply needs no growth.
        self.state: Floats = np.zeros((LAYERS, 2, HEADS, POSITIONS, HEAD_SIZE), np.float32)
        self.length = 0


def _normalized(x: Floats) -> Floats:
    scale: Floats = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return x / scale


class Model:
    """The transformer. Its `weights` come from a seed, and are read-only."""

    def __init__(self, seed: int = 0) -> None:
        random = np.random.default_rng(seed)
        shapes = {
            "tokens": (VOCABULARY, WIDTH),
            "positions": (POSITIONS, WIDTH),
            "attention": (LAYERS, 4, WIDTH, WIDTH),
            "feed_forward": (LAYERS, 2, WIDTH, WIDTH),
            "head": (WIDTH, VOCABULARY),
        }
        self.weights = {n: random.standard_normal(s, np.float32) * WIDTH**-0.5 for n, s in shapes.items()}
        for weight in self.weights.values():
            weight.flags.writeable = False

    def step(self, cache: Cache, tokens: Sequence[int]) -> Floats:
        """Append `tokens` to `cache`, and return the last position's logits."""
        start = cache.length
        end = start + len(tokens)
        if end > POSITIONS:
            raise ValueError(f"the model has only {POSITIONS} positions")
        x = self.weights["tokens"][list(tokens)] + self.weights["positions"][start:end]
        future = np.arange(end) > np.arange(start, end)[:, None]
        for layer, (keys, values) in enumerate(cache.state):
            attention = self.weights["attention"][layer]
            up, down = self.weights["feed_forward"][layer]
            projected = (_normalized(x) @ attention[:3]).reshape(3, -1, HEADS, HEAD_SIZE).swapaxes(1, 2)
            queries, keys[:, start:end], values[:, start:end] = projected
            scores = queries @ keys[:, :end].swapaxes(1, 2) * HEAD_SIZE**-0.5
            scores[:, future] = -np.inf
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = shares / shares.sum(-1, keepdims=True) @ values[:, :end]
            x = x + mixed.swapaxes(0, 1).reshape(-1, WIDTH) @ attention[3]
            x = x + np.maximum(_normalized(x) @ up, 0) @ down
        cache.length = end
        logits: Floats = _normalized(x[-1]) @ self.weights["head"]
        return logits
