"""What a rank on a CPU must do before its first step, and vLLM does not."""

from importlib import import_module
from typing import Any

from vllm.distributed import get_pp_group

from kvgraft.base import background


def _start_numba_elsewhere() -> None:
    """Keep n-gram drafting from changing the thread count, and so the bits, after the fingerprint is made.

    Numba's first use sets its caller's OpenMP thread count to the number of cores.
    """
    background.start(import_module("numba").get_num_threads, "numba").result()


def _make_input_buffer(config: Any, runner: Any) -> None:
    """Make room for what the stage before sends. vLLM does in its warm-up, which eager mode skips."""
    if runner.intermediate_tensors is None:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=config.model_config.dtype, device=runner.device
        )


def finish(config: Any, worker: Any) -> None:
    if config.device_config.device_type != "cpu":
        return
    if config.speculative_config and config.speculative_config.method == "ngram":
        _start_numba_elsewhere()
    if not get_pp_group().is_first_rank:
        _make_input_buffer(config, worker.model_runner)
