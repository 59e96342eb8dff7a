"""The values of a model's config that affect computing, and the longest prompt that they allow."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.formats.fingerprint import Value

# Known not to affect a forward pass in eval mode. Anything unknown stays in.
_IGNORED = {
    "architectures", "auto_map", "bos_token_id", "dtype", "eos_token_id", "id2label", "initializer_range",
    "label2id", "name_or_path", "output_attentions", "output_hidden_states", "pad_token_id", "problem_type",
    "return_dict", "task_specific_params", "tokenizer_class", "torch_dtype", "transformers.js_config",
    "transformers_version", "use_cache",
}  # fmt: skip


def _text(value: object) -> str:
    """Spell a value as JSON text, since a manifest holds no floats."""

    def spell(other: object) -> object:
        return sorted(map(str, other)) if isinstance(other, set | frozenset) else str(other)

    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    return json.dumps(whole, default=spell, separators=(",", ":"))


def affects_computing(name: str) -> bool:
    return not (name in _IGNORED or name.startswith("_") or name.endswith(("dropout", "pdrop")))


def flattened(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Value]]:
    for key, value in values.items():
        name = str(key)
        if not affects_computing(name) or value is None:
            continue
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            text = str(value) if isinstance(value, str) else _text(value)
            yield f"{prefix}{name}"[:200], text if len(text) <= 100 else str(Digest.of(text.encode()))


def context_length(config: Any) -> tuple[int, str]:
    """Return the most tokens that a model takes, and words for what sets that limit."""
    config = config.get_text_config(decoder=True)
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len", "n_ctx"))
    length = next((n for n in lengths if isinstance(n, int) and n > 0), limits.TOKENS)
    found = (length, "the model's context")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, Mapping))]:
        # These keep frequencies in the model, and change them by the longest position that they have
        # seen. Dynamic RoPE goes back to the original ones only below, not at, its original length.
        kind = parameters.get("rope_type", "")
        if "dynamic" in kind:
            found = min(found, (length - 1, "dynamic RoPE's exact range"))
        elif kind == "longrope":
            found = min(found, (parameters["original_max_position_embeddings"], "LongRoPE's exact range"))
    return found
