"""vLLM 0.32's CPU kernels, called as vLLM 0.36 calls its own. `vllm_releases.py` copies this into an overlay.

The newer kernels can also save recurrent state in the middle of a pass. These cannot, and fail if asked to.
"""

from typing import Any

import torch


def mamba_chunk_scan_fwd_cpu(*arguments: Any) -> None:
    *older, chunk_states, _chunk_ends = arguments
    assert chunk_states is None, "vLLM 0.32's kernel cannot save the state after each chunk"
    torch.ops._C.mamba_chunk_scan_fwd_cpu(*older)


def chunk_gated_delta_rule_cpu(*arguments: Any) -> Any:
    *older, checkpoint_offsets, _checkpoint_slots = arguments
    assert checkpoint_offsets is None, "vLLM 0.32's kernel cannot save a checkpoint"
    return torch.ops._C.chunk_gated_delta_rule_cpu(*older)
