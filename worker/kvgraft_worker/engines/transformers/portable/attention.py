"""The attention kernel, as an attention implementation of transformers'.

It needs no mask tensor. transformers' own mask function is asked once a pass which keys each query sees,
and the answer is kept as a `Band`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from kvgraft_worker.engines.portable.kernels import Kernels, NotPortable, Visibility
from kvgraft_worker.engines.torch import internals

NAME = "kvgraft_portable"
KERNELS = "kvgraft_kernels"
"""The attribute under which each module of a twin holds the kernels."""

# Models pass these to any attention. The band already has what they say, or they are not about attention.
_UNREAD = {"sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


@dataclass(frozen=True, slots=True)
class Band:
    """A mask in which each query sees a run of keys that ends at its own."""

    queries: int
    keys: int
    visibility: Visibility

    def __getitem__(self, index: tuple[slice, ...]) -> "Band":
        """Keep the last queries alone, as Gemma 4 does for the layers that share another's keys."""
        batch, heads, queries, keys = index
        kept = range(self.queries)[queries]
        if not (batch == heads == keys == slice(None) and kept.stop == self.queries and kept.step == 1):
            raise NotPortable("attention with a part of a mask")
        first = self.visibility.first_visible
        visibility = Visibility(self.visibility.position, None if first is None else first[queries])
        return Band(len(kept), self.keys, visibility)


def _band(
    q_length: int, kv_length: int, q_offset: int, kv_offset: int, mask_function: Any, **others: Any
) -> Band:
    if q_offset + q_length != kv_offset + kv_length:
        raise NotPortable("attention whose last key is not its last query's")
    if mask_function is masking_utils.causal_mask_function and others.get("attention_mask") is None:
        return Band(q_length, kv_length, Visibility(kv_offset))
    with internals.torchs_own_functions():
        others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        mask = masking_utils.sdpa_mask(
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            **others,
        )
        assert mask is not None
        seen = mask[0, 0]
        keys = torch.arange(kv_length, device=seen.device)
        own = keys[kv_length - q_length :]
        first = own + 1 - seen.sum(-1)
        if (first > own).any() or not torch.equal(seen, (keys >= first[:, None]) & (keys <= own[:, None])):
            raise NotPortable("attention whose mask is not causal or a window")
    return Band(q_length, kv_length, Visibility(kv_offset, first))


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    with internals.torchs_own_functions():
        for name in others.keys() - _UNREAD:
            if isinstance(others[name], Tensor) or others[name]:
                raise NotPortable(f"attention with {name}")
        band = attention_mask
        if not isinstance(band, Band):
            raise NotPortable("attention with a mask of the model's own")
        if len(query) != 1 or query.shape[2] != band.queries or key.shape[2] != band.keys:
            raise NotPortable("attention whose mask has another shape")
        kernels: Kernels = getattr(module, KERNELS)
        scale = query.shape[3] ** -0.5 if scaling is None else scaling
        output = kernels.attention(query[0], key[0], value[0], band.visibility, scale, softcap or 0.0, s_aux)
        return output[None], None


def register() -> None:
    """Make `NAME` an attention implementation. Only a config that names it is affected."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _band)
