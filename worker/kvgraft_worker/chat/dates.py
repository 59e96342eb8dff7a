"""Finding the date that a template has written into a prompt's tokens, and changing it.

A stored prompt has no messages any more. Its text cannot be tokenised again either, since a message's text
may look like a control token. So sample chats are rendered for both dates, and the tokens in which they
differ are looked for in the prompt, together with a few of the template's own on each side.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import product, takewhile

import msgspec

from kvgraft.errors import InvalidInput
from kvgraft.formats.attestation import ChatFacts, Deposit
from kvgraft.formats.schedule import Step
from kvgraft_worker.base.prompt import Prompt, Tokenizer
from kvgraft_worker.chat import clock
from kvgraft_worker.chat.clock import ChatTime
from kvgraft_worker.chat.messages import Turn
from kvgraft_worker.chat.template import QUESTION, SAMPLE_TOOLS, Template

_UNRECORDED_DATE = datetime(2025, 1, 1)
"""The fixed date that a stored chat may state, if its deposit records none."""
_TOKENS_BEFORE = 6
_TOKENS_AFTER = 1


@dataclass(frozen=True, slots=True)
class _Change:
    """The tokens that state one date, and those that state another in their place."""

    old: list[int]
    new: list[int]
    usual_place: int | None
    """Where they stand in a prompt, if only the template's own text comes before them."""
    date: range
    """The positions in `old` of the date itself, without the template's words around it."""


def is_asked_for(tokenizer: Tokenizer | None) -> bool:
    """Whether the template can state a date at all."""
    return tokenizer is not None and clock.ASKS_FOR_THE_DATE in tokenizer.template


def other_than(time: datetime) -> datetime:
    """A time whose year, month, day, weekday, hour, minute and second all differ."""
    shift = timedelta(days=401, hours=1, minutes=1, seconds=1)
    return time + shift if time < datetime.max - shift else time - shift


def _shared(first: Iterable[int], second: Iterable[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _samples(tokenizer: Tokenizer, time: datetime) -> list[str]:
    """The texts of some short chats, in which each message is `QUESTION`."""
    texts = []
    for opening, tools in product(([Turn("system", QUESTION)], []), (None, SAMPLE_TOOLS)):
        with suppress(InvalidInput):
            texts.append(Template(tokenizer, tools, time=time).render([*opening, Turn("user", QUESTION)]))
    return texts


def as_stated(present: ChatTime, tokenizer: Tokenizer | None) -> ChatTime:
    """The present, with its time of day only if that is pinned or changes what the template writes."""
    if present.is_pinned:
        return present
    if tokenizer is None or not is_asked_for(tokenizer):
        return ChatTime(present.midnight)
    states_the_time = _samples(tokenizer, present.midnight) != _samples(tokenizer, present.end_of_hour)
    return present if states_the_time else ChatTime(present.midnight)


def _frames(tokenizer: Tokenizer, time: datetime) -> list[tuple[bool, list[int]]]:
    """The template's own tokens around the messages of some chats, and whether each run opens its chat."""
    frames = []
    for text in _samples(tokenizer, time):
        for number, frame in enumerate(text.split(QUESTION)):
            # Line breaks at a text's end can be other tokens than they are before a message.
            tokens = tokenizer.encode_rendered(frame + "A", joined=bool(number))
            frames.append((not number, tokens[:-1]))
    return frames


def _changes(tokenizer: Tokenizer, old: datetime, new: datetime) -> Iterator[_Change]:
    frames = (_frames(tokenizer, time) for time in (old, new, other_than(old)))
    for (opens, before), (_, after), (_, unlike) in zip(*frames, strict=False):
        if before == unlike:
            continue
        # The whole date is taken, and not only the digits that change.
        first = min(_shared(before, after), _shared(before, unlike))
        behind = min(_shared(before[::-1], after[::-1]), _shared(before[::-1], unlike[::-1]))
        start = max(first - _TOKENS_BEFORE, 0)
        date = range(first - start, len(before) - behind - start)
        behind = max(behind - _TOKENS_AFTER, 0)
        yield _Change(
            old=before[start : len(before) - behind],
            new=after[start : len(after) - behind],
            usual_place=start if opens else None,
            date=date,
        )


def _place(change: _Change, tokens: Sequence[int]) -> int | None:
    """Return where a change applies, or None if that is not certain: a message may quote the same words."""
    size = len(change.old)
    starts = (at for at, token in enumerate(tokens) if token == change.old[0])
    places = [at for at in starts if tokens[at : at + size] == change.old]
    if change.usual_place in places:
        return change.usual_place
    return places[0] if len(places) == 1 else None


def stated(prompt: Prompt, tokenizer: Tokenizer, candidates: Iterable[datetime]) -> str:
    """The one of `candidates` that the template has written into a prompt. Empty if there is none."""
    tokens = prompt.token_ids
    for time in candidates if is_asked_for(tokenizer) else ():
        if any(_place(change, tokens) is not None for change in _changes(tokenizer, time, time)):
            return str(ChatTime(time))
    return ""


def may_be_stated_in(step: Step, prompt: Prompt, tokenizer: Tokenizer | None) -> bool:
    """Whether one step of a prompt has any of its date. True too if the date's place is not known."""
    if tokenizer is None or not prompt.date:
        return False
    time = clock.parse(prompt.date, "a prompt's date")
    tokens = prompt.token_ids
    for change in _changes(tokenizer, time, days_around(time)[1]):
        if (place := _place(change, tokens)) is not None:
            return step.start < place + change.date.stop and place + change.date.start < step.end
    return True


def advice(prompt: Prompt) -> str:
    """What a prompt's date means for a lookup. Whether a deposit with another date exists is not known."""
    if prompt.facts.date_is_pinned:
        return (
            f"the chat template states the date, which is pinned to {prompt.date}, so a deposit with another "
            "date cannot match: if you have one, deposit it again with this date, or ask it by name"
        )
    return (
        f"the chat template states the date, {prompt.date}, so a deposit with another date cannot match: "
        "if you have one, renew it with `kvgraft rebuild`, ask it by name, or pin the date with "
        "KVGRAFT_CHAT_DATE"
    )


def days_around(time: datetime) -> list[datetime]:
    """The dates that a server in any zone may have stated, at `time` or on the day before."""
    midnight = datetime(time.year, time.month, time.day)
    found = []
    for days in (0, -1, 1, -2):
        with suppress(OverflowError):
            found.append(midnight + timedelta(days=days))
    return found


def facts_of(claim: Deposit, prompt: Prompt, tokenizer: Tokenizer | None) -> ChatFacts:
    """What a deposit says of its chat. If it says nothing, the date is looked for in the tokens."""
    if claim.chat is not None or tokenizer is None or not is_asked_for(tokenizer):
        return claim.chat or ChatFacts()
    candidates = [_UNRECORDED_DATE]
    with suppress(InvalidInput):
        candidates += days_around(clock.parse(claim.time, "the deposit's time"))
    return ChatFacts(date=stated(prompt, tokenizer, candidates))


def is_stale(prompt: Prompt, tokenizer: Tokenizer | None, now: ChatTime) -> bool:
    """Whether a prompt would have other tokens if its messages were rendered `now`."""
    try:
        return renewed(prompt, tokenizer, now).token_ids != prompt.token_ids
    except InvalidInput:  # It has another date, in a place that is not known.
        return True


def states_the_time(prompt: Prompt, tokenizer: Tokenizer | None, now: ChatTime) -> bool:
    """Whether a prompt's tokens would change in the course of a day."""
    at_midnight = renewed(prompt, tokenizer, ChatTime(now.midnight))
    afternoon = now.midnight.replace(hour=13, minute=59, second=59)
    return is_stale(at_midnight, tokenizer, ChatTime(afternoon))


def _has_another_date(facts: ChatFacts, now: ChatTime) -> bool:
    """Whether a chat was rendered at another moment than `now`.

    A pinned date gives way only to another that is pinned.
    """
    if facts.date_is_pinned and not now.is_pinned:
        return False
    return bool(facts.date) and facts.date != str(now)


def renewed(prompt: Prompt, tokenizer: Tokenizer | None, now: ChatTime) -> Prompt:
    """The prompt as its messages would be rendered `now`."""
    facts = prompt.all_facts()
    if tokenizer is None or not _has_another_date(facts, now):
        return prompt
    tokens = prompt.token_ids
    for change in _changes(tokenizer, clock.parse(facts.date, "a deposit's date"), now.time):
        place = _place(change, tokens)
        if place is not None and (segments := _replaced(prompt, place, change)):
            dated = msgspec.structs.replace(facts, date=str(now), date_is_pinned=now.is_pinned)
            return replace(prompt, segments=segments).with_facts(dated)
    raise InvalidInput(
        f"this prompt states the date {facts.date}, and kvgraft cannot tell where: "
        "deposit its source files again"
    )


def _replaced(prompt: Prompt, place: int, change: _Change) -> list[list[int]] | None:
    """The segments after a change. None if the tokens that change are not all in one of them."""
    ahead = _shared(change.old, change.new)
    behind = _shared(change.old[ahead:][::-1], change.new[ahead:][::-1])
    start = place + ahead
    count = len(change.old) - ahead - behind
    segments = [list(segment) for segment in prompt]
    for segment in segments:
        if 0 <= start <= len(segment) - count:
            segment[start : start + count] = change.new[ahead : len(change.new) - behind]
            return segments
        start -= len(segment)
    return None
