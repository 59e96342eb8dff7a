"""A faster route to the same attention kernel.

With a mask, stock transformers copies each key and value head once for every query head that shares
it, and torch converts the mask again in every layer. After a graft those copies are most of the work.
This route skips both. It is taken only where torch picks the kernel that it picks for stock. It is compared
with stock on the first use of each shape, and dropped for a shape where one bit differs.

The mask itself stays. Without it CUDA picks another kernel, and no sample could prove their bits equal.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_NAME = "sdpa"
_MOST_SHAPES = 100_000
_LEFT_TO_STOCK = ("position_bias", "softcap", "dropout", "output_attentions")

_active: ContextVar["FastAttention | None"] = ContextVar("kvgraft_attention", default=None)
_users = 0
_lock = threading.Lock()


def _dispatch(*args: Any, **kwargs: Any) -> Any:
    # Other threads' models pass through untouched.
    fast = _active.get()
    return (fast.attend if fast else sdpa_attention_forward)(*args, **kwargs)


def without_our_route(found: object) -> object:
    """What runs for a registered function, whether or not another thread has our route installed."""
    return sdpa_attention_forward if found is _dispatch else found


def function(name: str) -> object:
    return without_our_route(ALL_ATTENTION_FUNCTIONS.get(name))


def is_stock() -> bool:
    return function(_NAME) is sdpa_attention_forward


Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Route = Callable[[Inputs], tuple[Inputs, bool]]
"""Arranges the query, keys and values without copying heads, and says whether torch is to share them."""


def _grouped(inputs: Inputs) -> tuple[Inputs, bool]:
    return inputs, inputs[0].shape[1] != inputs[1].shape[1]


def _as_batch(inputs: Inputs) -> tuple[Inputs, bool]:
    """Make each key head a batch, repeated by a stride of 0, for kernels that cannot share heads."""
    query = inputs[0][0].unflatten(0, (inputs[1].shape[1], -1))
    key, value = (tensor[0, :, None].expand(-1, query.shape[1], -1, -1) for tensor in inputs[1:])
    return (query, key, value), False


ROUTES: tuple[Route, ...] = (_grouped, _as_batch)


def _attend(route: Route, inputs: Inputs, mask: torch.Tensor, scale: float | None) -> torch.Tensor:
    arranged, shared = route(inputs)
    output = torch.nn.functional.scaled_dot_product_attention(*arranged, mask, scale=scale, enable_gqa=shared)
    return output.flatten(0, 1)[None].transpose(1, 2).contiguous()


def _kernel(inputs: Inputs, shared: bool, mask: torch.Tensor, scale: float | None) -> int:
    """Return the number of the kernel that torch would pick. It has no public way to ask."""
    return torch._fused_sdp_choice(*inputs, mask, scale=scale, enable_gqa=shared)  # noqa: SLF001


def _agreeing_route(
    inputs: Inputs, masks: tuple[torch.Tensor, torch.Tensor], scale: float | None, expected: torch.Tensor
) -> Route | None:
    """Find a route with stock's kernel and stock's bits, if any. `masks` are stock's and ours."""
    query, key, value = inputs
    copies = query.shape[1] // key.shape[1]
    stock = _kernel((query, repeat_kv(key, copies), repeat_kv(value, copies)), False, masks[0], scale)
    for route in ROUTES:
        try:
            if _kernel(*route(inputs), masks[1], scale) == stock:
                output = _attend(route, inputs, masks[1], scale)
                if torch.equal(output.view(torch.uint8), expected.view(torch.uint8)):
                    return route
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # A kernel may refuse these strides only when it runs.
            continue
    return None


class FastAttention:
    """One model's attention on the faster route.

    `routes` has the route that was proved for each shape, or None where stock must run. `_masks` has the
    current forward pass's converted masks, by the id of the original.
    """

    def __init__(self) -> None:
        self.routes: dict[tuple[object, ...], Route | None] = {}
        self._masks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Use this attention for one forward pass on this thread. Models look theirs up at every call."""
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
            known = (mask, torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf))
            self._masks[id(mask)] = known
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

        unusual = args or any(torch.is_tensor(kwargs.get(n)) or kwargs.get(n) for n in _LEFT_TO_STOCK)
        if attention_mask is None or query.shape[2] == 1 or not (query.is_cpu or query.is_cuda) or unusual:
            return stock()
        # On a GPU, how a kernel divides its work also depends on the number of keys, and on their strides.
        keys = key.shape[1] if query.is_cpu else (key.shape, key.stride(), key.device)
        shape = (query.shape, keys, value.shape[3], query.dtype)
        inputs = (query, key, value)
        scale = kwargs.get("scaling")
        if route := self.routes.get(shape):
            return _attend(route, inputs, self._additive(attention_mask, query.dtype), scale), None
        expected = stock()
        if shape not in self.routes:
            if len(self.routes) == _MOST_SHAPES:
                self.routes.clear()
            masks = attention_mask, self._additive(attention_mask, query.dtype)
            self.routes[shape] = _agreeing_route(inputs, masks, scale, expected[0])
        return expected
