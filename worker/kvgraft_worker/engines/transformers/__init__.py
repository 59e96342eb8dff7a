"""The transformers engine. Only this file of it can be imported without torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvgraft.errors import KvgraftError
from kvgraft_worker.base.engine import GraftingEngine
from kvgraft_worker.base.prompt import Tokenizer


@dataclass(frozen=True, slots=True)
class TransformersRequest:
    """A model to load, and how."""

    model: str
    revision: str | None
    adapter: str | None
    dtype: str | None
    device: str | None
    threads: int | None
    attention: str | None
    reserve: int
    align_weights: bool = False
    portable: bool = False


def require_installed() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise KvgraftError(
            "running a model needs torch and transformers: in a clone of kvgraft, run pip install '.[torch]' "
            "(or add [torch] to the wheel or git URL that you installed)"
        )


def wrap(
    model: Any, tokenizer: Any, align_weights: bool, portable: bool
) -> tuple[GraftingEngine, Tokenizer | None]:
    require_installed()
    from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
    from kvgraft_worker.engines.transformers import loading

    engine = loading.engine_class(portable)(model, tokenizer, align_weights=align_weights)
    return engine, None if tokenizer is None else TransformersTokenizer(tokenizer)


def load_shape(request: TransformersRequest) -> GraftingEngine:
    """The model's shape, with random weights."""
    require_installed()
    from kvgraft_worker.engines.transformers import loading

    return loading.load_shape(request)


def load_tokenizer(model: str, revision: str | None) -> Tokenizer:
    require_installed()
    from kvgraft_worker.engines.transformers import loading

    return loading.load_tokenizer(model, revision)


def load(request: TransformersRequest, digests: Path) -> tuple[GraftingEngine, Tokenizer | None]:
    """Load a model and its tokenizer. `digests` is a folder in which to remember weights' digests."""
    require_installed()
    from kvgraft_worker.engines.transformers import loading

    return loading.load(request, digests)
