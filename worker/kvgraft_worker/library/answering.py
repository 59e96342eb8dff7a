"""Answering a question from one entry or one page, or with the plain model."""

import time
from dataclasses import dataclass, replace

from kvgraft.errors import LimitExceeded, NotFound, TrustError
from kvgraft_worker.library import adapting, answer_receipts, finding, reading_out
from kvgraft_worker.library.attempts import Attempts
from kvgraft_worker.library.finding import EntryMatch
from kvgraft_worker.library.pages import citing
from kvgraft_worker.library.programs import evidence, tracing
from kvgraft_worker.library.programs.sandbox import Rejected
from kvgraft_worker.library.results import Answer, Mode
from kvgraft_worker.library.storage.index import Index
from kvgraft_worker.library.workspace import Workspace

DECLINED = (Rejected, TrustError, NotFound, LimitExceeded)


@dataclass(frozen=True, slots=True)
class AnswerOptions:
    """How one question may be answered. `Library.ask` says what each option does."""

    most: int
    """The most tokens that a free reply may have."""
    threshold: float | None
    """The least confidence of a match by meaning. With None, only a proved match counts."""
    fresh: bool = False
    read_out: bool = False
    adapt: bool = False
    verified_only: bool = False


def from_entry(space: Workspace, match: EntryMatch, question: str, started: float) -> Answer:
    """Answer by running an entry's program, without generating a token."""
    entry = match.entry
    verification = space.store.require_verified(entry)
    is_own = match.arguments == entry.values
    is_proved = match.confidence is None
    if is_proved or is_own:
        weighed = evidence.weigh(space.sandbox, entry.problem, match.arguments)
        output = weighed.answer
        doubt = weighed.doubt
    else:
        output = tracing.solve(space.sandbox, entry.program, match.arguments)
        doubt = None
    if not is_proved and finding.is_absurd(question, entry, output):
        raise Rejected(f"for these values its program gives {output:.40}, which is no count")
    mode: Mode = "matched"
    if is_proved:
        mode = "recurrence" if is_own else "transfer"
    receipt = answer_receipts.of_match(
        space.home, mode, question, output, match, verification, verified=is_proved and not doubt
    )
    return Answer(
        answer=output,
        mode=mode,
        entry=entry.id,
        citation=None,
        reason=doubt if is_proved else None,
        decode_tokens=0,
        tokens_grafted=0,
        tokens_computed=0,
        seconds_to_first_token=time.perf_counter() - started,
        artifact=verification.subject,
        prompt_sha256="",
        logits_sha256="",
        confidence=match.confidence,
        alignment=match.slots,
        receipt=receipt,
    )


def _why_not(current: Index, options: AnswerOptions) -> str:
    """Say why nothing in the library answers the question."""
    same = (
        "no entry asks the same thing"
        if options.threshold is not None
        else "no entry is proved to ask the same thing"
    )
    return same + (", and no page is near enough" if current.files and not options.verified_only else "")


def ask(space: Workspace, question: str, options: AnswerOptions) -> Answer:
    """Answer from a matching entry, or else a page, an adapted entry or, last, the plain model."""
    started = time.perf_counter()
    attempts = Attempts(lambda: space.worker, space.store, fresh=options.fresh)
    space.check_embedder()
    match = finding.find(space, question, options.threshold)
    if not (match or options.verified_only) and (page := citing.cite(space, space.store.load(), question)):
        reply = attempts.run(page, question, "", options.most)
        return attempts.answer(reply, "page", str(page), citation=page)
    if match:
        try:
            found = from_entry(space, match, question, started)
            if options.verified_only and not found.verified:
                raise Rejected(str(found.reason))
            if not options.read_out:
                return found
            reading_out.read_out(attempts, match.entry, match.arguments, question)
            spent = attempts.answer(found.answer, found.mode, found.entry, reason=found.reason)
            return replace(
                spent, confidence=found.confidence, alignment=found.alignment, receipt=found.receipt
            )
        except DECLINED as error:
            reason = f"the entry {match.entry.id} matches, but {error}"
    else:
        current = space.store.load()
        reason = _why_not(current, options)
        if options.adapt and (near := finding.nearest(space, current, question)):
            try:
                found = adapting.adapt(space, attempts, near[0], question, options.most)
                if found.verified or not options.verified_only:
                    return found
                reason = str(found.reason)
            except DECLINED as error:
                reason += f", and adapting the entry {near[0].id} failed: {error}"
    reply = "" if options.verified_only else attempts.run(None, question, "", options.most)
    return attempts.answer(reply, "unverified", reason=reason)
