"""The digests of LoRA adapters. A name says nothing: two servers may have other files under it."""

from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.errors import KvgraftError
from kvgraft_worker.base import digests


@cache
def _folder(path: str) -> Path:
    from vllm.lora.utils import get_adapter_absolute_path

    return Path(get_adapter_absolute_path(path))


def digest_of(request: Any) -> Digest | None:
    """Hash the files that a `LoRARequest` names, or return None if they cannot be read."""
    if getattr(request, "_lora_tensors", None) is not None:  # A trainer's adapter, which is in no file.
        return None
    folder = _folder(request.lora_path)
    paths = sorted([*folder.glob("adapter_*"), *folder.glob("new_embeddings*")])
    try:
        return digests.of_files(paths, Home().weights) if paths else None
    except KvgraftError:
        return None


class Adapters:
    """The one digest that each name has had in this process.

    vLLM's own prefix cache knows an adapter only by name, and keeps its blocks when it is replaced. So once a
    name has had two digests, nothing is stored or grafted under it.
    """

    def __init__(self, digest: Callable[[Any], Digest | None] = digest_of) -> None:
        self._digest = digest
        self._by_name: dict[str, Digest | None] = {}

    def agrees(self, name: str, digest: Digest | None) -> bool:
        """Note a name's digest, and tell whether it has never had another."""
        if self._by_name.setdefault(name, digest) != digest:
            self._by_name[name] = None
        return self._by_name[name] is not None

    def read(self, request: Any) -> Digest | None:
        """Hash an adapter's files. Returns their digest, unless its name has had another."""
        digest = self._digest(request)
        return digest if self.agrees(request.lora_name, digest) else None

    def last_read(self, name: str) -> Digest | None:
        return self._by_name.get(name)

    def watch(self, manager: Any) -> None:
        """Read each adapter that a rank's LoRA manager loads, both before and after."""
        load = manager._load_adapter  # noqa: SLF001 (vLLM has no hook for this)

        @wraps(load)
        def noting(request: Any) -> Any:
            self.read(request)
            loaded = load(request)
            self.read(request)
            return loaded

        manager._load_adapter = noting  # noqa: SLF001
