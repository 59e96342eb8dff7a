"""The files that vLLM loads for a model, and their digest.

The digest depends only on the files' content and order. So a checkpoint has the same one in a folder, in the
hub's cache and in a bucket, whichever loader reads it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.errors import UnsupportedModel
from kvgraft_worker.base import digests, hub
from kvgraft_worker.engines.vllm import s3_weights

# The formats left out invent weights, or take them from another process or from a converted copy.
_BY_INDEX = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt")
_STREAMED = ("runai_streamer",)
_SHARDED = ("sharded_state", "runai_streamer_sharded")


def revision(model: Any) -> str:
    return getattr(model.hf_config, "_commit_hash", None) or ""


def public_name(model: Any) -> str:
    """Return a model's name without its folder or bucket, which may be private."""
    if s3_weights.is_url(model.model_weights):
        return str(model.model_weights).rstrip("/").rpartition("/")[2]
    folder = Path(model.model)
    return folder.resolve().name if folder.is_dir() else str(model.model)


def _override(load: Any, model: Any) -> str:
    """Return where the weights are, if not beside the config. The default loader never looks elsewhere."""
    return "" if load.load_format in _BY_INDEX else model.model_weights


def unhashable(load: Any, model: Any) -> Iterator[str]:
    """Name what keeps these weights from having a digest, given vLLM's `LoadConfig` and `ModelConfig`."""
    if load.load_format not in _BY_INDEX + _STREAMED + _SHARDED:
        yield f"--load-format {load.load_format}"
    place = _override(load, model)
    if place and not s3_weights.is_url(place) and not Path(place).is_dir():
        yield f"weights that are neither in a folder nor in S3 ({place})"


def _folder(load: Any, model: Any) -> Path:
    folder = Path(_override(load, model) or model.model)
    if folder.is_dir():
        return folder
    from huggingface_hub import constants, hf_hub_download

    wanted = revision(model) or model.revision
    with hub.as_storage_error(f"model {model.model}"):
        known = hf_hub_download(model.model, "config.json", revision=wanted, local_files_only=True)
    return Path(load.download_dir or constants.HF_HUB_CACHE, *Path(known).parts[-4:-1])


def _by_index(load_format: str, folder: Path) -> list[Path]:
    """Return the files that vLLM's default loader chooses."""
    consolidated = sorted(folder.glob("consolidated*.safetensors"))
    # vLLM prefers Mistral's own format wherever it finds it.
    if load_format == "mistral" or (load_format == "auto" and consolidated):
        return consolidated
    patterns = ("*.pt",) if load_format == "pt" else ("*.safetensors", "*.bin")
    for pattern in patterns:
        index = files.read(folder / "model.safetensors.index.json") if pattern == "*.safetensors" else None
        # A folder may hold the same weights again, for another library.
        listed = {folder / file for file in json.loads(index)["weight_map"].values()} if index else None
        found = [p for p in sorted(listed or folder.glob(pattern)) if p.name != "training_args.bin"]
        if found:
            return found
    return []


def _pattern(load: Any) -> str:
    """Return what the streamer or the sharded loader reads on this rank. Neither follows an index."""
    if load.load_format in _STREAMED:
        return "*.safetensors"
    from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

    loader = ShardedStateLoader(load)
    return str(loader._render_default_pattern(loader.pattern, part="*"))  # noqa: SLF001


def digest(load: Any, model: Any) -> Digest:
    """Return the digest of what this rank has just loaded, given vLLM's `LoadConfig` and `ModelConfig`."""
    place = _override(load, model)
    if s3_weights.is_url(place):
        # vLLM's sharded loader also takes what it finds under longer prefixes.
        nested = load.load_format in _SHARDED
        return s3_weights.digest(place, _pattern(load), Home().weights, nested=nested)
    folder = _folder(load, model)
    if load.load_format in _BY_INDEX:
        found = _by_index(load.load_format, folder)
    else:
        found = sorted(folder.glob(_pattern(load)))
    if not found:
        raise UnsupportedModel(f"kvgraft finds no safetensors or PyTorch checkpoint of {model.model} to hash")
    return digests.of_files(found, Home().weights)
