"""A GGUF model as an engine."""

import os
import platform
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import llama_cpp
import psutil

from kvgraft.base import files
from kvgraft.errors import InvalidInput, UnsupportedModel
from kvgraft.formats.fingerprint import Value
from kvgraft_worker.base import digests, environment, hardware
from kvgraft_worker.base.engine import Origin
from kvgraft_worker.base.ring import Ring
from kvgraft_worker.engines.llama import LlamaRequest, native
from kvgraft_worker.engines.llama.context import LlamaContext
from kvgraft_worker.engines.llama.recurrent import HybridContext, RecurrentContext
from kvgraft_worker.engines.llama.windowed import WindowedContext

_SPLIT = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")
_RECURRENT = re.compile(r"\.(ssm|shortconv|wkv)\.")
# Sparse attention picks its tokens with an indexer, whose cache llama.cpp lays out in ways of its own.
_INDEXER = re.compile(r"\.attention\.indexer\.")
_RANDOM_ROUTING = "LLAMA_MOE_RANDOM_ROUTING"
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
"""A GGUF file's names for the settings of generation_config.json."""
# llama.cpp attends over a padded number of cells, and over fewer if the cache ends sooner.
_PADDING = 256


def _files(path: Path) -> list[Path]:
    found = _SPLIT.fullmatch(path.name)
    if not found:
        return [path]
    return [path.with_name(f"{found[1]}-{n:05}-of-{found[2]}.gguf") for n in range(1, int(found[2]) + 1)]


def _default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(psutil.cpu_count(logical=False) or usable, usable)


def _variable_fields() -> dict[str, str]:
    """Return a fingerprint field for each variable that is set and chooses llama.cpp's kernels."""
    pattern = re.compile("|".join(native.RELEASE.arithmetic_variables))
    names = environment.names_matching(pattern)
    # llama.cpp takes an empty value as a setting too.
    return {f"env.{name}": "" for name in names} | environment.fingerprint_fields(names)


def _refuse_random_routing() -> None:
    values = environment.fingerprint_fields([_RANDOM_ROUTING]).values()
    if native.RELEASE.can_route_at_random and any(value != "0" for value in values):
        raise InvalidInput(f"{_RANDOM_ROUTING} makes llama.cpp choose experts at random: unset it")


def _is_hybrid(model: native.Model) -> bool:
    """Tell whether a model that is not purely recurrent has recurrent layers."""
    if native.RELEASE.reports_hybrids:
        return bool(llama_cpp.llama_model_is_hybrid(model.pointer))
    return any(map(_RECURRENT.search, model.metadata))


def _context_type(model: native.Model, name: str) -> type[LlamaContext]:
    """Choose the context class for the kind of cache that llama.cpp gives the model."""
    windowed = llama_cpp.llama_model_n_swa(model.pointer)
    if (
        llama_cpp.llama_model_has_encoder(model.pointer)
        or llama_cpp.llama_model_is_diffusion(model.pointer)
        or model.metadata.get(f"{name}.attention.causal") == "false"
    ):
        cause = "is not a causal language model"
    elif any(map(_INDEXER.search, model.metadata)):
        cause = "has sparse attention with an indexer"
    elif llama_cpp.llama_model_is_recurrent(model.pointer):
        return RecurrentContext
    elif not _is_hybrid(model):
        return WindowedContext if windowed else LlamaContext
    elif windowed:
        cause = "has both recurrent layers and sliding-window attention"
    else:
        return HybridContext
    raise UnsupportedModel(f"{name} cannot be grafted exactly in llama.cpp: it {cause}")


class LlamaEngine:
    """A loaded GGUF model, and the settings with which each of its contexts is opened.

    The weights are mapped from `_files`. `_weights` is their digest at load, and `_was_rewritten` says that
    the files no longer have it.
    """

    def __init__(self, request: LlamaRequest, known: Path) -> None:
        _refuse_random_routing()
        self._request = request
        self._variable_fields = _variable_fields()
        self._ring = Ring(hardware.bytes_ahead())
        self._threads = request.threads or _default_threads()
        can_offload = llama_cpp.llama_supports_gpu_offload()
        if request.device == "gpu" and not can_offload:
            raise InvalidInput("this build of llama.cpp has no GPU: use --device cpu")
        self._on_gpu = can_offload and request.device != "cpu"
        paths = _files(request.path)
        with files.as_storage_error(f"read {request.path}"):
            before = digests.identity(paths)
            self._files = digests.MappedFiles(paths)
            self._was_rewritten = False
            self.model = native.Model(request.path, on_gpu=self._on_gpu)
            self._architecture = self.model.metadata["general.architecture"]
            self._context_type = _context_type(self.model, self._architecture)
            self._weights = digests.of_files(paths, known)
            if digests.identity(paths) != before:
                raise InvalidInput(f"{request.path} changed while it was loading")
        self.origin = Origin(os.fsencode(request.path.name).decode(errors="replace"))
        self.layout = self._context_type.layout
        self.vocabulary = self.model.size
        ends = (t for t in range(self.vocabulary) if llama_cpp.llama_vocab_is_eog(self.model.vocabulary, t))
        self.stop_tokens: Collection[int] = frozenset(ends)
        self.context_length, self.context_limit = self._context_length()

    def sampling_defaults(self) -> dict[str, object]:
        given = {name: self.model.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        return {name: text for name, text in given.items() if text is not None}

    def _context_length(self) -> tuple[int, str]:
        scaling = f"{self._architecture}.rope.scaling"
        original = self.model.metadata.get(f"{scaling}.original_context_length")
        # LongRoPE picks its frequencies by the size of the cache.
        if original and f"{scaling}.attn_factor" in self.model.metadata:
            length = (int(original) // _PADDING - 1) * _PADDING
            return length, "the model's original context, before LongRoPE,"
        return llama_cpp.llama_model_n_ctx_train(self.model.pointer), "the model's context"

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def changed(self, *, careful: bool) -> bool:
        if self._files.touched():
            self._was_rewritten = True  # Until the files have been read, which may fail.
            with files.as_storage_error(f"read {self._request.path}"):
                self._was_rewritten = self._files.digest() != self._weights
        return self._was_rewritten

    def describe(self, *, thorough: bool = False) -> dict[str, Value]:
        if self.changed(careful=True):  # The weights are mapped, and not copied.
            raise InvalidInput(f"{self._request.path} was rewritten under the model: make a new worker")
        vendor, extensions = hardware.processor()
        fields: dict[str, Value] = {
            "engine": "llama.cpp",
            "engine_version": llama_cpp.__version__,
            "engine_build": native.build(),
            "engine_features": llama_cpp.llama_print_system_info().decode().strip(" |"),
            "architecture": self._architecture,
            "weights": str(self._weights),
            "attention": "flash" if self._request.flash_attention else "standard",
            "device": "gpu" if self._on_gpu else "cpu",
            "cpu_vendor": vendor,
            "cpu_instructions": f"{platform.machine()} {extensions}".strip(),
            "threads": self._threads,
            **self._variable_fields,
        }
        if self._on_gpu:
            fields["gpu"] = "; ".join(native.gpus())
        return fields

    def _session(self, capacity: int) -> native.LlamaSession:
        parameters = llama_cpp.llama_context_default_params()
        cells = min(max(capacity, self._request.step), self.context_length)
        # When attention spans a cache to its very end, its view is contiguous, and llama.cpp takes another
        # kernel. So the last cells are never used, and the bits do not depend on the cache's size.
        usable = -(-cells // _PADDING) * _PADDING
        native.set_fields(
            parameters,
            n_ctx=usable + _PADDING,
            n_batch=self._request.step,
            n_ubatch=self._request.step,
            n_threads=self._threads,
            n_threads_batch=self._threads,
            n_seq_max=self._context_type.sequences,
            kv_unified=True,
            # A smaller cache for a window is a ring, and reading a state does not put cells where they were.
            swa_full=True,
            offload_kqv=self._on_gpu,
            op_offload=self._on_gpu,
        )
        native.set_flash_attention(parameters, enabled=self._request.flash_attention)
        if native.RELEASE.defragments:
            native.set_fields(parameters, defrag_thold=-1)
        return native.LlamaSession(self.model, parameters, usable)

    def drop_kept_state(self) -> None:
        self._ring.clear()

    def open(self, capacity: int, *, stock: bool = False) -> LlamaContext:
        return self._context_type(self._session, capacity, self._ring, stock=stock)
