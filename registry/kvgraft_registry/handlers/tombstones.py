"""What makes an erasure last: its marks, the refusal of what they match, and the lifting of a tombstone."""

from collections.abc import Collection, Sequence
from functools import partial

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import Erased, InvalidInput
from kvgraft.formats import marks
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.attestation import Deposit
from kvgraft.formats.schedule import TOKEN_BYTES
from kvgraft.rpc.calls import Right
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import sessions, tags
from kvgraft_registry.catalog.database import Transaction, until_done
from kvgraft_registry.catalog.removing import erasure as erasure_rows
from kvgraft_registry.catalog.removing import removed, tombstones
from kvgraft_registry.handlers import chunks, commit, erasure
from kvgraft_registry.handlers.call import Call, check_id
from kvgraft_registry.handlers.conversations import removing

_WHAT_MATCHED = {marks.FILES: "this file", marks.PROMPT: "this prompt"}


def _require_no_match(
    namespace: str, erased: Sequence[pb.Mark], tokens: bytes, text: str, files: Collection[str]
) -> None:
    if found := marks.matching(erased, tokens=tokens, text=text, files=files):
        # A file or a whole prompt tells the caller more than a text inside it.
        mark = min(found, key=lambda each: each.kind not in _WHAT_MATCHED)
        what = _WHAT_MATCHED.get(mark.kind, "a text that this prompt contains")
        raise tombstones.refusal(namespace, mark.artifact, what)


def check_prompt(call: Call, request: pb.CheckPromptRequest) -> pb.CheckPromptResponse:
    limits.require_at_most(limits.TOKENS, len(request.text), "characters in a prompt")
    limits.require_at_most(limits.SOURCE_FILES, len(request.files), "source files")
    if len(request.tokens) % TOKEN_BYTES:
        raise InvalidInput(f"a token id has {TOKEN_BYTES} bytes")
    with call.database.read() as db:
        erased = tombstones.marks_in(db, request.namespace)
    if erased:
        _require_no_match(request.namespace, erased, request.tokens, marks.plain(request.text), request.files)
    has_text_marks = any(mark.kind == marks.TEXT for mark in erased)
    return pb.CheckPromptResponse(wants_text=has_text_marks and not request.text)


def _check_artifact(call: Call, request: pb.CommitArtifactRequest) -> None:
    """Raise `Erased` if an artifact's tokens or source files match a mark."""
    with call.database.read() as db:
        erased = tombstones.marks_in(db, request.namespace)
    if not erased:
        return
    artifact = Artifact(request.artifact.manifest, request.artifact.attestations)
    files = {source.digest for deposit in artifact.claims(Deposit) for source in deposit.claim.sources}
    tokens = b""
    if artifact.kind == "state":
        tokens = chunks.content(call, request.namespace, artifact.state.tokens.chunks)
    _require_no_match(request.namespace, erased, tokens, "", files)


def _destroy_refused(call: Call, request: pb.CommitArtifactRequest) -> None:
    namespace = request.namespace
    session = request.session and sessions.session_id(namespace, request.session)
    listed = [chunk.digest for chunk in Artifact(request.artifact.manifest).chunks]
    with call.database.write() as db:
        erasure_rows.add_refused(db, namespace, session, listed)
        if session:
            sessions.close_session(db, namespace, request.session)
    while until_done(partial(erasure.destroy_some, call, namespace)):
        pass


def commit_unless_erased(call: Call, request: pb.CommitArtifactRequest) -> pb.CommitArtifactResponse:
    """Commit an artifact or, if a tombstone refuses it, destroy what was uploaded for it."""
    try:
        _check_artifact(call, request)
        return commit.commit(call, request)
    except Erased:
        until_done(partial(_destroy_refused, call, request))
        raise


def _hide_removed_names(call: Call, namespace: str) -> None:
    after = None
    while True:
        with call.change() as db:
            after = tags.hide_removed(db, namespace, after)
        if after is None:
            return


def erase(call: Call, request: pb.EraseArtifactsRequest) -> pb.EraseArtifactsResponse:
    """Answer one call of an erasure, and keep the records that outlast it."""
    namespace = request.namespace
    limits.require_at_most(limits.ERASED, len(request.digests), "artifacts in one call")
    check_id(request.id)
    for mark in request.marks:
        marks.check(mark)
        if mark.artifact not in request.digests:
            raise InvalidInput("a mark must be for one of the artifacts in its call")
    if request.digests and not request.page_token:
        call.store.prove()
        # First, since the prompt cannot be read again once its artifact is buried.
        with call.database.write() as db:
            tombstones.add_marks(db, namespace, request.marks)
            tombstones.open_erasure(db, namespace, request.id)
        return erasure.erase(call, request)
    if not request.page_token:
        _hide_removed_names(call, namespace)
        if not request.only_waiting:  # Any conversation may quote the prompt.
            removing.clear(call, namespace)
    reply = erasure.erase(call, request)
    if not reply.next_page_token:
        with call.database.write() as db:
            tombstones.close_erasure(db, namespace, request.id)
    return reply


def get_removed(call: Call, request: pb.GetRemovedRequest) -> pb.GetRemovedResponse:
    with call.database.read() as db:
        return removed.describe(db, request.namespace, Digest(request.digest))


def list_page(call: Call, request: pb.ListTombstonesRequest) -> pb.ListTombstonesResponse:
    namespace = request.namespace
    shows_marks = bool(request.digest) and call.caller.can(Right.ADMIN, namespace)
    with call.database.read() as db:
        entries, more = tombstones.page(db, request)
        reply = pb.ListTombstonesResponse(
            next_page_token=more, unfinished=tombstones.unfinished(db, namespace)
        )
        for body in (entry.body for entry in entries if entry.body):
            its_marks = tombstones.marks_in(db, namespace, body.artifact)
            kinds = {mark.kind for mark in its_marks}
            reply.tombstones.add(
                digest=body.artifact,
                actor=body.actor,
                time=body.time,
                partial=marks.PROMPT in kinds and marks.TOKENS not in kinds,
                marks=its_marks if shows_marks else (),
            )
    return reply


def lift(call: Call, request: pb.LiftTombstoneRequest) -> pb.LiftTombstoneResponse:
    def change(db: Transaction) -> pb.LiftTombstoneResponse:
        lifted = tombstones.lift(db, call.caller.label, request.namespace, Digest(request.digest))
        return pb.LiftTombstoneResponse(lifted=lifted)

    return call.change_once(request, pb.LiftTombstoneResponse, change)
