"""Where a prompt leaves the stored one that it shares the most steps with."""

from kvgraft.connection.connection import Connection
from kvgraft.connection.lookup import PrefixSearch
from kvgraft.formats import schedule
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.base.results import Departure
from kvgraft_worker.core.model_runner import ModelRunner

_TOKENS_SHOWN = 12


def find(
    connection: Connection, namespace: str, runner: ModelRunner, tokenizer: Tokenizer | None, prompt: Prompt
) -> Departure | None:
    opening = schedule.opening(prompt.segments)
    match = next(
        iter(PrefixSearch(connection.resolver, namespace, runner.fingerprint, runner.plan(prompt), opening)),
        None,
    )
    if match is None:
        return None
    ours, theirs = prompt.token_ids, Prompt(match.resolved.segments()).token_ids
    at = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if at is None:
        return None

    def shown(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, markers=True) if tokenizer else " ".join(map(str, tokens))

    return Departure(
        artifact=match.resolved.artifact.digest,
        position=at,
        shared=shown(ours[max(at - _TOKENS_SHOWN, 0) : at]),
        prompt=shown(ours[at : at + _TOKENS_SHOWN]),
        stored=shown(theirs[at : at + _TOKENS_SHOWN]),
    )
