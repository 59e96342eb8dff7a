"""The cache of a portable pass: its rows are rounded to the weights' dtype, and must be finite."""

from collections import defaultdict
from typing import Any

import torch

from kvgraft.errors import UnsupportedModel
from kvgraft_worker.engines.torch import internals
from kvgraft_worker.engines.transformers.cache import Pair, RecordingCache
from kvgraft_worker.engines.transformers.layers import snapshot_state


class RoundingCache(RecordingCache):
    """A cache that rounds new keys and values, to nearest even, while `rounds_to` is set."""

    rounds_to: torch.dtype | None = None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Pair:
        if self.rounds_to is None or key_states is None or value_states is None:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        with internals.torchs_own_functions():
            keys = key_states.to(self.rounds_to)
            values = value_states.to(self.rounds_to)
            return super().update(keys, values, layer_idx, *args, **kwargs)

    def require_finite(self) -> None:
        """Raise if the last pass left a NaN or an infinity. Processors give different NaNs."""
        tensors = [tensor for _, pair in self.recorded or () for tensor in pair if tensor is not None]
        for layer in self.layers:
            tensors += [*snapshot_state(layer).values(), *getattr(layer, "compressed_states", {}).values()]
        alike = defaultdict(list)
        for tensor in tensors:
            if tensor.numel():
                alike[tensor.device, tensor.dtype].append(tensor.reshape(-1))
        for flat in alike.values():
            if not torch.stack(torch.cat(flat).aminmax()).isfinite().all():
                raise UnsupportedModel(
                    "the model's state is NaN or infinite, which is not portable: if it overflows float16, "
                    "use bfloat16"
                )
