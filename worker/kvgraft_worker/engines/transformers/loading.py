"""Loading a model by hub name or folder."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from kvgraft.base import files
from kvgraft.errors import InvalidInput, NotFound, UnsupportedModel
from kvgraft_worker.base import digests, environment, hardware, hub
from kvgraft_worker.base.engine import Origin
from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
from kvgraft_worker.engines.transformers import TransformersRequest, hub_kernels
from kvgraft_worker.engines.transformers.buffers import Buffers
from kvgraft_worker.engines.transformers.engine import TransformersEngine

_DTYPES = ("float32", "bfloat16", "float16")


def engine_class(portable: bool) -> type[TransformersEngine]:
    if not portable:
        return TransformersEngine
    # Importing it builds the table of operators, which a native worker has no use for.
    from kvgraft_worker.engines.transformers.portable.engine import PortableEngine

    return PortableEngine


def _device(asked: str | None) -> str:
    if asked in (None, "auto") and environment.requires_gpu() and not torch.cuda.is_available():
        raise InvalidInput(
            "KVGRAFT_REQUIRE_GPU is set, and torch finds no GPU: check the driver, LD_LIBRARY_PATH and that "
            f"this torch ({torch.__version__}) is a CUDA build"
        )
    if asked is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if asked != "auto":
        try:
            torch.empty(0, device=asked)
        except (RuntimeError, AssertionError, ImportError):
            raise InvalidInput(
                f"torch has no device {asked!r} here: use cpu, cuda, cuda:N, mps or auto"
            ) from None
    return asked


def _folder(name: str, revision: str | None) -> Path:
    """Where a model's files are, or will be."""
    path = files.expanded(name)
    if path.is_file():
        raise InvalidInput(
            f"{name} is a file: --model takes a hub name, a folder with config.json, or a GGUF file"
        )
    if not path.is_dir():
        if path.is_absolute() or name.startswith("."):
            raise NotFound(f"there is no model folder {name}")
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent
    if not (path / "config.json").is_file():
        raise NotFound(f"there is no model in the folder {name}: it has no config.json")
    return path


def _files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_file()]


def _identity(folder: Path) -> list[object]:
    return digests.identity(_files(folder))


def _prepare(request: TransformersRequest) -> tuple[str, str]:
    """Applies the request's settings to this process, and returns its device and dtype."""
    if request.dtype not in (None, *_DTYPES):
        raise InvalidInput(f"the dtype must be one of {', '.join(_DTYPES)}, not {request.dtype!r}")
    if request.portable and request.attention:
        raise InvalidInput("portable arithmetic has its own attention, so no other can be chosen")
    if request.threads is not None:
        hardware.check_threads(request.threads)
        torch.set_num_threads(request.threads)
    if torch.cuda.is_available() and environment.deterministic():
        environment.ask_for_repeatable_cublas()
    device = _device(request.device)
    on_cuda = torch.cuda.is_available() and device.startswith(("cuda", "auto"))
    return device, request.dtype or ("auto" if on_cuda or request.portable else "float32")


def _auto_class(config: Any) -> Any:
    """Choose the transformers class that loads a checkpoint.

    A checkpoint that also reads images is loaded whole, as its publisher's own example would load it.
    """
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise UnsupportedModel(f"a {config.model_type} model is not a causal language model")


def random_model(config: Any, device: str, dtype: Any, attention: str | None = None) -> Any:
    """Build a model with random weights, which are the same in every process on one kind of device."""
    torch.manual_seed(0)
    with torch.device(device), hub_kernels.refused():
        model = _auto_class(config).from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )
    return model.eval()


def load_shape(request: TransformersRequest) -> TransformersEngine:
    """Load a model with random weights, so that only config.json is read or downloaded."""
    device, dtype = _prepare(request)
    if request.adapter or device == "auto":
        raise InvalidInput("random weights go with one device, and with no adapter")
    with hub.as_storage_error(f"model {request.model}"):
        folder = _folder(request.model, request.revision)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise InvalidInput(f"{request.model} is quantised, and random weights cannot be")
        chosen = config.dtype if dtype == "auto" else getattr(torch, dtype)
        model = random_model(config, device, chosen, request.attention)
        return engine_class(request.portable)(model, loaded_from=())


def _name_and_revision(model: str, folder: Path, *, is_local: bool) -> tuple[str, str | None]:
    """Return what `from_pretrained` takes to load just the files in a model's folder."""
    if is_local:
        return str(folder), None
    return model, folder.name


def load_tokenizer(model: str, revision: str | None) -> TransformersTokenizer:
    with hub.as_storage_error(f"model {model}"):
        folder = _folder(model, revision)
        name, revision = _name_and_revision(model, folder, is_local=files.expanded(model).is_dir())
        loaded = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    return TransformersTokenizer(loaded)


def load(request: TransformersRequest, known: Path) -> tuple[TransformersEngine, TransformersTokenizer]:
    device, dtype = _prepare(request)
    buffers = Buffers()
    if request.reserve and device == "cpu":
        buffers.reserve(min(request.reserve, hardware.free_memory() // 4))
    what = f"model {request.model}" + (f" at revision {request.revision}" if request.revision else "")
    with hub.as_storage_error(what), hub_kernels.refused():
        folder = _folder(request.model, request.revision)
        local = files.expanded(request.model).is_dir()
        name, revision = _name_and_revision(request.model, folder, is_local=local)
        before = _identity(folder)
        weight_files = [path for path in _files(folder) if path.suffix in (".safetensors", ".bin")]
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        hub_kernels.widen_if_quantised(config)
        loaded = _auto_class(config).from_pretrained(
            name,
            config=config,
            use_kernels=False,
            revision=revision,
            dtype=dtype,
            device_map=None if device == "cpu" else device,
            attn_implementation=request.attention,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if report["missing_keys"]:
        raise InvalidInput(
            f"{request.model} lacks weights that would be random, such as {min(report['missing_keys'])}"
        )
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise InvalidInput(f"{request.model} has no tokenizer files")

    remembered = None
    if request.adapter:
        if Path(request.adapter).is_dir() and not Path(request.adapter, "adapter_config.json").is_file():
            raise NotFound(
                f"there is no adapter in the folder {request.adapter}: it has no adapter_config.json"
            )
        with hub.as_storage_error(f"adapter {request.adapter}"):
            import peft

            model = peft.PeftModel.from_pretrained(model, request.adapter)
    elif _identity(folder) == before:
        key = ["weights.v1", before, dtype, device, transformers.__version__, str(torch.__version__)]
        remembered = partial(digests.remembered, known, key)
    # A folder's path means nothing to a colleague, and may be private.
    shown = os.fsencode(folder.resolve().name).decode(errors="replace") if local else request.model
    origin = Origin(shown, revision or "", {"adapter": request.adapter} if request.adapter else {})
    engine = engine_class(request.portable)(
        model,
        tokenizer,
        origin,
        remembered,
        buffers,
        align_weights=request.align_weights,
        loaded_from=weight_files,
    )
    return engine, TransformersTokenizer(tokenizer)
