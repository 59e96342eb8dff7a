"""Prefix lookups, and the calls that let a client answer most of them by itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts
from kvgraft_registry.catalog.lookup import CheckedLookup, FoundPrefix, best, next_best
from kvgraft_registry.handlers.call import Call, bad_page_token

_TOKEN = re.compile(r"(?P<depth>[0-9]{1,9}):(?P<signer>[0-9a-f]{64}):(?P<artifact>[0-9]{1,18})")
_MOST_SHARING_BYTES = 500_000
"""A request with more bytes than this has a statement of its own."""


@dataclass(frozen=True, slots=True)
class CallerLookup:
    """One caller's lookup. It has been checked, so it cannot fail the others in its batch."""

    call: Call
    question: CheckedLookup

    @classmethod
    def checked(cls, call: Call, request: pb.LookupPrefixRequest) -> "CallerLookup":
        limits.require_at_most(limits.CHUNKS, len(request.step_keys), "step keys in a lookup")
        limits.require_at_most(limits.BATCH, len(request.held), "held digests in a lookup")
        for keys in (request.depositors, request.replayers):
            limits.require_at_most(limits.TRUSTED_KEYS, len(keys), "trusted keys in a lookup")
        return cls(call, CheckedLookup(request))


def can_share(request: pb.LookupPrefixRequest) -> bool:
    """Whether a lookup may join a batch: it asks for a first page, and is too small to hold others up."""
    return not request.page_token and request.ByteSize() <= _MOST_SHARING_BYTES


def answer(lookups: Sequence[CallerLookup]) -> list[pb.LookupPrefixResponse]:
    """Answer the first few lookups of a batch, and at least one. All are first pages, of one namespace."""
    with lookups[0].call.database.quick() as db:
        matches = best(db, [each.question for each in lookups])
    return [
        _count_and_reply(each.call, each.question.request, found)
        for each, found in zip(lookups, matches, strict=False)
    ]


def lookup(call: Call, request: pb.LookupPrefixRequest) -> pb.LookupPrefixResponse:
    """Answer one lookup by itself. A page token names the last match, and asks for the next best."""
    checked = CallerLookup.checked(call, request)
    if not request.page_token:
        return answer([checked])[0]
    last = _TOKEN.fullmatch(request.page_token)
    if not last or int(last["depth"]) > len(request.step_keys):
        raise bad_page_token()
    with call.database.read() as db:
        found = next_best(db, request, int(last["depth"]), last["signer"], int(last["artifact"]))
    return _count_and_reply(call, request, found)


def _count_and_reply(
    call: Call, request: pb.LookupPrefixRequest, found: FoundPrefix | pb.LookupPrefixResponse
) -> pb.LookupPrefixResponse:
    is_for_graft = not request.accept_replayed  # Or else a deposit is looking for an artifact to extend.
    is_counted = is_for_graft and not request.page_token
    if not isinstance(found, FoundPrefix):
        if is_counted:
            call.events.missed(found)
        return found
    if is_for_graft:
        call.reads.add(request.namespace, found.digest, call.caller.label, "graft")
    if is_counted:
        call.events.hit("prefix", found.digest, lambda: found.manifest or _manifest(call, found), found.depth)
    return _reply(found, set(request.held))


def _manifest(call: Call, found: FoundPrefix) -> bytes | None:
    with call.database.quick() as db:
        return artifacts.manifest(db, found.artifact)


def _reply(found: FoundPrefix, held: set[str]) -> pb.LookupPrefixResponse:
    """Describe a match. What the client already holds is only named, by its digest."""
    reply = pb.LookupPrefixResponse(
        artifact=pb.Artifact(manifest=found.manifest),
        matched_steps=found.depth,
        next_page_token=f"{found.depth}:{found.signer}:{found.artifact}",
        held_manifest=found.digest if found.digest in held else "",
    )
    for envelope in found.envelopes:
        if held and (digest := Digest.of(envelope)) in held:
            reply.held_attestations.append(digest)
        else:
            reply.artifact.attestations.append(envelope)
    return reply


def list_keys(call: Call, request: pb.ListKeysRequest) -> pb.ListKeysResponse:
    return call.key_pages.get(request.namespace, request.page_token)


def report(call: Call, request: pb.ReportLookupsRequest) -> pb.ReportLookupsResponse:
    limits.require_at_most(limits.BATCH, len(request.artifacts), "artifacts in a report")
    call.reads.add_reported(request.namespace, list(map(Digest, request.artifacts)), call.caller.label)
    call.events.reported(request)
    return pb.ReportLookupsResponse()
