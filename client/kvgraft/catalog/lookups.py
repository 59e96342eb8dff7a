"""Looking up a prefix, and watching a namespace so that most lookups need not be sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvgraft.base.background import Cancellation
from kvgraft.catalog.group import CallGroup
from kvgraft.rpc.service import miss_kind, pages
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class PrefixQuery:
    """A question: which artifact, signed by these keys, holds the most of these steps?"""

    namespace: str
    step_keys: Sequence[str]
    opening: str
    """The digest of the prompt's first tokens, by which a miss is explained."""
    depositors: Sequence[str]
    replayers: Sequence[str]
    replays: int
    """How many of the replayers must have confirmed it."""
    accept_replayed: bool
    """Whether a depositor's replay counts as its deposit."""
    page_token: str = ""


@dataclass(frozen=True, slots=True)
class PrefixReply:
    """One artifact that starts as the prompt does, or why there is none.

    The registry leaves out what the client said that it holds, and names that by digest.
    """

    matched_steps: int = 0
    next_page_token: str = ""
    is_hit: bool = False
    manifest: bytes = b""
    attestations: Sequence[bytes] = ()
    held_manifest: str = ""
    held_attestations: Sequence[str] = ()
    other_signers: Sequence[str] = ()
    """On a miss: keys that deposited this prefix, and that the query does not accept."""
    other_fingerprints: Sequence[bytes] = ()
    """On a miss: fingerprints for which the prompt's opening is stored."""

    @property
    def miss_kind(self) -> str:
        """Why it is a miss, as the registry's metrics count it."""
        return miss_kind(self.other_signers, self.other_fingerprints)


@dataclass(frozen=True, slots=True)
class KeysPage:
    """Part of the list of a namespace's step keys."""

    key_starts: bytes
    artifacts: int
    """How many artifacts the namespace had numbered when the page was read."""
    has_too_many: bool


@dataclass(frozen=True, slots=True)
class WatchEvent:
    """What has happened in a namespace since the last event. One arrives every two seconds at least."""

    log_size: int
    has_changed: bool
    has_notices: bool
    """Whether a key or an artifact was withdrawn."""
    key_starts: bytes
    """Those of the new artifacts' steps."""
    artifacts: int
    needs_listing: bool
    """Too much was added to be sent, so the keys must be listed again."""


class LookupCalls(CallGroup):
    """`catalog.lookups`."""

    @property
    def changed_at(self) -> float:
        """When this process last changed an artifact in the registry, by `time.monotonic`."""
        return self._service.changed_at

    def find(self, query: PrefixQuery, held: Sequence[str] = (), *, fail_fast: bool = False) -> PrefixReply:
        """Look up a prefix. `held` has the digests of manifests and attestations that need not be sent."""
        request = pb.LookupPrefixRequest(
            namespace=query.namespace,
            step_keys=query.step_keys,
            opening=query.opening,
            depositors=query.depositors,
            replayers=query.replayers,
            replays=query.replays,
            accept_replayed=query.accept_replayed,
            page_token=query.page_token,
            held=held,
        )
        reply = self._service.call(request, pb.LookupPrefixResponse, fail_fast=fail_fast)
        return PrefixReply(
            matched_steps=reply.matched_steps,
            next_page_token=reply.next_page_token,
            is_hit=reply.HasField("artifact"),
            manifest=reply.artifact.manifest,
            attestations=reply.artifact.attestations[:],
            held_manifest=reply.held_manifest,
            held_attestations=reply.held_attestations[:],
            other_signers=reply.other_signers[:],
            other_fingerprints=reply.other_fingerprints[:],
        )

    def keys(self, namespace: str) -> Iterator[KeysPage]:
        """List the starts of a namespace's step keys."""
        for page in pages(self._service, pb.ListKeysRequest(namespace=namespace), pb.ListKeysResponse):
            yield KeysPage(page.keys, page.artifacts, page.too_many)

    def watch(
        self, namespace: str, log_size: int, artifacts: int | None, cancellation: Cancellation
    ) -> Iterator[WatchEvent]:
        """Follow a namespace from a size of its log. With `artifacts`, events have the keys of later ones."""
        request = pb.WatchRequest(namespace=namespace, log_size=log_size, artifacts=artifacts)
        for sent in self._service.watch(request, cancellation):
            yield WatchEvent(
                sent.log_size, sent.changed, sent.notices, sent.keys, sent.artifacts, sent.too_many
            )
