"""Running a prompt to its logits: graft what there is, compute the rest, and keep that for the next turn."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kvgraft.base import files
from kvgraft.connection.connection import Connection
from kvgraft.connection.misses import MissReason
from kvgraft.connection.resolver import Target
from kvgraft.errors import FingerprintMismatch, IntegrityError, NotFound, StorageError, Unreachable
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.manifest import Chunk
from kvgraft.formats.reference import Reference
from kvgraft.formats.schedule import Step
from kvgraft.transfer.archive import Archive
from kvgraft.transfer.source import ArtifactWithSource, Progress
from kvgraft_worker.base.caller import Caller
from kvgraft_worker.base.engine import Context, Logits, PendingChunk
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.base.results import Result
from kvgraft_worker.chat import dates
from kvgraft_worker.core import graft, restore_points
from kvgraft_worker.core.kept_steps import Origin
from kvgraft_worker.core.model_runner import GraftingRunner


@dataclass(frozen=True, slots=True)
class Run:
    prompt: Prompt
    context: Context
    logits: Logits
    result: Result


@dataclass(frozen=True, slots=True)
class Request:
    prompt: Prompt
    named: ArtifactWithSource | None
    """The artifact that the caller asked for, which the prompt starts with."""
    caller: Caller
    """Whose kept steps it uses, and adds to."""
    fresh: bool
    spare: int
    """Room for so many tokens of a reply."""
    progress: Progress | None
    started: float
    watch: bool
    """Whether `progress` is the caller's code, which could change the model and then change it back."""
    tokenizer: Tokenizer | None
    is_counted: bool
    """Whether it goes into the statistics."""


def run(connection: Connection, namespace: str, runner: GraftingRunner, request: Request) -> Run:
    prompt, named, progress = request.prompt, request.named, request.progress
    caller = request.caller
    steps, context = runner.plan(prompt), runner.open(prompt.token_count + request.spare)
    # State holds no logits, so the last step runs. Only those of an artifact by itself are remembered.
    alone = named.artifact.digest if named and named.artifact.tokens == prompt.token_count else None
    logits = runner.kept.logits(Origin(caller, alone), steps[-1]) if alone else None
    if request.fresh:
        hit = graft.FRESH
    elif named:
        hit = graft.graft_named(runner, context, steps if logits else steps[:-1], named, caller, progress)
    else:
        hit = graft.graft_prefix(connection, namespace, runner, context, steps, prompt, caller, progress)
    if (rest := steps[hit.steps :]) or not logits:
        computing, keeper = time.perf_counter(), _Keeper(runner, context, steps, hit, caller)
        try:
            logits = _compute(context, rest, keeper, progress, watch=request.watch)
            runner.pace.observe(rest, time.perf_counter() - computing)
            if alone and keeper.is_on:
                runner.kept.keep_logits(Origin(caller, alone), steps[-1], logits)
        finally:
            keeper.note_use()
    grafted, reason = rest[0].start if rest else prompt.token_count, hit.miss_reason
    if reason and reason.kind == "nothing stored" and not named:
        reason = _with_the_templates_cause(reason, prompt, steps, request.tokenizer)
    result = Result(
        logits=logits.native,
        logits_sha256=logits.digest().hex,
        grafted=grafted,
        computed=prompt.token_count - grafted,
        artifact=hit.artifact,
        miss_reason=reason,
        seconds=time.perf_counter() - request.started,
    )
    if request.is_counted and not (named and isinstance(named.source, Archive)):
        where = named.namespace if named else namespace, runner.fingerprint.digest
        if grafted:
            connection.usage.hit(*where, hit.stored, grafted)
        elif reason:
            connection.usage.miss(*where, reason)
        connection.usage.prompt(
            *where,
            hit.stored,
            total=prompt.token_count,
            from_memory=grafted - hit.from_registry,
            from_registry=hit.from_registry,
        )
    if hit.source:
        hit.source.start_deferred_writes()
    return Run(prompt, context, logits, result)


def _with_the_templates_cause(
    reason: MissReason, prompt: Prompt, steps: Sequence[Step], tokenizer: Tokenizer | None
) -> MissReason:
    if prompt._why_unshared:
        return MissReason(reason.kind, prompt._why_unshared)
    # A date in a later step would have let the first one match. The last step is never grafted.
    if len(steps) > 1 and dates.may_be_stated_in(steps[0], prompt, tokenizer):
        return MissReason(reason.kind, f"no deposit starts with this prompt, and {dates.advice(prompt)}")
    return reason


@contextmanager
def counting_named_miss(
    connection: Connection, target: Target | None, mine: Fingerprint, *, is_counted: bool
) -> Iterator[None]:
    """Count a failure of the block as a miss, if the call asked the registry for a graft."""
    if target is None or not is_counted or files.is_archive(target):
        yield
        return
    try:
        yield
    except NotFound as error:
        # A namespace that was mistyped must not appear in the statistics.
        if _namespace_of(connection, target) == connection.namespace:
            connection.usage.miss(connection.namespace, mine.digest, MissReason("nothing stored", str(error)))
        raise
    except (FingerprintMismatch, IntegrityError, StorageError, Unreachable) as error:
        connection.usage.miss(_namespace_of(connection, target), mine.digest, MissReason.of(error))
        raise


def _namespace_of(connection: Connection, target: Target) -> str:
    return Reference.parse(str(target), connection.namespace).namespace


class _Keeper:
    """Copies each computed step into memory while the next one runs, so that a device is not held up."""

    def __init__(
        self, runner: GraftingRunner, context: Context, steps: Sequence[Step], hit: graft.Hit, caller: Caller
    ) -> None:
        self._runner, self._context, self._steps, self._hit = runner, context, steps, hit
        self._origin = Origin(caller, hit.artifact)
        self._fingerprint = runner.fingerprint
        self.is_on = self._has_room = hit is not graft.FRESH and runner.kept.memory.limit > 0
        self._wanted = iter(restore_points.to_store(runner.engine.layout, steps)[hit.steps :])
        self._waiting: deque[tuple[Step, int, list[PendingChunk]]] = deque()
        self.note_use()

    def note_use(self) -> None:
        """Note the whole prompt as used, so that its last steps leave memory before its first."""
        if self.is_on:
            hit, kept, parts = self._hit, self._runner.kept, range(len(self._runner.engine.layout))
            grafted = hit.state.steps[: hit.steps] if hit.state else ()
            chunks: list[Chunk] = [chunk for step in grafted for part in step.parts for chunk in part]
            chunks += [
                c for s in self._steps[hit.steps :] for p in parts for c in kept.chunks(self._origin, s, p)
            ]
            kept.memory.use(chunks)

    def look(self) -> None:
        """If the model has changed, this call keeps nothing."""
        runner = self._runner
        if self.is_on and (runner.has_changed() or runner.fingerprint != self._fingerprint):
            self.is_on = self._has_room = False
            runner.kept.forget()

    def export(self, step: Step) -> None:
        self.store()
        for part, wanted in enumerate(next(self._wanted)):
            if self._has_room and wanted and not self._runner.kept.chunks(self._origin, step, part):
                self._waiting.append((step, part, list(self._context.export(part))))

    def store(self) -> None:
        while self._waiting and self._has_room:
            step, part, pending = self._waiting.popleft()
            contents = [content() for content in pending]
            self._has_room = self._runner.kept.keep(self._origin, step, part, contents, self._context.ring)


def _compute(
    context: Context, steps: Sequence[Step], keeper: _Keeper, progress: Progress | None, *, watch: bool
) -> Logits:
    look = keeper.look if progress and watch else lambda: None
    for step in steps[:-1]:
        context.advance(step.tokens)
        look()
        keeper.export(step)
        if progress:
            progress(step.end, steps[-1].end)
    logits = context.run(steps[-1].tokens)
    look()
    keeper.export(steps[-1])
    keeper.store()
    return logits
