"""A reader that is far behind reads only the notices, and still cannot be denied one."""

import pytest

import kvgraft
from kvgraft.formats import log_format
from kvgraft.formats.attestation import Dispute
from kvgraft.formats.keys import SigningKey
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import transparency_log
from tests.support.artifacts import attest, key_of, put, sql


def grow(registry, count):
    with registry.connection.catalog.service._dispatcher.database.write() as db:
        for _ in range(count):
            transparency_log.append(db, "test", "quota", "other", detail="none")


def end(registry, revoke=True):
    key = SigningKey().id
    registry.connection.catalog.service.call(pb.EndKeyRequest(key=key, revoke=revoke), pb.EndKeyResponse)
    return key


@pytest.fixture
def long_log(registry):
    made = put(registry, range(8))
    attest(registry, made, key_of(registry), Dispute(step=0, key=made.steps[0].key, tensor="state"))
    for revoke in (True, False, True):
        grow(registry, 40)
        end(registry, revoke)
    return registry


@pytest.fixture
def newcomer(long_log, tmp_path, monkeypatch):
    """`edit` may change each reply. `leaves` counts those that arrive."""
    reader = kvgraft.connect(long_log.address, home=tmp_path / "new")
    service, reader.leaves, reader.edit = reader.connection.catalog.service, 0, lambda reply: None
    send = service.call

    def call(request, kind, **options):
        reply = send(request, kind, **options)
        if kind is pb.ReadNoticesResponse:
            reader.edit(reply)
        reader.leaves += len(getattr(reply, "entries", ()))
        return reply

    monkeypatch.setattr(service, "call", call)
    return reader


def test_it_learns_what_a_full_reading_does_from_a_few_leaves(long_log, newcomer, monkeypatch):
    monkeypatch.setattr(transparency_log, "_NOTICES_PAGE", 2)
    assert not [finding for finding in long_log.audit().findings if finding.kind == "log"]
    assert newcomer.log.checkpoint().size == 126 and newcomer.leaves == 4
    notices = newcomer.connection.home.notices()
    assert (len(notices.revoked), len(notices.retired), len(notices.disputes)) == (2, 1, 1)
    # Its place in the log is as good as one that was walked to.
    later = end(long_log)
    assert newcomer.log.checkpoint().size == 127 and later in newcomer.connection.home.notices().revoked


def drop_one(reply):
    del reply.entries[1:2]


def withhold_a_body(reply):
    for entry in reply.entries:
        entry.body = b""


def move_one(reply):
    for entry in reply.entries[1:2]:
        entry.index += 1


def flip_the_edge(reply):
    reply.edge[0] = bytes(32)


def shorten_the_edge(reply):
    del reply.edge[0]


@pytest.mark.parametrize("edit", [drop_one, withhold_a_body, move_one, flip_the_edge, shorten_the_edge])
def test_a_registry_that_edits_the_list_is_caught(newcomer, edit):
    newcomer.edit = edit
    with pytest.raises(kvgraft.IntegrityError):
        newcomer.log.checkpoint()
    assert not newcomer.connection.verifier.log.known().position


def test_a_revocation_that_is_relabelled_in_the_database_is_missed_by_nobody(long_log, newcomer):
    sql(long_log, "UPDATE log_entries SET event = 'quota' WHERE event = 'key-revoke' AND number < 100")
    with pytest.raises(kvgraft.IntegrityError, match="hides a revocation"):
        newcomer.log.checkpoint()


def test_a_leaf_that_vouches_falsely_is_caught_by_a_running_reader_and_by_any_audit(
    long_log, newcomer, monkeypatch
):
    long_log.log.checkpoint()
    with monkeypatch.context() as patch:
        patch.setattr(transparency_log, "_chain_before", lambda *_: log_format.NO_NOTICES)
        grow(long_log, 1)
    with pytest.raises(kvgraft.IntegrityError, match="hides a revocation.*entry 126"):
        long_log.log.checkpoint()
    newcomer.edit = lambda reply: reply.ClearField("entries")
    assert ["hides a revocation" in finding.problem for finding in newcomer.audit().findings] == [True]


def test_leaves_of_an_earlier_release_are_read_one_by_one(long_log, newcomer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transparency_log, "_chain_before", lambda *_: None)
        key = end(long_log)
        grow(long_log, 9)
    newcomer.log.checkpoint()
    assert newcomer.leaves == 14 and key in newcomer.connection.home.notices().revoked
    grow(long_log, 1)
    assert not [finding for finding in newcomer.audit().findings if finding.kind == "log"]
