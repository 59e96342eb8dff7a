"""Answering a lookup from what this process holds and remembers, or else by asking the registry."""

import threading
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from weakref import WeakValueDictionary

from cachetools import LRUCache

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.catalog import Catalog
from kvgraft.catalog.lookups import PrefixQuery, PrefixReply
from kvgraft.connection.usage import UsageReporter
from kvgraft.connection.watch import StoredKeys, View
from kvgraft.errors import IntegrityError
from kvgraft.formats.artifact import Artifact

_HELD_BYTES = 32 * limits.MIB
_MOST_OFFERED = 4


@dataclass(frozen=True, slots=True)
class LookupAnswer:
    """A lookup's reply, and the artifact that it stands for."""

    reply: PrefixReply
    found: Artifact | IntegrityError | None
    """Well formed and signed, or why not. It may not be trusted."""


def _size(artifact: Artifact) -> int:
    return len(artifact.data) + sum(len(found.envelope) for found in artifact.attestations)


class HeldArtifacts:
    """The artifacts that lookups have lately found, which the registry then need not send again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_digest: LRUCache[str, Artifact] = LRUCache(_HELD_BYTES, _size)
        self._by_step: WeakValueDictionary[str, Artifact] = WeakValueDictionary()

    def get(self, digest: str) -> Artifact | None:
        with self._lock:
            return self._by_digest.get(digest)

    def likeliest_for(self, step_keys: Sequence[str]) -> dict[str, Artifact]:
        """Return the few that share the most steps with a prompt, by digest."""
        found: dict[str, Artifact] = {}
        with self._lock:
            if not step_keys or step_keys[0] not in self._by_step:
                return found
            for key in reversed(step_keys):
                artifact = self._by_step.get(key)
                if artifact and len(found) < _MOST_OFFERED:
                    found[artifact.digest] = artifact
        return found

    def add(self, artifact: Artifact, matched_steps: int) -> None:
        """Hold an artifact that the registry gave as its best for so many steps."""
        if artifact.kind != "state" or _size(artifact) > _HELD_BYTES:
            return
        keys = [step.key for step in artifact.state.steps]
        with self._lock:
            if self._by_digest.get(artifact.digest) is not artifact:
                self._by_digest[artifact.digest] = artifact
                self._by_step.update(dict.fromkeys(keys, artifact))
            # Where several share a step, the registry gives the same one again.
            for last_matched in keys[:matched_steps][-1:]:
                self._by_step[last_matched] = artifact

    def clear(self) -> None:
        """Drop them all. No remembered hit can be used without its artifact."""
        with self._lock:
            self._by_digest.clear()
            self._by_step.clear()


class Answers:
    """Answers lookups. While a namespace is watched, a question that was asked before is not sent again."""

    def __init__(self, catalog: Catalog, held: HeldArtifacts, usage: UsageReporter) -> None:
        self._catalog = catalog
        self._held = held
        self._usage = usage

    def get(self, query: PrefixQuery, view: View | None, *, fail_fast: bool) -> LookupAnswer:
        """Answer from the view of a watch if that is possible, and otherwise ask the registry."""
        if view is None:
            return self._ask(query, fail_fast)
        depth = _greatest_depth(query, view.keys)
        if answer := self._remembered(query, view, depth):
            self._count(query, answer)
            return answer
        # If the namespace changes meanwhile, this view is dropped, and the answer with it.
        answer = self._ask(query, fail_fast)
        if answer.reply.matched_steps <= depth:
            _remember(query, view, depth, answer)
        return answer

    def _remembered(self, query: PrefixQuery, view: View, depth: int) -> LookupAnswer | None:
        if not depth and view.keys is not None and Digest(query.opening).raw not in view.keys:
            return LookupAnswer(PrefixReply(), None)
        with view.lock:
            reply = view.answers.get(_question(query, depth, opening=""))
            if reply is None:
                reply = view.answers.get(_question(query, depth, query.opening))
        if reply is None:
            return None
        if not reply.is_hit:
            return LookupAnswer(reply, None)
        held = self._held.get(reply.held_manifest)
        if held and {found.digest for found in held.attestations} == {*reply.held_attestations}:
            return LookupAnswer(reply, held)
        return None

    def _count(self, query: PrefixQuery, answer: LookupAnswer) -> None:
        """Count what the registry would have counted, had the lookup been sent."""
        found = answer.found
        is_first_page = not query.page_token
        if isinstance(found, Artifact) and found.kind == "state":
            if is_first_page:
                steps = found.state.steps[: answer.reply.matched_steps]
                tokens = sum(step.tokens for step in steps)
                size = sum(chunk.size for step in steps for part in step.parts for chunk in part)
                self._usage.unsent_lookup(query.namespace, "hit", tokens, size)
            self._usage.record_use(query.namespace, found.digest)
        elif is_first_page:
            self._usage.unsent_lookup(query.namespace, answer.reply.miss_kind)

    def _ask(self, query: PrefixQuery, fail_fast: bool) -> LookupAnswer:
        offered = self._held.likeliest_for(query.step_keys)
        envelopes = {found.digest: found.envelope for each in offered.values() for found in each.attestations}
        held = [*offered, *envelopes][: limits.BATCH]
        reply = self._catalog.lookups.find(query, held, fail_fast=fail_fast)
        if not reply.is_hit:
            return LookupAnswer(reply, None)
        try:
            artifact = _completed(reply, offered, envelopes)
        except IntegrityError as error:
            return LookupAnswer(reply, error)
        self._held.add(artifact, 0 if query.page_token else reply.matched_steps)
        return LookupAnswer(reply, artifact)


def _greatest_depth(query: PrefixQuery, stored: StoredKeys | None) -> int:
    """Return a number of steps that no match can exceed. The steps after them do not affect the answer."""
    if stored is None:
        return len(query.step_keys)

    def is_missing(key: str) -> bool:
        return bytes.fromhex(key.removeprefix("sha256:")) not in stored

    return bisect_left(query.step_keys, True, key=is_missing)


def _question(query: PrefixQuery, depth: int, opening: str) -> bytes:
    """Hash all that decides a lookup's answer. A step's key stands for all the steps before it."""
    last_key = query.step_keys[depth - 1] if depth else ""
    decisive = (last_key, opening, query.depositors, query.replayers, query.replays, query.page_token)
    return sha256(repr(decisive).encode()).digest()


def _remember(query: PrefixQuery, view: View, depth: int, answer: LookupAnswer) -> None:
    if isinstance(answer.found, IntegrityError):
        return
    if answer.found is None:
        # The opening decides how a miss is explained.
        question = _question(query, depth, query.opening)
        reply = answer.reply
    else:
        question = _question(query, depth, opening="")
        reply = PrefixReply(
            matched_steps=answer.reply.matched_steps,
            next_page_token=answer.reply.next_page_token,
            is_hit=True,
            held_manifest=answer.found.digest,
            held_attestations=[found.digest for found in answer.found.attestations],
        )
    with view.lock:
        view.answers[question] = reply


def _completed(reply: PrefixReply, offered: dict[str, Artifact], held: dict[Digest, bytes]) -> Artifact:
    """Put together what the registry sent and what it left out."""
    known = offered.get(reply.held_manifest)
    if (reply.held_manifest and not known) or not held.keys() >= {*reply.held_attestations}:
        raise IntegrityError("the registry left out part of an artifact that this client does not hold")
    envelopes = [*(held[Digest(digest)] for digest in reply.held_attestations), *reply.attestations]
    if known and {found.envelope for found in known.attestations} == {*envelopes}:
        return known
    return Artifact.received(known.data if known else reply.manifest, envelopes)
