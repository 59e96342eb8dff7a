"""Starting vLLM as `vllm serve --config` would, but on a pinned schedule."""

import argparse
import atexit
import io
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from kvgraft.base import text
from kvgraft.errors import InvalidInput, KvgraftError, UnsupportedModel
from kvgraft.formats.schedule import check_step
from kvgraft_worker.base import environment, hub
from kvgraft_worker.engines.vllm import groups, settings, version

_EXPORT = "kvgraft_worker.engines.vllm.export"


def _read(config: str | os.PathLike[str]) -> dict[str, Any]:
    import yaml

    try:
        found = yaml.safe_load(text.decode(text.read_file(Path(config)), str(config), compose=False))
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidInput(f"{config} is not valid YAML: {' '.join(str(error).split()):.300}") from None
    if not isinstance(found, dict) or not all(isinstance(name, str) for name in found):
        raise InvalidInput(f"{config} must map vLLM's flags to their values, as in `tensor-parallel-size: 2`")
    return found


def parse(config: str | os.PathLike[str] | None, model: str | None) -> argparse.Namespace:
    """Read a config file with vLLM's own parser. As in `vllm serve`, a named model wins over the file's."""
    given = _read(config) if config else {}
    given |= {"model": model} if model else {}
    if not given.get("model"):
        raise InvalidInput("vLLM needs a model: give --model, or `model:` in the file for --engine-config")
    # vLLM logs to standard output, where results go.
    environment.quieten_vllm()
    version.require_supported()
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())
    said = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(said):
        clean = Path(folder, "vllm.yaml")
        clean.write_text(json.dumps(given, default=str))
        try:
            # `vllm serve` reads the file with a parser that has no flags yet, and so ignores `flag: false`.
            flags = FlexibleArgumentParser().load_config_file(str(clean))
            arguments: argparse.Namespace = parser.parse_args(flags)
        except (SystemExit, ValueError) as error:
            cause = said.getvalue().rpartition("error: ")[2].strip() or error
            raise InvalidInput(f"vLLM does not accept {config or 'this model'}: {cause!s:.300}") from None
    return arguments


def step_of(arguments: argparse.Namespace, asked: int | None) -> int:
    """Return the step to deposit with.

    The file's connector may have a step of its own, and would find nothing of another.
    """
    extra = settings.given_options(arguments.kv_transfer_config)
    step = settings.ConnectorOptions.parse(extra).step
    if asked not in (None, step) and "step" in extra:
        raise InvalidInput(f"the step is {asked} here, and {step} in the file's kv-transfer-config")
    return check_step(step if asked is None else asked)


@contextmanager
def _results_kept_clean() -> Iterator[None]:
    """Keep what vLLM prints out of standard output.

    vLLM's processes inherit standard output, and their libraries print to it.
    """
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def start(arguments: argparse.Namespace, step: int) -> Any:
    """Start vLLM's `LLM` with a server's processes, since on a CPU they decide the thread count."""
    from vllm import LLM, EngineArgs
    from vllm.config import CompilationConfig, KVTransferConfig

    engine = EngineArgs.from_cli_args(arguments)
    pinned = {
        "max_num_batched_tokens": step,
        "max_num_scheduled_tokens": None,
        "max_num_seqs": 1,
        "enable_chunked_prefill": True,
        "long_prefill_token_threshold": 0,
        "enforce_eager": True,
        "compilation_config": CompilationConfig(),
        "enable_prefix_caching": False,
        "kv_offloading_size": None,
        "speculative_config": None,
        "data_parallel_size": 1,
        "data_parallel_size_local": None,
        "max_logprobs": -1,
        "logprobs_mode": "raw_logits",
        "disable_log_stats": True,
        "worker_extension_cls": f"{_EXPORT}.Extension",
        "kv_transfer_config": KVTransferConfig(
            kv_connector="ExportConnector",
            kv_connector_module_path=_EXPORT,
            kv_role="kv_consumer",
            kv_connector_extra_config={"step": step},
        ),
    }
    for name in pinned.keys() & vars(engine).keys():
        setattr(engine, name, pinned[name])
    with _results_kept_clean():
        # What can be refused here is, since vLLM's own processes can only print a traceback.
        with hub.as_storage_error(f"model {engine.model}"):
            config = engine.create_engine_config()
        settings.require_supported_config(config)
        # For recurrent layers, vLLM chooses the block size only once the model is loaded.
        known = config.cache_config.user_specified_block_size or config.device_config.device_type == "cpu"
        if known and not (config.model_config.is_hybrid or config.model_config.is_attention_free):
            groups.require_whole_blocks(step, config.cache_config.block_size)
        if flags := settings.unpinned(config, step):
            raise UnsupportedModel(
                f"vLLM cannot pin its schedule for this model: it overrides {' '.join(flags)}"
            )
        try:
            llm = LLM.from_engine_args(engine)
        except (RuntimeError, ValueError) as error:
            raise KvgraftError(f"vLLM did not start, and its log above says why: {error!s:.200}") from error
    # At exit, multiprocessing would wait for vLLM's processes before vLLM's own finalizer ends them.
    atexit.register(_stop, weakref.ref(llm.llm_engine.engine_core))
    return llm


def _stop(held: "weakref.ref[Any]") -> None:
    if core := held():
        core.shutdown()
