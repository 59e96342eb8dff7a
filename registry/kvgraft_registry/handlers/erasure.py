"""Erasure. What must leave the store is written down with the tombstone, so a kill only delays it."""

import itertools
import re
import time
from functools import partial
from typing import NamedTuple

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog.database import until_done
from kvgraft_registry.catalog.removing import erasure, garbage
from kvgraft_registry.catalog.sessions import TICKET, own_prefix
from kvgraft_registry.handlers.call import Call, bad_page_token, check_id

_PAGE_SECONDS = 5
# A page token names the phase to go on with, and the place in it.
_TOKEN = re.compile(r"objects|(unneeded|leftovers):[!-~]{0,200}")


class DestroyedObjects(NamedTuple):
    """What has left the store."""

    objects: int
    size: int


def _bury(call: Call, request: pb.EraseArtifactsRequest, digest: Digest) -> None:
    with call.change() as db:
        erasure.bury(db, call.caller.label, request.namespace, digest, request.id)


def destroy_some(call: Call, namespace: str, *, only_doomed: bool = False) -> DestroyedObjects | None:
    """Destroy a batch of the objects that erasures have listed. Return None if none was waiting."""
    with call.database.write() as db:
        keys = erasure.pending(db, namespace, only_doomed=only_doomed)
        if not keys:
            return None
        doomed, size = erasure.doom(db, keys)
    with call.store.proven() as store:
        store.erase(doomed)
    with call.database.write() as db:
        garbage.drop_rows(db, doomed)
        erasure.done(db, namespace, keys)
    return DestroyedObjects(len(doomed), size)


def destroy_leftovers(call: Call, after: str) -> str | None:
    """Destroy a run of the objects and old versions that have no row. Return the key to go on from, if any.

    A collection leaves old versions in a versioned bucket, and nothing tells whose they were.
    """
    # To a restored catalog, what was deposited after its backup is unknown, and may yet be recovered.
    spares_present = call.store.is_ahead()
    with call.database.read() as db:
        prefix = own_prefix(db)
    with call.store.proven() as store:
        listed = list(itertools.islice(store.histories(prefix, after), garbage.BATCH))
        # An object's row is written first, so one that is listed without a row never gets one.
        with call.database.read() as db:
            known = garbage.known_keys(db, [found.key for found in listed])
        unknown = [found for found in listed if found.key not in known and TICKET.fullmatch(found.key)]
        store.erase_histories([found for found in unknown if not (found.is_present and spares_present)])
    return listed[-1].key if len(listed) == garbage.BATCH else None


def _advance(call: Call, namespace: str, token: str, reply: pb.EraseArtifactsResponse) -> str | None:
    """Do the batch that a page token names. Return the next token, or None after the last batch."""
    if not _TOKEN.fullmatch(token):
        raise bad_page_token()
    phase, _, after = token.partition(":")
    if phase == "unneeded":  # An earlier copy may have been removed, and not yet collected.
        with call.database.write() as db:
            last = erasure.add_unneeded(db, namespace, after)
        return "objects" if last is None else f"unneeded:{last}"
    if phase == "objects":
        destroyed = until_done(partial(destroy_some, call, namespace))
        if destroyed is None:
            return "leftovers:"
        reply.chunks += destroyed.objects
        reply.chunk_bytes += destroyed.size
        return "objects"
    last = destroy_leftovers(call, after)
    return f"leftovers:{last}" if last else None


def erase(call: Call, request: pb.EraseArtifactsRequest) -> pb.EraseArtifactsResponse:
    """Bury the artifacts that a request names. One that names none destroys their chunks, page by page."""
    limits.require_at_most(limits.ERASED, len(request.digests), "artifacts in one call")
    check_id(request.id)
    call.store.prove()  # Or the search for what holds the prompt could not read it, and may have missed some.
    reply = pb.EraseArtifactsResponse()
    if request.digests and not request.page_token:
        digests = [Digest(digest) for digest in request.digests]
        for digest in digests:
            until_done(partial(_bury, call, request, digest))
        return reply
    first_token = "objects" if request.only_waiting else "unneeded:"
    token: str | None = request.page_token or first_token
    end = time.monotonic() + _PAGE_SECONDS
    while token and time.monotonic() < end:
        token = _advance(call, request.namespace, token, reply)
    if token:
        reply.next_page_token = token
        return reply
    call.database.scrub()
    with call.database.read() as db:
        reply.chunks_waiting = erasure.waiting(db, request.namespace)
    return reply
