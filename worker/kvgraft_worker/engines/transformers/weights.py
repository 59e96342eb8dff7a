"""The digests of a model's weights and active adapters, as they are in memory."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft_worker.engines.torch import checksums, configuration, internals
from kvgraft_worker.engines.torch.tensors import Named, digest_of, flat_bytes, plain_parts

_SAMPLE = 32
_ALIGNMENT = 64

# PEFT moves a wrapped module's own weights under these names.
_WRAPPERS = re.compile(r"\.(base_layer|original_module)(?=\.)")
_ADAPTER_LABELS = {
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "task_type",
}


def own_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's buffers, but not rotary frequencies that a pass rewrites from their originals."""
    rope = str(getattr(module, "__dict__", {}).get("rope_type", ""))
    rewritten = "dynamic" in rope or "longrope" in rope
    for name, buffer in internals.buffers_of(module).items():
        if buffer is not None and (not rewritten or name.endswith("original_inv_freq")):
            yield name, buffer


def named_buffers(model: torch.nn.Module) -> Named:
    return [(f"{path}.{n}", b) for path, module in model.named_modules() for n, b in own_buffers(module)]


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return what changes when a tensor is moved, reshaped or edited in place, without reading it."""
    version = internals.version_of(tensor)
    dense = tensor.layout == torch.strided
    return dense and (tensor.data_ptr(), tensor.stride()), tensor.dtype, tensor.shape, version


def stamp(modules: Sequence[torch.nn.Module]) -> list[object]:
    """Return what changes with a module's class, an adapter's state, or a weight's `identity`."""
    marks: list[object] = []
    for module in modules:
        marks.append(type(module))
        if parameters := internals.parameters_of(module):
            marks += [identity(tensor) for tensor in parameters.values() if tensor is not None]
        if internals.buffers_of(module):
            marks += [identity(buffer) for _, buffer in own_buffers(module)]
        if hasattr(type(module), "adapter_layer_names"):
            marks.append(_adapter_state(module))
    return marks


def align(model: torch.nn.Module) -> None:
    """Copy the weights that a mapped file left at odd addresses, where CPU kernels sum in another order."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.data_ptr() % _ALIGNMENT:
            tensor.data = tensor.data.clone()


class Contents:
    """Reads the weights themselves, for edits that pass their version counters by.

    Fused optimisers, PEFT's hot swap and merge, `.data` and inference mode all make such edits.
    """

    def __init__(self, named: Named) -> None:
        tensors = (tensor for name, whole in named for tensor in plain_parts(name, whole))
        self._tensors = [t.detach() for t in tensors if t.numel() and t.layout == torch.strided]
        samples: dict[object, list[torch.Tensor]] = defaultdict(list)
        for tensor in self._tensors:
            # Its memory in order. An odd stride visits every column, and not only the first.
            extent = 1 + sum(
                (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            samples[tensor.device, tensor.dtype].append(
                tensor.as_strided((extent,), (1,))[:: extent // _SAMPLE | 1]
            )
        self._samples = list(samples.values())
        self._sampled = self._sample()
        self._checksums = checksums.of_each(dict(enumerate(self._tensors)))

    def _sample(self) -> list[bytes]:
        return [flat_bytes(torch.cat(views)).tobytes() for views in self._samples]

    def changed(self, *, whole: bool) -> bool:
        """Tell whether a weight has changed, by a sample of each or, at the speed of memory, the `whole`."""
        if whole:
            return checksums.of_each(dict(enumerate(self._tensors))) != self._checksums
        return self._sample() != self._sampled


def _adapter_state(module: Any) -> tuple[list[str], list[str], str]:
    """The adapters that are in effect, those that are merged, and the scales of the former."""
    names = [] if module.disable_adapters else list(module.active_adapters)
    scaling = getattr(module, "scaling", None)
    scales = [scaling.get(name) for name in names] if isinstance(scaling, dict) else []
    return names, list(getattr(module, "merged_adapters", ())), repr(scales)


@dataclass(frozen=True, slots=True)
class Inventory:
    """A base model's tensors, and the digest of the adapters in effect, if it has any."""

    parameters: Named
    buffers: Named
    adapters: Digest | None


def inventory(model: Any, adapter_configs: dict[str, Any]) -> Inventory:
    """Sort a model's tensors. Adapters are known by their order, and idle ones are left out."""
    owners: dict[int, tuple[str, str]] = {}
    order: dict[str, int] = {}
    states = []
    for path, module in model.named_modules():
        if hasattr(type(module), "adapter_layer_names"):
            active, merged, scales = _adapter_state(module)
            order.update({name: len(order) for name in (*active, *merged) if name not in order})
            held = {name for name in _claim(path, module, owners) if name in (*active, *merged)}
            if held:
                ranks = [[order[name] for name in names if name in held] for names in (active, merged)]
                states.append((path, ranks, scales))
    parameters = list(model.named_parameters())
    buffers = named_buffers(model)
    adapter_tensors = [
        (f"{owners[id(t)][1]}#{order[owners[id(t)][0]]}", t)
        for _, t in (*parameters, *buffers)
        if id(t) in owners and owners[id(t)][0] in order
    ]
    adapters = None
    if states:
        configs = [_adapter_settings(adapter_configs[name]) for name in order if name in adapter_configs]
        adapters = Digest.of(canonical.encode([digest_of(adapter_tensors), states, configs]))
    base = [
        [(_WRAPPERS.sub("", n), t) for n, t in named if id(t) not in owners]
        for named in (parameters, buffers)
    ]
    return Inventory(base[0], base[1], adapters)


def _claim(path: str, module: Any, owners: dict[int, tuple[str, str]]) -> set[str]:
    """Note which adapter owns each of a PEFT layer's tensors, and return those adapters."""
    found = set()
    for attribute in (*module.adapter_layer_names, *getattr(module, "other_param_names", ())):
        holder = getattr(module, attribute, None)
        if isinstance(holder, torch.nn.Module):
            for name, tensor in (*holder.named_parameters(), *holder.named_buffers()):
                adapter, _, rest = name.partition(".")
                owners[id(tensor)] = adapter, f"{path}.{attribute}.{rest}"
                found.add(adapter)
    return found


def _adapter_settings(config: Any) -> dict[str, object]:
    values = {name: value for name, value in config.to_dict().items() if name not in _ADAPTER_LABELS}
    # How an adapter started out, and how its layers were chosen, show in its tensors.
    for name in ("init_lora_weights", "init_weights", "target_modules"):
        values.pop(name, None)
    return dict(configuration.flattened(values, ""))
