"""Prefix lookups, and the calls that let a client answer most of them by itself."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts
from kvgraft_registry.catalog.lookup import Found, Question, best, next_best
from kvgraft_registry.handlers.call import Call

_TOKEN = re.compile(r"([0-9]{1,9}):([0-9a-f]{64}):([0-9]{1,18})")
_MOST_SHARING = 500_000
"""A request with more bytes than this has a statement of its own."""


@dataclass(frozen=True, slots=True)
class Lookup:
    call: Call
    question: Question

    @classmethod
    def checked(cls, call: Call, request: pb.LookupPrefixRequest) -> "Lookup":
        limits.require_at_most(limits.CHUNKS, len(request.step_keys), "step keys in a lookup")
        limits.require_at_most(limits.BATCH, len(request.held), "held digests in a lookup")
        for keys in (request.depositors, request.replayers):
            limits.require_at_most(limits.TRUSTED_KEYS, len(keys), "trusted keys in a lookup")
        return cls(call, Question(request))


def can_share(request: pb.LookupPrefixRequest) -> bool:
    """Whether it is one for `answer`, and small enough not to hold up others."""
    return not request.page_token and request.ByteSize() <= _MOST_SHARING


def answer(lookups: Sequence[Lookup]) -> list[pb.LookupPrefixResponse]:
    """The replies to the first few, and at least one. They are first pages, of one namespace."""
    with lookups[0].call.database.quick() as db:
        found = best(db, [each.question for each in lookups])
    return [_counted(each.call, each.question.request, it) for each, it in zip(lookups, found, strict=False)]


def lookup(call: Call, request: pb.LookupPrefixRequest) -> pb.LookupPrefixResponse:
    checked = Lookup.checked(call, request)
    if not request.page_token:
        return answer([checked])[0]
    token = _TOKEN.fullmatch(request.page_token)
    if not token or int(token[1]) > len(request.step_keys):
        raise InvalidInput("the page token is not one that this registry gave")
    with call.database.read() as db:
        found = next_best(db, request, int(token[1]), token[2], int(token[3]))
    return _counted(call, request, found)


def _counted(
    call: Call, request: pb.LookupPrefixRequest, found: Found | pb.LookupPrefixResponse
) -> pb.LookupPrefixResponse:
    reader = not request.accept_replayed  # A deposit that extends its own artifact is none.
    if not isinstance(found, Found):
        if reader and not request.page_token:
            call.events.missed(found)
        return found
    if reader:
        call.reads.add(request.namespace, found.digest, call.caller.label, "graft")
    if reader and not request.page_token:
        call.events.hit("prefix", found.digest, lambda: found.manifest or _manifest(call, found), found.depth)
    return _reply(found, set(request.held))


def _manifest(call: Call, found: Found) -> bytes | None:
    with call.database.quick() as db:
        return artifacts.manifest(db, found.artifact)


def _reply(found: Found, held: set[str]) -> pb.LookupPrefixResponse:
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
