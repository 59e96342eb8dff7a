"""A registry, seen through this machine's trust. `Registry` and the worker are both built on it."""

import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, cast

from kvgraft.base import backoff, files
from kvgraft.base.digest import Digest
from kvgraft.config import environment
from kvgraft.config.home import Home
from kvgraft.connection import purging
from kvgraft.connection.answers import Answers
from kvgraft.connection.delegations import FRESH_SECONDS, Delegations
from kvgraft.connection.log_follower import LogFollower, is_pinned
from kvgraft.connection.misses import MissReason
from kvgraft.connection.outage import Outage
from kvgraft.connection.refusals import RefusalGuard
from kvgraft.connection.tags import HighestCounters, Tags
from kvgraft.connection.tally import Tally
from kvgraft.connection.watch import Watch
from kvgraft.errors import (
    Conflict,
    Denied,
    IntegrityError,
    InvalidInput,
    KvgraftError,
    NotFound,
    TrustError,
    Unreachable,
)
from kvgraft.formats import fingerprint, manifest
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Attestation, Claim, Deposit, Dispute, Tag
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.log_format import Inclusion, Receipt
from kvgraft.formats.reference import Reference, check_name
from kvgraft.rpc.service import Service, pages
from kvgraft.transfer import archive
from kvgraft.transfer.cache import LocalCache
from kvgraft.transfer.cached_source import CachedSource
from kvgraft.transfer.download import Download
from kvgraft.transfer.source import ArtifactWithSource, ChunkSource, latest
from kvgraft.transfer.upload import Upload
from kvgraft.trust.decision import Trust
from kvgraft.trust.notices import Disputed
from kvgraft.v1 import registry_pb2 as pb

Target: TypeAlias = str | os.PathLike[str]
"""A reference, or the path of an archive."""

Purpose: TypeAlias = Literal["", "pull", "graft"]

R = TypeVar("R")

_TAG_ATTEMPTS = 20
_REFUSED_SECONDS = 0.5


def _close_all(watches: dict[str, Watch]) -> None:
    for watch in list(watches.values()):
        watch.close()


class Connection:
    def __init__(self, service: Service, home: Home, namespace: str) -> None:
        self.home = home
        self.namespace = check_name(namespace, "namespace")
        # Filed by address: whatever else names a registry, the registry itself could change.
        self.folder = home.path / "registries" / Digest.of(os.fsencode(service.address)).hex[:32]
        purging.finish_earlier(home)
        if not service.local:
            service = RefusalGuard(service, home, self.folder)
        self.service = service
        self.cache = None if service.local else LocalCache.of(home)
        self.answers = Answers(service)
        if isinstance(service, RefusalGuard):
            service.on_refusal = self.answers.forget
        self._watches: dict[str, Watch] = {}
        self._watching = not service.local and environment.watches()
        # At the latest when the program ends, so that the last lookups are reported.
        self._close_watches = weakref.finalize(self, _close_all, self._watches)
        self.log = LogFollower(service, home, self.folder)
        self.delegations = Delegations(service, home, self.folder)
        self.tags = Tags(service, home, self.folder / "tags")
        # Automatic grafts leave a server alone while it has one. Other calls try it, and report its error.
        self.registry_outage: Outage[MissReason] = Outage()
        self.bucket_outage: Outage[MissReason] = Outage()
        self._counting = environment.reports_stats()
        self.tally = Tally(service, self.registry_outage, enabled=self._counting)

    def close(self) -> None:
        self.tally.close()
        self._close_watches()
        self.registry_outage.close()
        self.bucket_outage.close()
        if self.cache:
            self.cache.writer.shutdown()
        self.service.close()

    def watch(self, namespace: str) -> Watch | None:
        if self._watching and namespace not in self._watches:
            self._watches.setdefault(
                namespace,
                Watch(self.service, namespace, partial(self.log.told, namespace), counting=self._counting),
            )
        return self._watches.get(namespace)

    def trust(self, namespace: str, inclusion: Inclusion | None = None, *, offline: bool = False) -> Trust:
        """The policy as the file has it now, and the log's notices, read first unless `offline`."""
        policy = self.home.policy()
        if not offline:
            self.log.keep_current(namespace, policy.longest_offline())

        def logged(found: Attestation[Claim]) -> Iterator[tuple[KeyId, int]]:
            if inclusion and found.digest in inclusion.entries:
                yield inclusion.log_key, inclusion.entries[found.digest].index
            proven = self.log.remembered_receipt(namespace, found.digest).open()
            if found.digest in proven.entries:
                yield proven.log_key, proven.entries[found.digest].index

        known = self.log.known()
        damage = self.log.doubt(namespace, known)
        own, delegations = self.home.own_key() if damage else None, []
        if policy.roots:
            if not offline:
                self.delegations.refresh(namespace, FRESH_SECONDS)
            distrusted = self.home.distrusted()
            delegations = [d for d in self.delegations.known(namespace) if d.claim.key not in distrusted]
        now = self.now(namespace) if delegations else time.time()
        return Trust(policy, known.notices, namespace, logged, damage, own, delegations, now)

    def now(self, namespace: str) -> float:
        """The time by which a delegation expires: the later of this machine's and the registry's."""
        return max(time.time(), self.log.registry_now(namespace, self.log.known()))

    def has_new_delegations(self, namespace: str) -> bool:
        """Asked after a refusal, so that a new or renewed builder counts at once."""
        return bool(self.home.policy().roots) and self.delegations.refresh(namespace, _REFUSED_SECONDS)

    def receipt(self, resolved: ArtifactWithSource) -> Receipt:
        """Proof that all of an artifact's attestations are in the registry's log."""
        digests = [found.digest for found in resolved.artifact.attestations]
        receipt = self.log.receipt(resolved.namespace, digests)
        if not receipt.open().entries.keys() >= {*digests}:
            raise IntegrityError(
                f"an attestation of {resolved.artifact.digest.short} is not in the registry's log"
            )
        return receipt

    def logged_before(self, namespace: str, found: Attestation[Claim], moment: float | None) -> bool:
        if moment is None:
            return True
        entry = self.log.receipt(namespace, [found.digest]).open().entries.get(found.digest)
        return bool(entry and entry.body and entry.body.time < moment)

    def listing(self, namespace: str, **filters: Any) -> Iterator[pb.ArtifactSummary]:
        request = pb.ListArtifactsRequest(namespace=namespace, **filters)
        return (
            row for page in pages(self.service, request, pb.ListArtifactsResponse) for row in page.artifacts
        )

    def used_namespaces(self, *, with_stats: bool = False) -> list[str]:
        """Those that the caller can read and that have held anything or, `with_stats`, have had a miss."""
        request = pb.ListNamespacesRequest(with_stats=with_stats)
        listed = pages(self.service, request, pb.ListNamespacesResponse)
        return [name for page in listed for name in page.namespaces]

    def namespaces(self) -> list[str]:
        return self.used_namespaces() or [self.namespace]

    def is_encrypted(self, namespace: str) -> bool:
        """As far as the log has been read."""
        return purging.is_encrypted(self.home, self.folder, namespace)

    def source(self, namespace: str, purpose: Purpose = "") -> ChunkSource:
        """A look, such as `verify`, is at the registry's own copy, and so passes the cache by."""
        download = Download(self.service, namespace)
        if self.cache is None or not purpose:
            return download
        return CachedSource(self.cache, download, must_keep=purpose == "pull")

    def get(self, namespace: str, digest: str, purpose: Purpose = "", *, offline: bool = False) -> Artifact:
        """If `offline` is allowed, the local cache stands in for a registry that does not answer."""
        scope = purging.scope(self.folder, namespace)
        kept = self.cache.artifact(scope, digest) if self.cache and offline else None
        request = pb.GetArtifactRequest(
            namespace=namespace, digest=digest, purpose=purpose, formats=manifest.FORMATS
        )
        try:
            reply = self.service.call(request, pb.GetArtifactResponse, fail_fast=kept is not None)
        except Unreachable as error:
            if kept is None:
                raise
            if why := self._why_not_offline(namespace, kept):
                raise Unreachable(f"{error}; the copy in the local cache cannot be used: {why}") from None
            return kept
        artifact = Artifact.received(reply.artifact)
        if self.cache and purpose and not self.is_encrypted(namespace):
            self.cache.keep_artifact(scope, artifact)
        if not artifact.digest.startswith(digest):
            raise IntegrityError(f"asked for {digest:.19}, the registry sent {artifact.digest.short}")
        return artifact

    def _why_not_offline(self, namespace: str, kept: Artifact) -> str:
        """Why a cached artifact may have been withdrawn without this home's having recorded it."""
        if purging.awaits_removal(self.home, purging.scope(self.folder, namespace)):
            return "it may have been erased"
        if self.home.own_key() in {found.signer for found in kept.claims(Deposit)}:
            return ""
        why = self.log.unrecorded(namespace, self.log.known())
        return why and f"its key may be revoked, since {why}"

    def resolve(
        self, target: Target, purpose: Purpose = "", *, only: str = "", check_tags: bool = True
    ) -> list[ArtifactWithSource]:
        """What a target names: for a tag, an artifact for each fingerprint, newest first.

        `only` keeps the fingerprints that start with it. Tags are checked against the trust policy here.
        The artifacts are not: that is `check`.
        """
        if files.is_archive(target):
            opened = archive.Archive(Path(target))
            return [
                ArtifactWithSource(opened.artifact, opened, self.namespace, str(target), opened.inclusion)
            ]
        reference = Reference.parse(cast(str, target), self.namespace)
        try:
            return self._resolve(reference, purpose, only, check_tags)
        except NotFound:
            self.hear_of_erasures(reference.namespace)
            raise

    def hear_of_erasures(self, namespace: str) -> None:
        """Read the log if this home has read it before, since only then can it hold anything from there."""
        with suppress(KvgraftError):
            if (position := self.log.known().position) and namespace in position.cursors:
                self.log.sync(namespace, fail_fast=True)

    def _resolve(
        self, reference: Reference, purpose: Purpose, only: str, check_tags: bool
    ) -> list[ArtifactWithSource]:
        if reference.digest:
            artifact = self.get(reference.namespace, reference.digest, purpose, offline=True)
            return [self._with_source(reference, artifact, purpose)]
        known = self.tags.seen(reference)
        entries = select(self.tags.entries(reference), only, reference)
        if check_tags:
            entries = self._trusted(entries, known)
        return [self._tagged(reference, entry, purpose) for entry in entries]

    def resolve_for(
        self,
        target: Target,
        mine: Fingerprint,
        *,
        any_machine: bool = False,
        trusted: bool = True,
        tokenizer_fits: Callable[[Digest | None], bool] = lambda _: True,
    ) -> ArtifactWithSource:
        """The trusted artifact that this machine can graft, or an error that says why there is none.

        A replay needs no trust, and does not count as a use.
        """
        try:
            found = self.resolve(target, "graft" if trusted else "", only=mine.digest, check_tags=trusted)
        except _OtherFingerprints:
            found = self.resolve(target, check_tags=trusted)
        nearest = min(found, key=lambda resolved: mine.distance(resolved.artifact.fingerprint))
        if trusted:
            nearest = self.checked(nearest)
        if Fingerprint(nearest.artifact.state.fingerprint).digest != mine.digest and not any_machine:
            if not trusted:
                otherwise = "replay it on a machine that matches"
            elif not tokenizer_fits(latest(found).artifact.state.tokens.tokenizer):
                otherwise = (
                    "deposit its source files again, since this model has another tokenizer or template"
                )
            else:
                otherwise = self._if_not_a_depositor(nearest.namespace)
            raise fingerprint.mismatch(nearest.label, nearest.artifact.fingerprint, mine, otherwise)
        return nearest

    def _if_not_a_depositor(self, namespace: str) -> str:
        with suppress(KvgraftError):
            caller = self.service.call(pb.WhoAmIRequest(), pb.WhoAmIResponse, fail_fast=True).token
            may_write = {"write", "admin"} & {caller.grants.get(name) for name in (namespace, "*")}
            request = pb.ListSignersRequest(namespace=namespace)
            listed = self.service.call(request, pb.ListSignersResponse, fail_fast=True)
            active = [signer.key for signer in listed.signers if signer.status == "active"]
            if not may_write or (
                listed.restricted and self.home.own_key() not in [*active, *listed.delegates]
            ):
                return f"ask somebody who may deposit in {namespace} to rebuild it on a machine like this one"
        return ""

    def checked(self, resolved: ArtifactWithSource) -> ArtifactWithSource:
        """The same, with the deposit on which it is trusted. Raises if there is none."""
        return replace(resolved, deposit=self.check(resolved))

    def check(self, resolved: ArtifactWithSource) -> Attestation[Deposit]:
        """Return the deposit on which an artifact is trusted, or raise."""
        if disputes := resolved.artifact.claims(Dispute):
            self.home.record_notices(disputes=[Disputed.of(dispute) for dispute in disputes])
        if not isinstance(resolved.source, archive.Archive):
            try:
                return self.trust(resolved.namespace).check(resolved.artifact)
            except TrustError:
                if not self.has_new_delegations(resolved.namespace):
                    raise
            return self.trust(resolved.namespace).check(resolved.artifact)
        self._read_log_for_archive(resolved.namespace)
        # An archive from a registry that we follow is also judged as it would be there.
        proven = (
            resolved.inclusion if resolved.inclusion and is_pinned(self.home, resolved.inclusion) else None
        )
        origins = (
            {entry.body.namespace for entry in proven.entries.values() if entry.body} if proven else set()
        )
        doubt = self._doubt_of_other_logs(proven)

        def check_in(namespace: str) -> Attestation[Deposit]:
            trust = self.trust(namespace, resolved.inclusion, offline=True)
            if doubt:
                trust = replace(trust, damage=doubt, own=self.home.own_key())
            return trust.check(resolved.artifact)

        for namespace in sorted(origins - {resolved.namespace}):
            self._read_log_for_archive(namespace)
            check_in(namespace)
        return check_in(resolved.namespace)

    def _doubt_of_other_logs(self, proven: Inclusion | None) -> str:
        """Why another registry's notices may be missing. An archive can come from any of them."""
        position = self.log.known().position
        if proven and position and proven.log_key == position.log_key:
            return ""
        for each in self.home.logs.unrecorded():
            if each.registry != self.folder.name and not self.home.logs.recall(each):
                return "this home once could not record a notice from another registry"
        if proven and (failure := self.home.write_failure()):
            return f"it is from another registry, whose notices this home cannot record ({failure})"
        return ""

    def _read_log_for_archive(self, namespace: str) -> None:
        """An archive needs no right in the registry. Revocations can be read from any namespace."""
        longest = self.home.policy().longest_offline()
        self.has_new_delegations(namespace)
        try:
            self.log.keep_current(namespace, longest)
        except Denied as denied:
            try:
                self.log.keep_current(self.namespaces()[0], longest)
            except (Denied, Unreachable):
                self.log.continue_offline(namespace, longest, denied)

    def _trusted(self, entries: list[Attestation[Tag]], known: HighestCounters) -> list[Attestation[Tag]]:
        """Drop the entries that strangers signed, so that they cannot spoil a tag for everyone."""
        namespace = entries[0].claim.namespace
        trust = self.trust(namespace)
        if not all(map(trust.accepts, entries)) and self.has_new_delegations(namespace):
            trust = self.trust(namespace)
        trusted = [entry for entry in entries if trust.accepts(entry)]
        if not trusted:
            trust.check_tag(entries[0])
        for entry in trusted:
            self.tags.advance(entry, known)
        return trusted

    def _with_source(self, reference: Reference, artifact: Artifact, purpose: Purpose) -> ArtifactWithSource:
        source = self.source(reference.namespace, purpose)
        return ArtifactWithSource(artifact, source, reference.namespace, str(reference))

    def _tagged(self, reference: Reference, entry: Attestation[Tag], purpose: Purpose) -> ArtifactWithSource:
        artifact = self.get(reference.namespace, entry.subject, purpose)
        if artifact.fingerprint.digest != entry.claim.fingerprint:
            raise IntegrityError(f"the tag {reference} is signed for another fingerprint than its artifact's")
        return replace(self._with_source(reference, artifact, purpose), tag=entry)

    def commit(self, upload: Upload, artifact: Artifact, name: Reference | None) -> pb.CommitArtifactResponse:
        if name is None:
            return upload.commit(artifact)
        return self._with_tag(name, artifact, lambda envelope: upload.commit(artifact, envelope))

    def set_tag(self, name: Reference, artifact: Artifact) -> None:
        def send(envelope: bytes) -> pb.SetTagResponse:
            request = pb.SetTagRequest(namespace=name.namespace, attestation=envelope)
            return self.service.call(request, pb.SetTagResponse)

        self._with_tag(name, artifact, send)

    def _with_tag(self, name: Reference, artifact: Artifact, send: Callable[[bytes], R]) -> R:
        """Sign the tag's next value and send it, again if another writer took that counter first."""
        for _ in backoff.attempts(_TAG_ATTEMPTS):
            entry = self.tags.sign(name, artifact)
            try:
                reply = send(entry.envelope)
            except Conflict:
                if self.tags.counter(name) < entry.claim.counter:
                    raise
            else:
                self.tags.advance(entry, {})
                return reply
        raise Conflict(f"other writers keep moving the tag {name}: try again")


class _OtherFingerprints(NotFound):
    """The tag exists, but not for the fingerprint that was asked for."""


def select(entries: list[Attestation[Tag]], only: str, reference: Reference) -> list[Attestation[Tag]]:
    prefix = only.removeprefix("sha256:")
    chosen = [entry for entry in entries if entry.claim.fingerprint.hex.startswith(prefix)]
    held = ", ".join(entry.claim.fingerprint.short for entry in entries)
    if not chosen:
        raise _OtherFingerprints(f"{reference} has no fingerprint {only!r:.80}: it has {held}")
    if prefix and len(chosen) > 1:
        raise InvalidInput(f"the fingerprint {only} is ambiguous: {reference} has {held}")
    return chosen
