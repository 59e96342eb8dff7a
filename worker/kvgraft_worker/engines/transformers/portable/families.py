"""The listed families of models, each with a tiny model and the hash that it must give.

A new transformers could change a model in a way that shows only past the canary, such as at the edge of a
window. The tiny model's windows are small, so its probe passes them. If the hash holds, the version of
transformers does not matter, and an upgrade keeps the cache.
"""

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers

from kvgraft_worker.base.engine import GraftingEngine
from kvgraft_worker.engines.portable import vectors
from kvgraft_worker.engines.torch import configuration

LISTED = Path(__file__).with_name("families.json")
_PROBE_STEPS = (45, 1, 1, 90)


@dataclass(frozen=True, slots=True, eq=False)
class Family:
    """A model type, and what is known of it."""

    model_type: str
    tiny_config: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """The names in its text config when it was listed, each with its default."""
    hash: str

    def tiny_model(self) -> Any:
        """Build the tiny model, in bfloat16, with weights that come from SHAKE."""
        config = transformers.AutoConfig.for_model(self.model_type, **copy.deepcopy(self.tiny_config))
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, weight in model.state_dict().items():
            numbers = vectors.numbers(name, weight.numel()).view(weight.shape)
            weight.copy_(numbers / 4 + (weight.ndim < 2 and not name.endswith("bias")))
        return model.eval()

    def values_read(self, config: Any) -> dict[str, Any] | None:
        """Return the values of a config that a fingerprint holds, the same for any version of transformers.

        Versions add names, and drop them. Such a name is harmless only with its default, as the tiny model
        has it. With another value some versions would read it and others not, so the answer is None.
        The configs of the parts that read images and sound do not count.
        """
        text = config.get_text_config(decoder=True)
        known = type(text)().to_dict()
        values = {**self.defaults, **text.to_dict()}
        added = {name: known[name] for name in known.keys() - self.defaults.keys()}
        dropped = {name: self.defaults[name] for name in self.defaults.keys() - known.keys()}
        for name, default in (added | dropped).items():
            if configuration.affects_computing(name) and values.get(name) != default:
                return None
        values = {name: value for name, value in values.items() if name not in added}
        if text is not config:
            usual = type(config)().to_dict()
            around = {n: v for n, v in config.to_dict().items() if n not in config.sub_configs}
            values["multimodal"] = {name: value for name, value in around.items() if value != usual.get(name)}
        return values


@cache
def listed() -> dict[str, Family]:
    return {name: Family(name, **fields) for name, fields in json.loads(LISTED.read_text()).items()}


def of(config: Any) -> Family | None:
    return listed().get(config.model_type)


def hash_of_probe(engine: GraftingEngine) -> str:
    """Run a tiny model past its windows and past a block of keys, and hash the logits of each step."""
    context = engine.open(sum(_PROBE_STEPS), stock=True)
    digest = hashlib.sha256()
    for number, length in enumerate(_PROBE_STEPS):
        tokens = [byte % engine.vocabulary for byte in hashlib.shake_256(b"probe %d" % number).digest(length)]
        digest.update(context.run(tokens).digest().raw)
    return digest.hexdigest()
