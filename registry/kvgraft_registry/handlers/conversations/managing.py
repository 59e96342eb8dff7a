"""A namespace's settings for conversations, and the erasure of one caller's."""

from functools import partial

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats import log_format
from kvgraft.formats.keys import KeyId
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.callers import signers
from kvgraft_registry.catalog.conversations import removal, settings
from kvgraft_registry.catalog.database import until_done
from kvgraft_registry.catalog.removing import replies
from kvgraft_registry.handlers.call import Call, check_id
from kvgraft_registry.handlers.conversations import removing

_LONGEST_KEEP_DAYS = 3650


def _as_sent(row: settings.SettingsRow) -> pb.ConversationSettings:
    return pb.ConversationSettings(enabled=row.enabled, keep_seconds=row.keep_seconds, one_user=row.one_user)


def get_settings(
    call: Call, request: pb.GetConversationSettingsRequest
) -> pb.GetConversationSettingsResponse:
    with call.database.read() as db:
        return pb.GetConversationSettingsResponse(settings=_as_sent(settings.get(db, request.namespace)))


def get_terms(call: Call, request: pb.GetStoringTermsRequest) -> pb.GetStoringTermsResponse:
    namespace = request.namespace
    removing.expire_if_embedded(call, namespace)
    with call.database.read() as db:
        signers.require_not_ended(db, KeyId(request.signer))
        row = settings.get(db, namespace)
        return pb.GetStoringTermsResponse(
            settings=_as_sent(row),
            era=row.era,
            secret=row.secret,
            has_tombstones=settings.has_tombstones(db, namespace),
        )


def set_settings(
    call: Call, request: pb.SetConversationSettingsRequest
) -> pb.SetConversationSettingsResponse:
    keep = request.keep_seconds if request.HasField("keep_seconds") else None
    if keep is not None and not 0 < keep <= _LONGEST_KEEP_DAYS * 86_400:
        raise InvalidInput(
            f"the time to keep a conversation must be above zero, and at most {_LONGEST_KEEP_DAYS}d"
        )
    one_user = request.one_user if request.HasField("one_user") else None
    with call.database.write() as db:
        settings.change(db, call.caller.label, request.namespace, request.enabled, keep, one_user)
    if not request.enabled:
        removing.expire(call, request.namespace)
    return pb.SetConversationSettingsResponse()


def _remove_caller(call: Call, request: pb.EraseConversationsRequest) -> pb.EraseConversationsResponse:
    namespace = request.namespace
    name = f"{namespace}/EraseConversations/{check_id(request.id)}"
    # Not `Call.change_once`, which would lock the catalog before the settings.
    with call.database.write() as db:
        current = settings.begin_era(db, namespace)
        earlier = replies.find(db, name)
        if earlier is not None:
            return pb.EraseConversationsResponse.FromString(earlier)
        reply = removal.remove_caller(db, current, Digest(request.caller_name))
        # Even if nothing was stored, since workers keep conversations in memory.
        transparency_log.append(
            db, call.caller.label, log_format.OTHER_NOTICE, namespace, detail=log_format.FORGET
        )
        removal.count_freed(db, namespace, reply.stored_bytes)
        replies.keep(db, name, reply.SerializeToString())
    return reply


def erase(call: Call, request: pb.EraseConversationsRequest) -> pb.EraseConversationsResponse:
    reply = until_done(partial(_remove_caller, call, request))
    removing.expire(call, request.namespace)
    call.database.scrub()
    return reply
