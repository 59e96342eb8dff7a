"""Joining a deposited context and what is asked after it into one prompt."""

from kvgraft.base.digest import Digest
from kvgraft.errors import FingerprintMismatch, InvalidInput
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft_worker.base import prompt
from kvgraft_worker.base.engine import Engine
from kvgraft_worker.base.prompt import Prompt, Segments, Tokenizer
from kvgraft_worker.core.chat.prompts import Chat, Question, opening_after


def _are_both_whole_chats(first: Prompt, second: Prompt) -> bool:
    return first.framing == second.framing == "chat" and first.token_ids[:1] == second.token_ids[:1]


def suits(tokenizer: Tokenizer | None, made_with: Digest | None) -> bool:
    """Whether a context that was made with some tokenizer can be continued with this one."""
    return not tokenizer or opening_after(tokenizer, made_with) is not None


def prompt_of(resolved: ArtifactWithSource, tokenizer: Tokenizer | None) -> Prompt:
    tokens = resolved.artifact.state.tokens
    if not suits(tokenizer, tokens.tokenizer):
        raise FingerprintMismatch(
            f"{resolved.label} was made with another tokenizer or chat template, so its tokens are not "
            "what this model expects: deposit its source files again"
        )
    return Prompt(resolved.segments(), tokens.framing, tokens.tokenizer)


def followed_by(
    start: Prompt, segments: Segments | Question | Chat, tokenizer: Tokenizer | None, engine: Engine
) -> Prompt:
    if isinstance(segments, Question) and start.framing == "chat":
        asked = [{"role": "user", "content": segments.text}]
        segments = Chat(prompt.require_tokenizer(tokenizer), engine, asked, None, segments.fields)
    if isinstance(segments, Prompt) and _are_both_whole_chats(start, segments):
        raise InvalidInput(
            "this prompt is a whole chat, so it cannot follow a context: use ask, or leave out context "
            "and put the context's messages first"
        )
    if isinstance(segments, Chat):
        segments = segments.after(start)
    elif isinstance(segments, Question):
        segments = [segments.text]
    elif tokenizer and isinstance(segments, list | tuple) and segments and isinstance(segments[0], str):
        segments = [(opening_after(tokenizer, start.tokenizer) or "") + segments[0], *segments[1:]]
    rest = prompt.tokenise(segments, tokenizer, engine, first=False)
    return Prompt([*start, *rest], start.framing, start.tokenizer)
