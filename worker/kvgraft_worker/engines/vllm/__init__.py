"""vLLM: a connector that grafts while it serves, and an engine that deposits and replays."""

import os
from importlib.util import find_spec

from kvgraft.errors import KvgraftError
from kvgraft_worker.base.engine import Engine
from kvgraft_worker.base.prompt import ChatRenderer, Tokenizer


def start(
    config: str | os.PathLike[str] | None, model: str | None, step: int | None
) -> tuple[Engine, Tokenizer | None, ChatRenderer, int]:
    """Start vLLM. Return its engine, tokenizer and renderer, and the step, which `config` may set."""
    if not find_spec("vllm"):
        raise KvgraftError("this needs vLLM: in a clone of kvgraft, run pip install '.[vllm]'")
    from kvgraft_worker.engines.torch.tokenizer import TransformersTokenizer
    from kvgraft_worker.engines.vllm import config_file, launch
    from kvgraft_worker.engines.vllm.engine import VllmEngine
    from kvgraft_worker.engines.vllm.rendering import Renderer

    arguments = config_file.parse(config, model)
    step = config_file.step_of(arguments, step)
    llm = launch.start(arguments, step)
    native = None if arguments.skip_tokenizer_init else llm.get_tokenizer()
    tokenizer = TransformersTokenizer(native) if hasattr(native, "added_tokens_decoder") else None
    return VllmEngine(llm), tokenizer, Renderer(llm, arguments), step
