"""The torch functions that are left to torch, since they round nothing."""

import torch

from kvgraft_worker.engines.portable.operators.table import torch_functions

_QUESTIONS = """
    shape dtype device ndim layout data requires_grad grad_fn is_cuda is_cpu is_meta is_nested is_sparse
    is_leaf is_mps nbytes itemsize _version size dim numel nelement stride storage_offset element_size
    is_contiguous is_floating_point is_complex is_inference item tolist numpy __len__ __bool__ __int__
    __float__ __index__ __hash__ __iter__ __contains__ __format__ __repr__
"""
_MOVES = """
    __getitem__ view view_as reshape reshape_as contiguous clone detach cpu transpose permute movedim moveaxis
    swapaxes t T mT squeeze unsqueeze squeeze_ unsqueeze_ transpose_ flatten unflatten expand expand_as
    broadcast_to broadcast_tensors repeat tile repeat_interleave cat concat concatenate stack hstack vstack
    split split_with_sizes tensor_split chunk unbind narrow select unfold as_strided roll flip tril triu tril_
    triu_ diag diagonal diag_embed gather take_along_dim index_select masked_select meshgrid zero_
    fill_ masked_fill masked_fill_ masked_scatter index_fill index_fill_
    atleast_1d atleast_2d view_as_real view_as_complex real imag requires_grad_
"""
_SIGNS_AND_WHOLE_NUMBERS = "neg __neg__ negative abs __abs__ sign floor ceil trunc"
_LOGIC = """
    any all nonzero argwhere count_nonzero one_hot isfinite isnan isinf isin equal logical_and logical_or
    logical_not logical_xor bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__ __invert__
    __iand__ __ior__ __ixor__ __rand__ __ror__ __lshift__ __rshift__ argmax argmin searchsorted bucketize
"""

EXACT = frozenset(
    {
        *torch_functions(" ".join((_QUESTIONS, _MOVES, _SIGNS_AND_WHOLE_NUMBERS, _LOGIC))),
        torch.device,
        torch.nn.init.constant_,
        torch._C._set_grad_enabled,  # noqa: SLF001 (`torch.no_grad` calls it)
    }
)
