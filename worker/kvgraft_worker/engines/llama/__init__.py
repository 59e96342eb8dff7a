"""The llama.cpp engine. Only this file and `releases` can be imported without llama-cpp-python."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from kvgraft.base import files
from kvgraft.errors import InvalidInput, KvgraftError, NotFound, UnsupportedModel
from kvgraft_worker.base import hardware
from kvgraft_worker.base.engine import GraftingEngine
from kvgraft_worker.base.prompt import Tokenizer
from kvgraft_worker.engines.llama import releases

_MAGIC = b"GGUF"


def is_gguf(model: str) -> bool:
    """Tell whether a model is a GGUF file, by its name or, if it is stored under a hash, its first bytes."""
    path = files.expanded(model)
    if not os.path.isfile(path):  # noqa: PTH113
        return path.suffix.lower() == ".gguf" and not os.path.isdir(path)  # noqa: PTH112
    return path.suffix.lower() == ".gguf" or _starts_as_gguf(path)


def _starts_as_gguf(path: Path) -> bool:
    with files.as_storage_error(f"read {path}"), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


@dataclass(frozen=True, slots=True)
class LlamaRequest:
    """A model to load, and how."""

    path: Path
    device: str | None
    threads: int | None
    flash_attention: bool
    step: int

    @classmethod
    def of(cls, model: Any, device: str | None, threads: int | None, flash: bool | None, step: int) -> Self:
        if hasattr(model, "context_params"):
            _require_installed()
            from kvgraft_worker.engines.llama.native import uses_flash_attention

            given = model.context_params
            if model.lora_path or model.kv_overrides or given.rope_freq_base or given.rope_freq_scale:
                raise UnsupportedModel(
                    "a Llama with a LoRA adapter, overrides or its own RoPE cannot be grafted"
                )
            device = device or (None if model.model_params.n_gpu_layers else "cpu")
            threads = threads or model.n_threads
            flash = uses_flash_attention(given) if flash is None else flash
            model = model.model_path
        if not isinstance(model, str | os.PathLike):
            raise InvalidInput(f"expected a GGUF file or a llama_cpp.Llama, not a {type(model).__name__}")
        path = files.expanded(model)
        if not os.path.isfile(path):  # noqa: PTH113
            raise NotFound(f"there is no file {model}")
        if not _starts_as_gguf(path):
            raise InvalidInput(f"{model} is not a GGUF file: it may be a Git LFS pointer, or an error page")
        if device not in (None, "cpu", "gpu"):
            raise InvalidInput(f"llama.cpp's device is cpu or gpu, not {device!r}")
        if threads is not None:
            hardware.check_threads(threads)
        return cls(path, device, threads, bool(flash), step)


def _require_installed() -> None:
    if not find_spec("llama_cpp"):
        raise KvgraftError(
            "a GGUF model needs llama-cpp-python: in a clone of kvgraft, run pip install '.[llamacpp]'"
        )
    import llama_cpp

    releases.supported(llama_cpp.__version__)


def load_tokenizer(model: str) -> Tokenizer:
    path = LlamaRequest.of(model, device=None, threads=None, flash=None, step=1).path
    _require_installed()
    from kvgraft_worker.engines.llama.native import Model
    from kvgraft_worker.engines.llama.tokenizer import LlamaTokenizer

    return LlamaTokenizer(Model(path, on_gpu=False))


def load(request: LlamaRequest, known: Path) -> tuple[GraftingEngine, Tokenizer]:
    """Load a GGUF model and its tokenizer. `known` is a folder in which to remember weights' digests."""
    _require_installed()
    from kvgraft_worker.engines.llama.engine import LlamaEngine
    from kvgraft_worker.engines.llama.tokenizer import LlamaTokenizer

    engine = LlamaEngine(request, known)
    return engine, LlamaTokenizer(engine.model)
