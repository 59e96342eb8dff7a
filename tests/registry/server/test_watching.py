"""Lookups that a client answers by itself. They are the registry's own answers, and end when it changes."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import psycopg
import pytest

import kvgraft
from kvgraft.connection import watch
from kvgraft.formats.attestation import Dispute
from kvgraft.formats.keys import SigningKey
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.catalog import changes
from tests.support import servers
from tests.support.artifacts import attest, key_of, machine, matches, put, search
from tests.support.servers import scrape, wait_until

METRICS = ["--metrics-listen", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, postgres):
    folder = tmp_path_factory.mktemp("watched")
    flags = ["--database", postgres.new_database(), "--store", folder / "store", *METRICS]
    with servers.Replica(folder / "a", *flags) as first, servers.Replica(folder / "b", *flags) as second:
        yield first, second


@pytest.fixture
def team(replicas, request):
    """A reader that watches one replica, and an admin on the other."""
    namespace = f"team-{random.getrandbits(32):x}"
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                kvgraft.connect(replica.address, token=replica.token(grants), namespace=namespace)
            )
            for replica, grants in zip(replicas, ({namespace: "read"}, {"*": "admin"}), strict=True)
        ]


def is_watching(reader):
    return reader.connection.resolver.watch(reader.namespace).view() is not None


def settle(reader, admin):
    """Until the reader has heard of everything."""
    size = admin.log.checkpoint().size
    wait_until(
        lambda: is_watching(reader) and reader.connection.verifier.log.watched_size(reader.namespace) >= size
    )


def outcome(registry, tokens, fingerprint):
    lookup = search(registry, tokens, fingerprint)
    return [(match.resolved.artifact.digest, match.steps) for match in lookup], lookup.reason


def test_requests_that_all_miss_or_all_hit_are_counted_but_not_sent(replicas, team, calls):
    (reader, admin), replica = team, replicas[0]
    made = put(admin, range(40))
    settle(reader, admin)
    matches(reader, range(40), most=1)
    before, counted = calls(replica), scrape(replica)
    for number in range(1, 201):
        assert matches(reader, [1000 * number + n for n in range(9)]) == []
        assert matches(reader, [*range(40), *[number] * 9], most=1) == [(made.digest, 10)]
    assert calls(replica) == before
    reader.close()
    added = {name: count - counted.get(name, 0) for name, count in scrape(replica).items()}
    assert added["lookups_total hit"] == added["lookups_total nothing stored"] == 200
    assert (added["saved_tokens_total prefix"], added["saved_bytes_total prefix"]) == (8000, 128_000)


def test_its_answers_and_reasons_are_those_of_a_client_that_always_asks(replicas, team, monkeypatch, calls):
    (reader, admin), chance, stranger, stored = team, random.Random(0), SigningKey(), []
    monkeypatch.setenv("KVGRAFT_WATCH", "off")
    asker = kvgraft.connect(admin.address, token=replicas[1].token({"*": "read"}), namespace=admin.namespace)
    prompts = [[chance.randrange(2) for _ in range(n)] for n in [1, 2, 3, 4] * 6]
    prompts, machines = [[t for t in steps for _ in range(4)] for steps in prompts], [machine(), machine("b")]
    sent = asked = 0
    for _ in range(10):
        if stored and chance.random() < 0.3:
            admin.remove(stored.pop(chance.randrange(len(stored))))
        else:
            key, mine = chance.choice([None, None, stranger]), chance.choice(machines)
            stored = list({*stored, put(admin, chance.choice(prompts), key=key, fingerprint=mine).digest})
            stored.sort()
        settle(reader, admin)
        before = [calls(replica, "LookupPrefix") for replica in replicas]
        for tokens in prompts:
            assert outcome(reader, tokens, machines[0]) == outcome(asker, tokens, machines[0])
        sent += calls(replicas[0], "LookupPrefix") - before[0]
        asked += calls(replicas[1], "LookupPrefix") - before[1]
    assert 0 < sent < asked / 2


@pytest.mark.parametrize("change", ["remove", "untag", "dispute", "revoke"])
def test_what_is_withdrawn_stops_hitting(team, change, tmp_path):
    reader, admin = team
    key = SigningKey() if change == "revoke" else key_of(admin)
    reader.connection.home.trust(key.id)
    made = put(admin, range(8), "doc", key=key)
    settle(reader, admin)
    assert matches(reader, range(8)) == matches(reader, range(8)) == [(made.digest, 2)]
    if change == "revoke":  # Not through this home, which would know at once.
        admin.connection.catalog.service.call(pb.EndKeyRequest(key=key.id, revoke=True), pb.EndKeyResponse)
    elif change == "dispute":
        attest(admin, made, key, Dispute(step=0, key=made.steps[0].key, tensor="state"))
    else:
        admin.remove(made.digest if change == "remove" else "doc")
    wait_until(lambda: matches(reader, range(8)) == [], watch.LEASE_SECONDS + 1)
    assert is_watching(reader)


def test_nothing_is_grafted_while_a_notice_that_was_announced_cannot_be_read(team, monkeypatch):
    (reader, admin), key = team, SigningKey()
    reader.connection.home.trust(key.id)
    made = put(admin, range(8), key=key)
    settle(reader, admin)
    assert matches(reader, range(8)) == [(made.digest, 2)]
    admin.connection.catalog.service.call(pb.EndKeyRequest(key=key.id, revoke=True), pb.EndKeyResponse)
    settle(reader, admin)
    with patch.object(reader.connection.verifier.log, "sync", side_effect=kvgraft.RateLimited("busy")):
        for _ in range(2):
            with pytest.raises(kvgraft.RateLimited):
                matches(reader, range(8))
    assert matches(reader, range(8)) == []


def test_changes_are_announced_while_slow_reads_hold_every_other_connection(team, replicas):
    reader, admin = team
    made = put(admin, range(8))
    settle(reader, admin)
    assert matches(reader, range(8))
    with ThreadPoolExecutor(6) as pool, psycopg.connect(replicas[0].database) as db:
        db.execute("LOCK signers")
        for _ in range(6):
            pool.submit(reader.connection.catalog.signers.roster, reader.namespace)
        wait_until(lambda: db.execute("SELECT count(*) FROM pg_locks WHERE NOT granted").fetchone() == (6,))
        admin.remove(made.digest)
        settle(reader, admin)
        assert matches(reader, range(8)) == []


def test_a_deposit_is_seen_and_a_clients_own_at_once(team):
    reader, admin = team
    for registry in team:
        settle(registry, admin)
        assert matches(registry, range(8)) == []
    made = put(admin, range(8))
    assert matches(admin, range(8)) == [(made.digest, 2)]
    wait_until(lambda: matches(reader, range(8)), 5)


def test_a_revoked_token_ends_a_watch_and_its_lookups_on_another_replica(team):
    reader, admin = team
    put(admin, range(8))
    settle(reader, admin)
    assert matches(reader, range(8))
    admin.tokens.revoke(reader.tokens.current().id)
    with pytest.raises(kvgraft.Unauthenticated, match="revoked"):
        end = time.monotonic() + 5
        while time.monotonic() < end:
            matches(reader, range(8))


def test_nothing_is_answered_from_memory_once_the_registry_is_silent(replicas, team):
    reader, admin = team
    settle(reader, admin)
    with replicas[0].frozen():
        wait_until(lambda: not is_watching(reader), watch.LEASE_SECONDS + 1)
    made = put(admin, range(8))
    settle(reader, admin)
    assert matches(reader, range(8)) == [(made.digest, 2)]


def test_a_watch_goes_on_after_a_restart_with_what_it_missed(serve, calls):
    replica = serve("--no-auth", *METRICS)
    with (
        kvgraft.connect(replica.address) as reader,
        kvgraft.connect(replica.folder / "home/registry") as behind,
    ):
        settle(reader, behind)
        assert replica.stop(15) == 0
        made = put(behind, range(8))
        replica.start()
        settle(reader, behind)
        assert matches(reader, range(8)) == [(made.digest, 2)] and calls(replica, "ListKeys") == 0


def test_a_manifest_is_sent_once_and_a_new_attestation_by_itself(any_registry, monkeypatch):
    made, sizes, service = put(any_registry, range(400)), [], any_registry.connection.catalog.service
    witness, send = SigningKey(), service.call
    any_registry.connection.home.trust(witness.id)

    def measured(request, kind, **options):
        reply = send(request, kind, **options)
        if kind is pb.LookupPrefixResponse:
            sizes.append((len(reply.artifact.manifest), len(reply.artifact.attestations)))
        return reply

    monkeypatch.setattr(service, "call", measured)
    for tokens in (range(400), range(200)):
        assert matches(any_registry, tokens, most=1) == [(made.digest, len(tokens) // 4)]
    attest(any_registry, made, witness, kvgraft.formats.attestation.Deposit(model="test"))
    assert len(next(iter(search(any_registry, range(400)))).resolved.artifact.attestations) == 2
    assert sizes == [(len(made.artifact.data), 1), (0, 0), (0, 1)]


def test_keys_come_in_pages_and_too_many_are_not_listed(registry, monkeypatch):
    made = put(registry, range(400))
    monkeypatch.setattr(changes, "_PAGE_ROWS", 30)
    listener = watch.Watch(registry.connection.catalog, "default", print)
    assert listener._list_keys().artifacts == 1 and len(listener._view.keys) == 101
    assert all(step.key.raw in listener._view.keys for step in made.steps)
    monkeypatch.setattr(kvgraft.base.limits, "LISTED_KEYS", 40)
    fresh = watch.Watch(kvgraft.connect().connection.catalog, "default", print)
    assert fresh._list_keys().artifacts is None and fresh._view.keys is None
