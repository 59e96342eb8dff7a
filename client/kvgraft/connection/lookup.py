"""Finding the trusted artifacts that start as a prompt does, and explaining a miss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.connection import purging
from kvgraft.connection.connection import Connection
from kvgraft.connection.misses import MissReason
from kvgraft.errors import IntegrityError
from kvgraft.formats import fingerprint, manifest
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.schedule import Step
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft.trust.decision import Trust
from kvgraft.v1 import registry_pb2 as pb

_MOST_PAGES = 64


@dataclass(frozen=True, slots=True)
class Match:
    resolved: ArtifactWithSource
    steps: int
    """How many of the prompt's steps the artifact holds."""

    @classmethod
    def of(cls, resolved: ArtifactWithSource, steps: Sequence[Step]) -> Self:
        """Counted against the prompt's own keys, whatever the registry says."""
        count = 0
        for ours, theirs in zip(steps, resolved.artifact.state.steps, strict=False):
            if (ours.key, len(ours.tokens)) != (theirs.key, theirs.tokens):
                break
            count += 1
        return cls(resolved, count)


class PrefixSearch:
    """Yields trusted matches, longest first. `reason` then says what stood in the way of a better one."""

    def __init__(
        self,
        connection: Connection,
        namespace: str,
        mine: Fingerprint,
        steps: Sequence[Step],
        opening: Digest,
        *,
        vouched_by: KeyId | None = None,
        formats: Sequence[int] = manifest.FORMATS,
    ) -> None:
        """With `vouched_by`, only what that key computed itself is found."""
        self._connection = connection
        self._namespace = namespace
        self._mine = mine
        self._steps = steps[: limits.CHUNKS]
        self._opening = opening
        self._vouched_by = vouched_by
        self._formats = formats
        self.reason = MissReason("nothing stored", f"no artifact in {namespace} starts with these tokens")

    def __iter__(self) -> Iterator[Match]:
        trust = self._connection.trust(self._namespace)
        request = pb.LookupPrefixRequest(
            namespace=self._namespace,
            step_keys=[step.key for step in self._steps],
            depositors=[self._vouched_by]
            if self._vouched_by
            else sorted(trust.depositors)[: limits.TRUSTED_KEYS],
            replayers=sorted(trust.replayers)[: limits.TRUSTED_KEYS],
            replays=0 if self._vouched_by else trust.replays,
            accept_replayed=bool(self._vouched_by),
            opening=self._opening,
            formats=self._formats,
        )
        # What a key is about to sign never rests on a remembered answer.
        seen, watch = set(), None if self._vouched_by else self._connection.watch(self._namespace)
        for _ in range(_MOST_PAGES):
            answer = self._connection.answers.get(request, watch, fail_fast=not self._vouched_by)
            if answer.found is None:
                is_refused = answer.reply.other_signers and not (self._vouched_by or request.page_token)
                if is_refused and self._connection.has_new_delegations(self._namespace):
                    yield from self
                    return
                self._explain(answer.reply, trust)
                return
            try:
                if isinstance(answer.found, IntegrityError):
                    raise answer.found
                match = self._checked(answer.found, trust)
            except IntegrityError as error:
                self.reason = MissReason.of(error)
            else:
                if match.steps and match.resolved.artifact.digest not in seen:
                    seen.add(match.resolved.artifact.digest)
                    yield match
            request.page_token = answer.reply.next_page_token

    def _checked(self, artifact: Artifact, trust: Trust) -> Match:
        if self._vouched_by:
            trust.check_vouched(artifact, self._vouched_by)
        else:
            trust.check(artifact)
        if artifact.fingerprint.digest != self._mine.digest:
            raise IntegrityError(f"the registry offered {artifact.digest.short}, of another fingerprint")
        if (cache := self._connection.cache) and not self._connection.is_encrypted(self._namespace):
            cache.keep_artifact_later(purging.scope(self._connection.folder, self._namespace), artifact)
        source = self._connection.source(self._namespace, "graft")
        return Match.of(
            ArtifactWithSource(artifact, source, self._namespace, artifact.digest.short), self._steps
        )

    def _explain(self, reply: pb.LookupPrefixResponse, trust: Trust) -> None:
        others = [fingerprint.parse(data) for data in reply.other_fingerprints]
        others = [other for other in others if other.digest != self._mine.digest]
        if reply.other_signers:
            signer = KeyId(reply.other_signers[0])
            if signer not in trust.depositors:
                why = f"was deposited by {trust.refusal(signer)}"
            else:
                lacks = f"lacks the {trust.replays} replays by other keys that the policy needs, or "
                why = f"{lacks if trust.replays else ''}is disputed"
            self.reason = MissReason("untrusted", f"this prefix {why}")
        elif others:
            detail = fingerprint.summarise_mismatch(self._mine.nearest(others), self._mine)
            self.reason = MissReason("another fingerprint", detail)
