"""Learning: servers post the prefixes that they want, and workers lease them. None of it carries trust."""

import math
import re

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import Denied, InvalidInput
from kvgraft.formats import fingerprint, marks, schedule
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import artifacts, learning, wanted
from kvgraft_registry.catalog.removing import tombstones
from kvgraft_registry.handlers.call import Call

_LONGEST_LEASE_SECONDS = 3600


def get(call: Call, request: pb.GetLearningRequest) -> pb.GetLearningResponse:
    with call.database.read() as db:
        return pb.GetLearningResponse(learning=learning.get(db, request.namespace))


def change(call: Call, request: pb.SetLearningRequest) -> pb.SetLearningResponse:
    given = request.learning
    if not 0 <= given.keep_seconds < math.inf:
        raise InvalidInput("a time cannot be negative")
    with call.change() as db:
        done = learning.change(db, call.caller.label, request.namespace, given.enabled, given.keep_seconds)
    return pb.SetLearningResponse(learning=done)


def _identify(prefix: pb.Prefix) -> tuple[Digest, Digest]:
    """Work out a prefix's last step key and its fingerprint's digest, so as not to take the caller's word."""
    count = sum(prefix.segments)
    limits.require_at_most(limits.WANTED_TOKENS, count, "tokens in a wanted prefix")
    limits.require_at_most(limits.WANTED_FINGERPRINT_BYTES, len(prefix.fingerprint), "bytes in a fingerprint")
    if not count or not all(prefix.segments) or len(prefix.tokens) != count * schedule.TOKEN_BYTES:
        raise InvalidInput("a wanted prefix's segments must not be empty, and must add up to its tokens")
    theirs = fingerprint.parse(prefix.fingerprint, "the fingerprint")
    step = schedule.check_step(theirs.get("step"))  # type: ignore[arg-type]
    steps = sum(math.ceil(length / step) for length in prefix.segments)
    limits.require_at_most(limits.WANTED_STEPS, steps, "steps in a wanted prefix")
    segments = schedule.unpack_segments(prefix.tokens, prefix.segments)
    return schedule.plan(theirs.digest, segments, step)[-1].key, theirs.digest


def post(call: Call, request: pb.PostWantedRequest) -> pb.PostWantedResponse:
    namespace = request.namespace
    key, machine = _identify(request.prefix)
    request.prefix.DiscardUnknownFields()
    with call.database.read() as db:
        erased = tombstones.marks_in(db, namespace)
    # The server that posts it can do nothing about that, so it gets no error.
    is_erased = marks.matching(erased, tokens=request.prefix.tokens, is_wanted=True)
    with call.database.write() as db:
        if not learning.get(db, namespace, lock=True).enabled:
            raise Denied(f"the namespace {namespace} does not learn: see `kvgraft namespace learn`")
        if not is_erased:
            wanted.post(db, call.keyring, call.caller.label, namespace, key, machine, request.prefix)
    return pb.PostWantedResponse(key=key)


def list_all(call: Call, request: pb.ListWantedRequest) -> pb.ListWantedResponse:
    with call.database.read() as db:
        return pb.ListWantedResponse(wanted=wanted.listing(db, request.namespace))


def drop(call: Call, request: pb.DropWantedRequest) -> pb.DropWantedResponse:
    if request.all == bool(request.key):
        raise InvalidInput("name one wanted prefix, or ask for all")
    with call.database.write() as db:
        return pb.DropWantedResponse(keys=wanted.drop(db, request.namespace, request.key))


def _check_lease(lease: str, seconds: float = 1) -> None:
    if not re.fullmatch("[0-9a-f]{32}", lease) or not 0 < seconds <= _LONGEST_LEASE_SECONDS:
        longest = f"{_LONGEST_LEASE_SECONDS:,} s"
        raise InvalidInput(f"a lease is named by 32 hex digits, and lasts at most {longest}")


def lease(call: Call, request: pb.LeaseWantedRequest) -> pb.LeaseWantedResponse:
    _check_lease(request.lease, request.seconds)
    with call.database.write() as db:
        return wanted.lease(db, call.keyring, request)


def renew(call: Call, request: pb.RenewWantedRequest) -> pb.RenewWantedResponse:
    _check_lease(request.lease, request.seconds)
    with call.database.write() as db:
        return pb.RenewWantedResponse(held=wanted.renew(db, request))


def finish(call: Call, request: pb.FinishWantedRequest) -> pb.FinishWantedResponse:
    _check_lease(request.lease)
    with call.change() as db:
        if request.artifact:
            artifact = artifacts.require(db, request.namespace, request.artifact)
            wanted.fulfil(db, request.key, artifact, request.posted_at)
        else:
            wanted.give_back(db, request)
    return pb.FinishWantedResponse()
