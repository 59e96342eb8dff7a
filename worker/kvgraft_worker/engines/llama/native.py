"""llama.cpp's own objects, each freed with its last reference."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp

from kvgraft.errors import InvalidInput, KvgraftError, UnsupportedModel
from kvgraft_worker.engines.llama import releases

RELEASE = releases.supported(llama_cpp.__version__)
_ERROR_LEVEL = 4
_errors: deque[str] = deque(maxlen=4)


def _note(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


# llama.cpp logs hundreds of lines as it loads. Only its errors are kept, to explain a failure.
_listener = llama_cpp.llama_log_callback(_note)


def cause() -> str:
    """Return the first error that llama.cpp has logged since the last call."""
    first = _errors[0] if _errors else "it gave no reason"
    _errors.clear()
    return first[:300]


def forget_errors() -> None:
    _errors.clear()


def set_fields(structure: ctypes.Structure, **values: object) -> None:
    """Set fields of one of llama.cpp's structures, and refuse a field that it lacks.

    Plain assignment accepts any name. llama.cpp would then keep its default, under a fingerprint that names
    our setting.
    """
    fields = {name for name, *_ in structure._fields_}
    for name, value in values.items():
        if name not in fields:
            raise UnsupportedModel(
                f"{type(structure).__name__} has no field {name} in this build of llama-cpp-python "
                f"{llama_cpp.__version__}: reinstall that package from PyPI"
            )
        setattr(structure, name, value)


def set_flash_attention(parameters: ctypes.Structure, *, enabled: bool) -> None:
    """Turn flash attention on or off in a context's parameters, so that llama.cpp does not choose."""
    if not RELEASE.has_flash_attention_type:
        set_fields(parameters, flash_attn=enabled)
    elif enabled:
        set_fields(parameters, flash_attn_type=llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED)
    else:
        set_fields(parameters, flash_attn_type=llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED)


def uses_flash_attention(parameters: ctypes.Structure) -> bool:
    if RELEASE.has_flash_attention_type:
        return bool(parameters.flash_attn_type == llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED)
    return bool(parameters.flash_attn)


def _text(read: Callable[[Any, int], int]) -> str:
    buffer = ctypes.create_string_buffer(max(read(None, 0), 0) + 1)
    read(buffer, len(buffer))
    return buffer.value.decode(errors="replace")


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """Bind a function of ggml's, which llama-cpp-python does not."""
    library = llama_cpp.llama_cpp._lib  # noqa: SLF001 (its only handle on the library that it loaded)
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def build() -> str:
    with suppress(AttributeError):
        return " ".join(
            _function(name, ctypes.c_char_p)().decode() for name in ("ggml_version", "ggml_commit")
        )
    return "unknown"


def gpus() -> list[str]:
    with suppress(AttributeError):
        device = _function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
        kind = _function("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
        describe = _function("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)
        devices = map(device, range(_function("ggml_backend_dev_count", ctypes.c_size_t)()))
        graphics = (found for found in devices if kind(found) in RELEASE.gpu_kinds)
        return [describe(found).decode(errors="replace") for found in graphics]
    return []


class Model:
    """A `llama_model`, as `pointer`, with its file's `metadata` and a vocabulary of `size` tokens."""

    def __init__(self, path: Path, *, on_gpu: bool) -> None:
        llama_cpp.llama_log_set(_listener, None)
        llama_cpp.llama_backend_init()
        parameters = llama_cpp.llama_model_default_params()
        set_fields(parameters, n_gpu_layers=0x7FFFFFFF if on_gpu else 0)
        _errors.clear()
        self.pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.pointer:
            raise InvalidInput(f"llama.cpp cannot load {path}: {cause()}")
        weakref.finalize(self, llama_cpp.llama_model_free, self.pointer)
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.pointer)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self.vocabulary)
        key = llama_cpp.llama_model_meta_key_by_index
        value = llama_cpp.llama_model_meta_val_str_by_index
        self.metadata = {
            _text(partial(key, self.pointer, index)): _text(partial(value, self.pointer, index))
            for index in range(llama_cpp.llama_model_meta_count(self.pointer))
        }


class LlamaSession:
    """A `llama_context`, as `ctx`. The prompt is its sequence 0."""

    def __init__(self, model: Model, parameters: Any, capacity: int) -> None:
        _errors.clear()
        self.ctx = llama_cpp.llama_init_from_model(model.pointer, parameters)
        if not self.ctx:
            raise KvgraftError(f"llama.cpp cannot make a context of {parameters.n_ctx:,} tokens: {cause()}")
        self.model = model
        weakref.finalize(self, llama_cpp.llama_free, self.ctx)
        self.capacity = capacity
        self.memory = llama_cpp.llama_get_memory(self.ctx)
        if not self.memory:
            architecture = model.metadata["general.architecture"]
            raise UnsupportedModel(f"{architecture} cannot be grafted: llama.cpp keeps no cache for it")
