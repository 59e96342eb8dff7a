"""Where a prompt leaves the stored one that it shares the most steps with."""

from contextlib import suppress

from kvgraft.connection.lookup import PrefixSearch
from kvgraft.connection.verifier import TrustVerifier
from kvgraft.errors import FingerprintMismatch, IntegrityError, InvalidInput
from kvgraft.formats import schedule
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.base.results import Departure
from kvgraft_worker.chat import clock, contexts, dates
from kvgraft_worker.core.worker_core import WorkerCore

_TOKENS_SHOWN = 12


def find(core: WorkerCore, prompt: Prompt) -> Departure | None:
    """Compare a prompt with its best match. Returns None if there is none, or if one contains the other."""
    resolver = core.connection.resolver
    tokenizer = core.tokenizer
    steps = core.runner.plan(prompt)
    search = PrefixSearch(
        resolver, core.namespace, core.runner.fingerprint, steps, schedule.opening(prompt.segments)
    )
    match = next(iter(search), None)
    if match is None:
        return None
    asked = prompt.token_ids
    stored = Prompt(match.resolved.segments()).token_ids
    at = next((n for n, (a, b) in enumerate(zip(asked, stored, strict=False)) if a != b), None)
    if at is None:
        return None

    def shown(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, markers=True) if tokenizer else " ".join(map(str, tokens))

    return Departure(
        artifact=match.resolved.artifact.digest,
        position=at,
        shared=shown(asked[max(at - _TOKENS_SHOWN, 0) : at]),
        prompt=shown(asked[at : at + _TOKENS_SHOWN]),
        stored=shown(stored[at : at + _TOKENS_SHOWN]),
        cause=_date_as_cause(resolver.verifier, tokenizer, prompt, match.resolved, at),
    )


def _date_as_cause(
    verifier: TrustVerifier, tokenizer: Tokenizer | None, prompt: Prompt, match: ArtifactWithSource, at: int
) -> str | None:
    """Explain a departure at token `at`, if the date is its cause.

    It is if the stored prompt, given this one's date, would match past that token.
    """
    if not prompt.date:
        return None
    with suppress(FingerprintMismatch, IntegrityError, InvalidInput):
        stored = contexts.prompt_of(verifier.checked(match), tokenizer)
        moment = clock.ChatTime(clock.parse(prompt.date, "a prompt's date"), is_pinned=True)
        renewed = dates.renewed(stored, tokenizer, moment)
        if renewed.token_ids[: at + 1] == prompt.token_ids[: at + 1]:
            return f"the chat template states the date, which is {prompt.date} here and {stored.date} there"
    return None
