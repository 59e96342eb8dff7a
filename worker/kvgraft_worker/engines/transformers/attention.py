"""A faster route to the same attention kernel, on the CPU.

With a mask, stock transformers copies each key and value head once for every query head that shares
it, and torch converts the mask again in every layer. After a graft those copies are most of the work.
This route skips both. It is compared with stock on the first use of each shape, and dropped for a shape
where one bit differs.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kvgraft_worker.engines.torch.tensors import flat_bytes

_NAME = "sdpa"
_LEFT_TO_STOCK = ("position_bias", "softcap", "dropout", "output_attentions")

_active: ContextVar["FastAttention | None"] = ContextVar("kvgraft_attention", default=None)
_users = 0
_lock = threading.Lock()


def _dispatch(*args: Any, **kwargs: Any) -> Any:
    # Other threads' models pass through untouched.
    fast = _active.get()
    return (fast.attend if fast else sdpa_attention_forward)(*args, **kwargs)


def is_stock() -> bool:
    return ALL_ATTENTION_FUNCTIONS[_NAME] in (sdpa_attention_forward, _dispatch)


class FastAttention:
    def __init__(self) -> None:
        self.agrees: dict[tuple[object, ...], bool] = {}
        self._masks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For one forward pass on this thread. Models look their attention up by name at every call."""
        global _users
        with _lock:
            if not _users:
                ALL_ATTENTION_FUNCTIONS[_NAME] = _dispatch
            _users += 1
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            self._masks.clear()
            with _lock:
                _users -= 1
                if not _users:
                    del ALL_ATTENTION_FUNCTIONS[_NAME]

    def _additive(self, mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if mask.dtype != torch.bool:
            return mask
        known = self._masks.get(id(mask))
        if known is None or known[1].dtype != dtype:
            # The mask itself is held too, so that its id cannot pass to another tensor.
            known = self._masks[id(mask)] = (
                mask,
                torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf),
            )
        return known[1]

    def attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        def stock() -> tuple[torch.Tensor, None]:
            return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)

        shape = (query.shape, key.shape[1], value.shape[3], query.dtype)
        unusual = args or any(torch.is_tensor(kwargs.get(n)) or kwargs.get(n) for n in _LEFT_TO_STOCK)
        if attention_mask is None or query.shape[2] == 1 or not query.is_cpu or unusual:
            return stock()
        if self.agrees.get(shape) is False:
            return stock()
        output = torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=self._additive(attention_mask, query.dtype),
            scale=kwargs.get("scaling"),
            enable_gqa=key.shape[1] != query.shape[1],
        )
        output = output.transpose(1, 2).contiguous()
        if shape not in self.agrees:
            expected = stock()
            self.agrees[shape] = flat_bytes(output).tobytes() == flat_bytes(expected[0]).tobytes()
            return expected
        return output, None
