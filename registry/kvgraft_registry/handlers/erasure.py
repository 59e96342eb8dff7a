"""Erasure. What must leave the store is written down with the tombstone, so a kill only delays it."""

import re
import time
from functools import partial

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.database import until_done
from kvgraft_registry.catalog.removing import erasure, garbage
from kvgraft_registry.handlers.call import Call, check_id

_PAGE_SECONDS = 5
_TOKEN = re.compile(r"(?:unneeded:([!-~]{0,200})|objects)")


def _bury(call: Call, request: pb.EraseArtifactsRequest, digest: Digest) -> None:
    with call.change() as db:
        erasure.bury(db, call.caller.label, request.namespace, digest, request.id)


def _add_unneeded(call: Call, namespace: str, after: str) -> str:
    """An earlier copy may have been removed, and not yet collected. Returns the next page's token."""
    with call.database.write() as db:
        last = erasure.add_unneeded(db, namespace, after)
    return "objects" if last is None else f"unneeded:{last}"


def destroy_some(call: Call, namespace: str) -> tuple[int, int] | None:
    """How many objects left the store, and their bytes. None if none was waiting."""
    with call.database.write() as db:
        if not (keys := erasure.pending(db, namespace)):
            return None
        doomed, size = erasure.doom(db, keys)
    call.store.erase(doomed)
    with call.database.write() as db:
        garbage.drop_rows(db, doomed)
        erasure.done(db, namespace, keys)
    return len(doomed), size


def erase(call: Call, request: pb.EraseArtifactsRequest) -> pb.EraseArtifactsResponse:
    limits.require_at_most(limits.ERASED, len(request.digests), "artifacts in one call")
    check_id(request.id)
    if not (token := request.page_token):
        for digest in list(map(Digest, request.digests)):
            until_done(partial(_bury, call, request, digest))
        if request.digests:
            return pb.EraseArtifactsResponse()
    reply, end, token = pb.EraseArtifactsResponse(), time.monotonic() + _PAGE_SECONDS, token or "unneeded:"
    while time.monotonic() < end:
        if not (place := _TOKEN.fullmatch(token)):
            raise InvalidInput("the page token is not one that this registry gave")
        if place[1] is not None:
            token = _add_unneeded(call, request.namespace, place[1])
        elif destroyed := until_done(partial(destroy_some, call, request.namespace)):
            reply.chunks += destroyed[0]
            reply.chunk_bytes += destroyed[1]
        else:
            call.database.scrub()
            with call.database.read() as db:
                reply.chunks_waiting = erasure.waiting(db, request.namespace)
            return reply
    reply.next_page_token = token
    return reply
