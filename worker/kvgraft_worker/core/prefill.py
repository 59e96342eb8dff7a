"""Running a prompt to its logits: graft what there is, compute the rest, and keep that for the next turn."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvgraft.connection.connection import Connection
from kvgraft.connection.misses import MissReason
from kvgraft.connection.resolver import Resolver
from kvgraft.formats.schedule import Step
from kvgraft.transfer.archive import Archive
from kvgraft.transfer.source import ArtifactWithSource, Progress
from kvgraft_worker.base.caller import NOBODY, HashedCaller
from kvgraft_worker.base.engine import Context, CutsFreely, Logits
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.base.results import Result
from kvgraft_worker.chat import dates
from kvgraft_worker.core import counting, graft
from kvgraft_worker.core.conversations.store import ConversationStore
from kvgraft_worker.core.conversations.visit import ConversationVisit
from kvgraft_worker.core.keeping import Keeper
from kvgraft_worker.core.kept_steps import StepOrigin
from kvgraft_worker.core.model_runner import GraftingRunner

USUAL_REPLY_TOKENS = 256
_MOST_SPARE_TOKENS = 1024
"""The room for a reply, beside the prompt. A longer reply costs one copy of the state."""


@dataclass(frozen=True, slots=True)
class RunOptions:
    """How a prompt is to be run."""

    caller: HashedCaller = NOBODY
    """Whose kept steps it uses, and adds to."""
    fresh: bool = False
    """Whether to graft nothing."""
    reply_tokens: int = USUAL_REPLY_TOKENS
    """The most that will be decoded after it."""
    progress: Progress | None = None
    progress_may_change_model: bool = True
    """Whether `progress` is a program's own code, which could change the model and then change it back."""
    is_warm_up: bool = False
    may_compute_context: bool = False
    """Whether a named context that is stored only for other fingerprints is computed, and not refused."""
    started: float = field(default_factory=time.perf_counter)
    """When the call began, from which the time to its first token is counted."""

    @property
    def is_counted(self) -> bool:
        """Whether it goes into the statistics."""
        return not (self.fresh or self.is_warm_up)


@dataclass(frozen=True, slots=True)
class PrefillRequest:
    """A tokenised prompt, and where its state may come from."""

    prompt: Prompt
    named: ArtifactWithSource | None
    """The artifact that the caller asked for, which the prompt starts with."""
    namespace: str
    """Where its prefix is looked up, if it names no artifact."""
    tokenizer: Tokenizer | None
    options: RunOptions
    conversations: ConversationStore | None = None
    """Where its caller's conversation is looked up, and its steps are stored."""
    known_miss: MissReason | None = None
    """Why the context that it names cannot be grafted, if the prompt has only that context's tokens."""

    @property
    def graftable_context(self) -> ArtifactWithSource | None:
        return None if self.known_miss else self.named


@dataclass(frozen=True, slots=True)
class PromptRun:
    """A prompt that has been run. A reply goes on from its context and its logits."""

    prompt: Prompt
    context: Context
    logits: Logits
    result: Result
    keeper: Keeper | None
    """It is None if no step ran."""
    context_digest: str | None
    """The artifact that it named, whether that was grafted or computed."""


def run(connection: Connection, runner: GraftingRunner, request: PrefillRequest) -> PromptRun:
    """Graft as much of a prompt as there is, and compute the rest."""
    prompt = request.prompt
    named = request.graftable_context
    options = request.options
    steps = runner.plan(prompt)
    visit = None
    if request.conversations and options.is_counted:
        visit = request.conversations.visit(options.caller, prompt, steps)

    # State holds no logits, so the last step runs. Only the logits of an artifact by itself are remembered.
    logits_origin = None
    if named and named.artifact.tokens == prompt.token_count:
        logits_origin = StepOrigin(options.caller, named.artifact.digest)
    logits = runner.kept.logits(logits_origin, steps[-1]) if logits_origin else None

    context, hit = _graft(connection.resolver, runner, steps, request, visit, has_logits=logits is not None)
    rest = steps[hit.steps :]
    grafted = rest[0].start if rest else prompt.token_count
    keeper = None
    if rest or logits is None:
        started = time.perf_counter()
        keeper = Keeper(runner, context, steps, hit, options.caller)
        try:
            supplied = keeper.supply_earlier_reply()
            grafted += supplied
            logits = _compute(context, rest, keeper, options)
            if not supplied:
                runner.pace.observe(rest, time.perf_counter() - started)
            if logits_origin and keeper.is_on:
                runner.kept.keep_logits(logits_origin, steps[-1], logits)
        finally:
            keeper.note_use()

    reason = hit.miss_reason
    if reason and reason.kind == "nothing stored" and not named:
        reason = _with_the_templates_cause(reason, prompt, steps, request.tokenizer)
    result = Result(
        logits=logits.native,
        logits_sha256=logits.digest().hex,
        grafted=grafted,
        computed=prompt.token_count - grafted,
        artifact=hit.artifact,
        miss_reason=request.known_miss or reason,
        seconds=time.perf_counter() - options.started,
    )
    if options.is_counted and not (named and isinstance(named.source, Archive)):
        namespace = named.namespace if named else request.namespace
        counting.result(connection.usage, namespace, runner.fingerprint, result, hit)
    if visit and keeper and keeper.is_on:
        visit.store(hit, keeper.at_hand())
    if hit.source:
        hit.source.start_deferred_writes()
    context_digest = request.named.artifact.digest if request.named else None
    return PromptRun(prompt, context, logits, result, keeper, context_digest)


def _graft(
    resolver: Resolver,
    runner: GraftingRunner,
    steps: Sequence[Step],
    request: PrefillRequest,
    visit: ConversationVisit | None,
    *,
    has_logits: bool,
) -> tuple[Context, graft.Hit]:
    """Open a context, and graft into it."""
    options = request.options
    caller = options.caller
    progress = options.progress
    named = request.graftable_context
    capacity = request.prompt.token_count + min(options.reply_tokens, _MOST_SPARE_TOKENS)
    context = runner.open(capacity)
    if options.fresh:
        return context, graft.FRESH
    if named is None:
        prompt = request.prompt
        return context, graft.graft_prefix(
            resolver, request.namespace, runner, context, steps, prompt, visit, caller, progress
        )
    if visit and named.artifact.tokens < steps[-1].start:
        if hit := graft.graft_conversation(resolver, runner, context, steps, named, visit, caller, progress):
            return context, hit
        del context  # So that the next one gets its memory.
        context = runner.open(capacity)
    graftable = steps if has_logits else steps[:-1]
    return context, graft.graft_named(runner, context, graftable, named, caller, progress)


def _with_the_templates_cause(
    reason: MissReason, prompt: Prompt, steps: Sequence[Step], tokenizer: Tokenizer | None
) -> MissReason:
    """Say why nothing was stored for a prompt, if its chat template is the likely cause."""
    if prompt.why_unshared:
        return MissReason(reason.kind, prompt.why_unshared)
    # A date in a later step would have let the first one match. The last step is never grafted.
    if len(steps) > 1 and dates.may_be_stated_in(steps[0], prompt, tokenizer):
        return MissReason(reason.kind, f"no deposit starts with this prompt, and {dates.advice(prompt)}")
    return reason


def _compute(context: Context, steps: Sequence[Step], keeper: Keeper, options: RunOptions) -> Logits:
    """Run steps, keep each one, and return the last one's logits."""
    progress = options.progress
    model_may_change = bool(progress) and options.progress_may_change_model
    if isinstance(context, CutsFreely):
        context.announce([step.tokens for step in steps])
    for step in steps[:-1]:
        context.advance(step.tokens)
        if model_may_change:
            keeper.stop_if_model_changed()
        keeper.export(step)
        if progress:
            progress(step.end, steps[-1].end)
    logits = context.run(steps[-1].tokens)
    if model_may_change:
        keeper.stop_if_model_changed()
    keeper.export(steps[-1])
    keeper.store()
    return logits
