"""Sentence embeddings with ONNX Runtime, so that a library needs no torch and no accelerator memory."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvgraft.base import files
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, KvgraftError, NotFound
from kvgraft_worker.base import environment, hub

DEFAULT = "Xenova/all-MiniLM-L6-v2"

# One vector for a whole page would drown a single fact.
_WINDOW_TOKENS = 128
_OVERLAP_TOKENS = 16
_BATCH = 16
# The value that `contexts` puts in each span, and how much less a token counts with each step from it.
_BLANK = "12"
_FADING = 0.7


def _locate(name: str, revision: str | None) -> tuple[Path, Path, str]:
    """Find or download an embedder. Returns its model's file, its tokenizer's file, and its revision."""
    folder = files.expanded(name)
    if folder.is_dir():
        model = next(filter(Path.is_file, (folder / "model.onnx", folder / "onnx/model.onnx")), None)
        if model is None or not (folder / "tokenizer.json").is_file():
            raise NotFound(f"there is no embedder in {name}: it needs model.onnx and tokenizer.json")
        return model, folder / "tokenizer.json", ""
    if folder.is_absolute() or name.startswith("."):
        raise NotFound(f"there is no embedder folder {name}: name this machine's copy with --embedder")
    from huggingface_hub import hf_hub_download

    tokenizer = Path(hf_hub_download(name, "tokenizer.json", revision=revision))
    revision = tokenizer.parent.name
    return Path(hf_hub_download(name, "onnx/model.onnx", revision=revision)), tokenizer, revision


class Embedder:
    """An ONNX encoder whose token vectors are averaged, loaded by its hub name or its folder."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        environment.turn_off_onnx_telemetry()
        try:
            import onnxruntime
            from tokenizers import Tokenizer
        except ImportError:
            raise KvgraftError(
                "a library needs onnxruntime and tokenizers: install kvgraft with [torch] or [llamacpp]"
            ) from None
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        # Spinning threads would take the cores from the language model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with hub.as_storage_error(f"embedder {name}"):
            model, tokenizer, self.revision = _locate(name, revision)
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            self._tokenizer = Tokenizer.from_file(str(tokenizer))
            with model.open("rb") as file:
                self.digest = Digest.of(hashlib.file_digest(file, "sha256").digest() + tokenizer.read_bytes())
        self.name = name if self.revision else str(files.expanded(name).resolve())
        self._inputs = [wanted.name for wanted in self._session.get_inputs()]
        if not {*self._inputs} <= {"input_ids", "attention_mask", "token_type_ids"}:
            raise InvalidInput(f"{name} is not a text encoder: its inputs are {', '.join(self._inputs)}")
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_WINDOW_TOKENS, stride=_OVERLAP_TOKENS)

    def _hidden(self, windows: Sequence[Sequence[int]]) -> Any:
        """Compute a vector for each token, zero for padding. A model that pools by itself gives only one."""
        ids = np.zeros((len(windows), max(1, *map(len, windows))), np.int64)
        mask = np.zeros_like(ids)
        for row, window in enumerate(windows):
            ids[row, : len(window)] = window
            mask[row, : len(window)] = 1
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        hidden = self._session.run(None, {name: given[name] for name in self._inputs})[0]
        return hidden * mask[..., None] if hidden.ndim == 3 else hidden[:, None]

    def _pooled(self, windows: Sequence[Sequence[int]]) -> list[bytes]:
        sums = self._hidden(windows).sum(1)
        scaled = 127 * sums / np.maximum(np.abs(sums).max(1, keepdims=True), 1e-9)
        return [row.tobytes() for row in scaled.round().astype(np.int8)]

    def contexts(self, text: str, spans: Sequence[tuple[int, int]]) -> NDArray[np.float32]:
        """Compute a unit vector for each span's place in the text.

        All spans are given one value first, so that only their roles differ.
        """
        blanked = ""
        places = {}
        at = 0
        for start, end in sorted(set(spans)):
            blanked += text[at:start]
            places[start] = len(blanked)
            blanked += _BLANK
            at = end
        encoding = self._tokenizer.encode(blanked + text[at:])
        windows = [encoding, *encoding.overflowing]
        found = np.zeros((len(spans), 1), np.float32)
        for window in windows:
            [hidden] = self._hidden([window.ids])
            weights = np.zeros((len(spans), len(window.ids)), np.float32)
            for row, (start, _) in enumerate(spans):
                if (token := window.char_to_token(places[start])) is not None:
                    weights[row] = _FADING ** np.abs(np.arange(len(window.ids)) - token)
            found = found + weights[:, : len(hidden)] @ hidden
        return np.asarray(found / np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-9), np.float32)

    def openings(self, texts: Sequence[str]) -> list[bytes]:
        """Compute a vector for the first window of each text."""
        return self._pooled([self._tokenizer.encode(text).ids for text in texts]) if texts else []

    def embed(self, text: str) -> tuple[bytes, ...]:
        """Compute a vector of signed bytes for each window of a text. Only its direction means anything."""
        encoding = self._tokenizer.encode(text)
        windows = [encoding.ids, *(more.ids for more in encoding.overflowing)]
        return tuple(
            v for at in range(0, len(windows), _BATCH) for v in self._pooled(windows[at : at + _BATCH])
        )
