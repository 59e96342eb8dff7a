"""A chat as `vllm serve` renders it. Any other rendering would give tokens that no request has."""

import argparse
import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from kvgraft.base import background
from kvgraft.errors import InvalidInput
from kvgraft_worker.base.prompt import Message
from kvgraft_worker.engines.vllm import moved, version

# They have no token in common, so their renderings part where a question starts.
_QUESTIONS = ("A", "7", "\u5b57")


def _template_settings(model_config: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return a server's chat template and its defaults, under vLLM's names for them."""
    from vllm.renderers.chat_utils import load_chat_template

    resolve_defaults = moved.cli_args().resolve_default_chat_template_kwargs
    if version.series() >= (0, 35):
        defaults = resolve_defaults(arguments, tokenizer_mode=model_config.tokenizer_mode)
    else:
        defaults = resolve_defaults(arguments)
    settings = {
        "chat_template": load_chat_template(arguments.chat_template),
        "chat_template_content_format": arguments.chat_template_content_format,
        "trust_request_chat_template": arguments.trust_request_chat_template,
        "default_chat_template_kwargs": defaults,
    }
    if version.series() >= (0, 33):
        settings["reasoning_effort_map"] = arguments.reasoning_effort_map
    return settings


def _online_renderer(llm: Any, arguments: argparse.Namespace) -> Any:
    from vllm.renderers.online_renderer import OnlineRenderer

    build = partial(
        OnlineRenderer,
        llm.model_config,
        llm.renderer,
        request_logger=None,
        enable_auto_tools=arguments.enable_auto_tool_choice,
        exclude_tools_when_tool_choice_none=arguments.exclude_tools_when_tool_choice_none,
        tool_parser=arguments.tool_call_parser,
        tool_strict_level=arguments.tool_strict_level,
        reasoning_parser=llm.llm_engine.vllm_config.structured_outputs_config.reasoning_parser,
    )
    template = _template_settings(llm.model_config, arguments)
    if version.series() < (0, 36):
        return build(**template)
    from vllm.renderers.chat_utils import ChatTemplateConfig

    llm.renderer.set_chat_template_config(ChatTemplateConfig(**template))
    return build()


class Renderer:
    """A `ChatRenderer` that runs vLLM's own, with the arguments that its server would have."""

    def __init__(self, llm: Any, arguments: argparse.Namespace) -> None:
        self._renderer = _online_renderer(llm, arguments)

    def _render(self, body: Mapping[str, Any]) -> list[int]:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        try:
            request = ChatCompletionRequest.model_validate(body)
            if request.cache_salt:
                raise ValueError(
                    "a cache_salt asks that it is not shared, and a deposit is: leave the salt out"
                )
            # On a thread of its own, since a notebook's has an event loop already.
            render = partial(asyncio.run, self._renderer.render_chat(request))
            rendered = background.start(render, "render").result()
            if not isinstance(rendered, tuple):
                raise ValueError(rendered.error.message)
        except Exception as error:
            raise InvalidInput(
                f"vLLM does not accept this request: {' '.join(str(error).split()):.400}"
            ) from None
        return list(rendered[1][0]["prompt_token_ids"])

    def tokens(
        self, messages: Sequence[Message], tools: Sequence[Message] | None, fields: Mapping[str, Any]
    ) -> list[int]:
        """Render a chat up to the reply if it awaits one, and otherwise up to the next question."""
        body = {**fields, "tools": tools} if tools else dict(fields)
        if messages and messages[-1]["role"] in ("user", "tool"):
            return self._render(body | {"messages": list(messages)})
        asked = ([*messages, {"role": "user", "content": question}] for question in _QUESTIONS)
        columns = zip(*(self._render(body | {"messages": chat}) for chat in asked), strict=False)
        return [column[0] for column in takewhile(lambda column: len({*column}) == 1, columns)]
