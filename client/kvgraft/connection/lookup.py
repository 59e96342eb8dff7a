"""Finding the trusted artifacts that start as a prompt does, and explaining a miss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.catalog.lookups import PrefixQuery, PrefixReply
from kvgraft.connection.misses import MissReason
from kvgraft.connection.resolver import Resolver
from kvgraft.errors import IntegrityError
from kvgraft.formats import fingerprint
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft.trust.decision import Trust

_MOST_PAGES = 64


@dataclass(frozen=True, slots=True)
class Match:
    """An artifact that starts as a prompt does."""

    resolved: ArtifactWithSource
    steps: int
    """How many of the prompt's steps the artifact holds."""

    @classmethod
    def of(cls, resolved: ArtifactWithSource, steps: Sequence[Step]) -> Self:
        """Count the steps that are shared by the prompt's own keys, whatever the registry says."""
        count = 0
        for ours, theirs in zip(steps, resolved.artifact.state.steps, strict=False):
            if ours.key != theirs.key or len(ours.tokens) != theirs.tokens:
                break
            count += 1
        return cls(resolved, count)


class PrefixSearch:
    """Yields trusted matches, longest first. `reason` then says what stood in the way of a better one.

    With `vouched_by`, only what that key computed itself is found.
    """

    def __init__(
        self,
        resolver: Resolver,
        namespace: str,
        mine: Fingerprint,
        steps: Sequence[Step],
        opening: Digest,
        *,
        vouched_by: KeyId | None = None,
    ) -> None:
        self._resolver = resolver
        self._verifier = resolver.verifier
        self._namespace = namespace
        self._mine = mine
        self._steps = steps[: limits.CHUNKS]
        self._opening = opening
        self._vouched_by = vouched_by
        self.reason = MissReason("nothing stored", f"no artifact in {namespace} starts with these tokens")

    def __iter__(self) -> Iterator[Match]:
        trust = self._verifier.trust(self._namespace)
        query = self._query(trust)
        seen = set()
        for _ in range(_MOST_PAGES):
            answer = self._resolver.look_up(query, for_signing=self._vouched_by is not None)
            if answer.found is None:
                if self._has_new_delegate(query, answer.reply):
                    yield from self
                else:
                    self._explain(answer.reply, trust)
                return
            if isinstance(answer.found, Artifact) and self._verifier.record_disputes(answer.found):
                # They must also reach what later pages offer.
                trust = replace(trust, notices=self._verifier.home.notices())
            match = self._checked(answer.found, trust)
            if match and match.steps and match.resolved.artifact.digest not in seen:
                seen.add(match.resolved.artifact.digest)
                yield match
            query = replace(query, page_token=answer.reply.next_page_token)

    def _query(self, trust: Trust) -> PrefixQuery:
        own = self._vouched_by
        return PrefixQuery(
            namespace=self._namespace,
            step_keys=[step.key for step in self._steps],
            opening=self._opening,
            depositors=[own] if own else sorted(trust.depositors)[: limits.TRUSTED_KEYS],
            replayers=sorted(trust.replayers)[: limits.TRUSTED_KEYS],
            replays=0 if own else trust.replays,
            accept_replayed=own is not None,
        )

    def _has_new_delegate(self, query: PrefixQuery, miss: PrefixReply) -> bool:
        """Tell whether a prefix that only strangers have deposited is worth another search."""
        if self._vouched_by or query.page_token or not miss.other_signers:
            return False
        return self._verifier.refresh_delegations(self._namespace)

    def _checked(self, found: Artifact | IntegrityError, trust: Trust) -> Match | None:
        """Return what the registry offered as a match, or note in `reason` why it is refused."""
        try:
            if isinstance(found, IntegrityError):
                raise found
            if self._vouched_by:
                trust.check_vouched(found, self._vouched_by)
            else:
                trust.check(found)
            if found.fingerprint.digest != self._mine.digest:
                raise IntegrityError(f"the registry offered {found.digest.short}, of another fingerprint")
        except IntegrityError as error:
            self.reason = MissReason.of(error)
            return None
        if cache := self._resolver.cache_for(self._namespace):
            cache.keep_artifact_later(self._verifier.cache_scope(self._namespace), found)
        source = self._resolver.source(self._namespace, "graft")
        return Match.of(ArtifactWithSource(found, source, self._namespace, found.digest.short), self._steps)

    def _explain(self, miss: PrefixReply, trust: Trust) -> None:
        others = [fingerprint.parse(data) for data in miss.other_fingerprints]
        others = [other for other in others if other.digest != self._mine.digest]
        if miss.other_signers:
            signer = KeyId(miss.other_signers[0])
            if signer not in trust.depositors:
                why = f"was deposited by {trust.refusal(signer)}"
            elif trust.replays:
                why = f"lacks the {trust.replays} replays by other keys that the policy needs, or is disputed"
            else:
                why = "is disputed"
            self.reason = MissReason("untrusted", f"this prefix {why}")
        elif others:
            detail = fingerprint.summarise_mismatch(self._mine.nearest(others), self._mine)
            self.reason = MissReason("another fingerprint", detail)
