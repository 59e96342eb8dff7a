"""Turns in each kind of registry: batches, lookups, rights, expiry and what is left after a failure."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import psycopg
import pytest

import kvgraft
from kvgraft.base import background
from kvgraft.base.background import Cancellation
from kvgraft.catalog.conversations import NewTurn
from kvgraft.formats import codec
from kvgraft.formats.keys import SigningKey
from kvgraft.formats.turn import Bundle
from kvgraft.transfer import packs
from tests.support.artifacts import put, sql
from tests.support.servers import wait_until
from tests.support.turns import MadeTurns


@pytest.fixture
def turns(any_registry):
    any_registry.namespaces.set_conversations(True)
    return MadeTurns(any_registry)


def digests(chain):
    return [each.digest for each in chain]


def packs_of(made):
    return [pack.digest for pack in made.manifest.packs()]


def stored_bytes(registry):
    """What the quota counts, which must be just what turns need."""
    counted = registry.quotas.get().stored_bytes
    assert sum(row.stored_bytes for row in registry.stats()) == counted
    return counted


def test_a_batch_adds_one_leaf_and_a_lookup_returns_only_what_the_client_lacks(any_registry, turns):
    chain = turns.chain("ada", 30)
    own = [entry.event for entry in any_registry.log.entries() if entry.namespace == any_registry.namespace]
    assert own == ["conversations", "turns"]
    assert turns.found(chain) == digests(chain)
    assert turns.found(chain[:12]) == digests(chain[:12])
    assert turns.found(chain[27:], held=chain[27]) == digests(chain[28:])
    assert turns.found(chain[29:], held=chain[29]) == []
    fork = turns.store("ada", chain[1])
    assert turns.found([*chain[:2], fork], held=chain[20]) == digests([*chain[:2], fork])
    assert [each.turns for each in any_registry.conversations.list()] == [30, 3]
    assert any_registry.audit().findings == [] and any_registry.collect().chunks == 0


def test_a_batch_that_arrives_twice_is_stored_once(any_registry, turns):
    upload = turns.upload()
    new = turns.make(upload, "ada")
    assert upload.commit([new]) == []
    size = stored_bytes(any_registry)
    assert upload.commit([new]) == []
    assert stored_bytes(any_registry) == size > 0 and turns.found([new.turn]) == [new.turn.digest]


def test_a_turn_without_its_parent_or_its_own_packs_is_refused_and_leaves_nothing(any_registry, turns):
    [first] = turns.chain("ada", 1)
    size = stored_bytes(any_registry)
    upload = turns.upload()
    never_stored = turns.make(turns.upload(), "ada", first).turn
    refused = [
        turns.make(upload, "ada", never_stored),
        turns.make(upload, "bo", first),
        turns.make(upload, "ada", first, bundles=first.manifest.bundles),
        NewTurn(never_stored),
    ]
    assert upload.commit(refused) == [new.turn.digest for new in refused]
    assert stored_bytes(any_registry) == size


def test_a_pack_whose_bytes_are_wrong_is_refused(any_registry, turns):
    upload = turns.upload()
    new = turns.make(upload, "ada")
    [pack] = upload._unsent
    upload._unsent = [replace(pack, stored=pack.stored[:-1] + bytes([pack.stored[-1] ^ 1]))]
    with pytest.raises(kvgraft.IntegrityError, match="SHA-256 is wrong"):
        upload.commit([new])
    assert stored_bytes(any_registry) == 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bundles": (Bundle((), ()),)}, "do not hold just the parts"),
        ({"bundles": (Bundle(((0, 0),), ()),)}, "do not have the sizes"),
        ({"format": 4}, "upgrade kvgraft"),
        ({"start": 16_000_000}, "over the limit"),
    ],
)
def test_a_malformed_turn_cannot_be_opened(registry, changes, words):
    made = MadeTurns(registry)
    with pytest.raises(kvgraft.InvalidInput, match=words):
        made.make(made.upload(), "ada", **changes)


def test_only_a_callers_own_next_turn_releases_a_pack(any_registry, turns):
    first, second = turns.chain("ada", 2)
    turns.store("bo", turns.store("bo"), releases=packs_of(first))
    turns.store("ada", first, releases=packs_of(first))  # A fork.
    assert [sent.lost_packs for sent in turns.find([first]).turns] == [[]]
    size = stored_bytes(any_registry)
    turns.store("ada", second, releases=packs_of(first))
    assert [sent.lost_packs for sent in turns.find([first]).turns] == [packs_of(first)]
    assert stored_bytes(any_registry) == size


def test_conversations_expire_without_gc(any_registry, turns):
    trunk = turns.chain("ada", 40)
    turns.store("ada", trunk[1])
    any_registry.namespaces.set_conversations(True, keep=timedelta(seconds=0.1))
    wait_until(lambda: turns.found(trunk) == [], 60)
    assert not turns.find(trunk, held=trunk[-1]).has_held and stored_bytes(any_registry) == 0


def test_expiry_takes_only_what_no_live_turn_follows(registry):
    registry.namespaces.set_conversations(True)
    turns = MadeTurns(registry)
    trunk = turns.chain("ada", 5)
    sql(registry, "UPDATE turns SET stored_at = stored_at - 3601")
    upload = turns.upload()
    branch = turns.make(upload, "ada", trunk[1])
    assert upload.commit([branch]) == []
    assert turns.found(trunk) == digests(trunk[:2])
    assert [each.digest for each in registry.conversations.list()] == [branch.turn.digest]
    assert sql(registry, "SELECT count(*) FROM objects") == [(3,)]


def test_an_erasure_takes_the_packs_that_reencryption_moves_meanwhile(postgres, serve):
    url = postgres.new_database()
    with (
        kvgraft.connect(serve("--no-auth", "--database", url).address) as registry,
        psycopg.connect(url) as db,
    ):
        registry.namespaces.set_conversations(True)
        MadeTurns(registry).chain("ada", 3)
        db.execute("UPDATE objects SET key = key || '.k1'")
        erasing = background.start(lambda: registry.conversations.erase("ada"), "erasing")
        wait_until(lambda: db.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        db.commit()
        assert erasing.result().turns == 3
        assert db.execute("SELECT count(*) FROM objects").fetchone() == (0,) and stored_bytes(registry) == 0


def test_an_erasure_or_a_change_of_settings_refuses_the_turns_from_before(any_registry, turns):
    chain = turns.chain("ada", 2)
    kept = turns.chain("bo", 1)
    upload = turns.upload()
    late = turns.make(upload, "ada")
    erased = any_registry.conversations.erase("ada")
    assert (erased.conversations, erased.turns, erased.stored_bytes) == (1, 2, 2 * stored_bytes(any_registry))
    with pytest.raises(kvgraft.Conflict, match="erasure"):
        upload.commit([late])
    assert turns.found(chain) == [] and turns.found(kept) == digests(kept)
    assert not turns.catalog.chunks.locate(turns.namespace, packs_of(chain[0])).urls

    any_registry.namespaces.set_conversations(False)
    turns.refresh()
    with pytest.raises(kvgraft.Denied, match="kvgraft namespace conversations"):
        turns.store("bo")
    assert turns.found(kept) == [] and stored_bytes(any_registry) == 0


def test_replicas_that_store_and_erase_at_once_leave_sound_counts(any_registry, turns):
    def converse(name):
        made = MadeTurns(any_registry)
        last = None
        for _ in range(6):
            upload = made.upload()
            new = made.make(upload, name, last)
            try:
                last = None if upload.commit([new]) else new.turn
            except kvgraft.Conflict:
                made.refresh()
        any_registry.conversations.erase(name)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, ["ada", "bo", "cy", "di"]))
    assert list(any_registry.conversations.list()) == [] and stored_bytes(any_registry) == 0


def test_what_a_killed_worker_had_sent_goes_without_gc(registry, monkeypatch):
    registry.namespaces.set_conversations(True)
    monkeypatch.setattr(packs, "_CALL_BYTES", 1)
    upload = MadeTurns(registry).upload()
    for _ in range(3):
        upload.add_bundle([codec.as_bytes(b"some state")], 1)
    assert registry.collect().chunks == 0 and registry.quotas.get().stored_bytes > 0
    sql(registry, "UPDATE sessions SET expires_at = 0")
    assert list(registry.conversations.list()) == []
    assert sql(registry, "SELECT * FROM objects") == []
    assert sql(registry, "SELECT sum(amount) FROM daily_totals WHERE name = 'stored_bytes'") == [(0,)]


def test_each_call_needs_its_right(grpc_sqlite):
    def connect(right, namespace="rights"):
        return kvgraft.connect(
            grpc_sqlite.address, token=grpc_sqlite.token({namespace: right}), namespace="rights"
        )

    with connect("admin") as admin, connect("converse") as server, connect("learn") as reader:
        admin.namespaces.set_conversations(True)
        turns = MadeTurns(server)
        chain = turns.chain("ada", 2)
        assert turns.found(chain) == digests(chain) and admin.conversations.has_turn(chain[0].digest[:15])
        of_reader = copy.copy(turns)
        of_reader.catalog = reader.connection.catalog
        assert reader.namespaces.conversations().enabled
        assert not server.conversations.has_turn(chain[0].digest)
        purges = reader.connection.home.purges()
        for refused in (
            of_reader.refresh,
            lambda: of_reader.find(chain),
            lambda: of_reader.store("ada"),
            lambda: put(server, range(8)),
            lambda: list(server.conversations.list()),
            lambda: server.conversations.erase("ada"),
            lambda: server.namespaces.set_conversations(False),
        ):
            with pytest.raises(kvgraft.Denied, match="lacks the"):
                refused()
        assert reader.connection.home.purges() == purges, "a reader that may not converse keeps its caches"


def test_no_turn_is_found_from_another_namespace_or_stored_by_a_revoked_key(any_registry, turns):
    chain = turns.chain("ada", 2)
    turns.namespace += "-other"
    any_registry.namespaces.set_conversations(True, turns.namespace)
    assert turns.found(chain) == []
    turns.namespace = any_registry.namespace
    any_registry.signers.register(SigningKey().id, "builder")
    turns.store("ada")  # A key need not be a signer for this.
    any_registry.signers.revoke(turns.key.id)
    with pytest.raises(kvgraft.Denied, match="is revoked"):
        turns.store("ada")


def test_turns_send_no_watching_client_back_to_the_registry(grpc_sqlite):
    token = grpc_sqlite.token({"watched": "admin"})
    with kvgraft.connect(grpc_sqlite.address, token=token, namespace="watched") as registry:
        registry.namespaces.set_conversations(True)
        turns = MadeTurns(registry)
        start = registry.log.checkpoint().size
        turns.store("ada")
        stop = Cancellation()
        events = turns.catalog.lookups.watch("watched", start, None, stop)
        heard = [next(events)]
        turns.store("bo")
        while heard[-1].log_size < start + 2:
            heard.append(next(events))
        assert not any(event.has_changed for event in heard)
        put(registry, range(8))
        assert any(next(events).has_changed for _ in range(2))
        stop.cancel()
