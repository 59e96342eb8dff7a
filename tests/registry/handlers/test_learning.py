"""The queue of wanted prefixes, on each deployment."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import kvgraft
from kvgraft.base import limits
from kvgraft.v1 import registry_pb2 as pb
from tests.support import servers
from tests.support.artifacts import machine, prefix, put, removed_by, sql, want


class Lease:
    def __init__(self, registry, seconds=60, fingerprint=None, name=None):
        self._call = registry.connection.catalog.service.call
        self.names = {"namespace": registry.namespace, "lease": name or secrets.token_hex(16)}
        request = pb.LeaseWantedRequest(
            **self.names, fingerprint=(fingerprint or machine()).digest, seconds=seconds
        )
        self.reply = self._call(request, pb.LeaseWantedResponse)
        self.key = self.reply.key

    def renew(self, seconds=60):
        return self._call(
            pb.RenewWantedRequest(**self.names, key=self.key, seconds=seconds), pb.RenewWantedResponse
        ).held

    def finish(self, **how):
        self._call(
            pb.FinishWantedRequest(**self.names, key=self.key, posted_at=self.reply.posted_at, **how),
            pb.FinishWantedResponse,
        )


@pytest.fixture
def learning(any_registry):
    any_registry.namespaces.set_learning(True)
    return any_registry


def states(registry):
    return [(entry.state, entry.attempts) for entry in registry.wanted.list()]


def test_nothing_is_taken_until_an_admin_says_so_and_turning_it_off_empties_the_queue(any_registry):
    registry = any_registry
    with pytest.raises(kvgraft.Denied, match="kvgraft namespace learn"):
        want(registry, [range(8)])
    assert registry.namespaces.set_learning(True, keep=timedelta(days=2)).enabled
    key = want(registry, [range(8)])
    assert want(registry, [range(4), range(4, 8)]) == key != want(registry, [range(3), range(3, 8)])
    assert [(entry.tokens, entry.posts) for entry in registry.wanted.list()] == [(8, 2), (8, 1)]
    assert registry.namespaces.set_learning(False).keep == timedelta(days=2)
    assert not registry.wanted.list() and registry.quotas.get().stored_bytes == 0
    assert not registry.audit().findings


def test_workers_never_share_a_lease_and_take_what_saves_most_first(learning):
    keys = [want(learning, [range(4 * n)]) for n in range(1, 13)]
    first = Lease(learning)
    assert (first.key, first.reply.prefix) == (keys[-1], prefix([range(48)]))
    assert Lease(learning, name=first.names["lease"]).key == first.key  # The call arrived twice.
    with ThreadPoolExecutor(6) as threads:
        taken = list(threads.map(lambda _: Lease(learning).key, range(15)))
    assert sorted(filter(None, taken)) == sorted(keys[:-1]) and states(learning) == [("leased", 1)] * 12


def test_a_worker_of_another_fingerprint_gets_only_the_reason(learning):
    want(learning, [range(8)])
    other = Lease(learning, fingerprint=machine("b"))
    assert not other.key and other.reply.other_fingerprint == prefix([]).fingerprint


def test_a_killed_worker_loses_nothing_until_the_prefix_has_killed_three(learning):
    key = want(learning, [range(8)])
    Lease(learning).finish()
    assert states(learning) == [("waiting", 0)]
    dead = []
    for _ in range(3):
        dead.append(Lease(learning, seconds=0.01))
        time.sleep(0.03)
    assert [lease.key for lease in dead] == [key] * 3 and not dead[0].renew() and not Lease(learning).key
    [before] = learning.wanted.list()
    want(learning, [range(8)])
    [entry] = learning.wanted.list()
    assert (entry.state, entry.expires_at) == ("set aside", before.expires_at) and "ran out" in entry.failure
    assert dead[-1].renew() and states(learning) == [("leased", 3)]
    with pytest.raises(kvgraft.InvalidInput, match="does not hold"):
        dead[0].finish(artifact=put(learning, range(4)).digest)
    dead[0].finish(artifact=put(learning, range(8)).digest)
    assert not learning.wanted.list()


def test_a_failure_is_kept_with_a_pause(learning):
    key = want(learning, [range(8)])
    Lease(learning).finish(failure="out of\0\n memory" + "!" * 1000)
    [entry] = learning.wanted.list()
    assert (
        entry.failure.startswith("out of memory!") and len(entry.failure) <= 500 and not Lease(learning).key
    )
    with pytest.raises(kvgraft.NotFound):
        learning.wanted.drop("0" * 8)
    with pytest.raises(kvgraft.InvalidInput):
        learning.wanted.drop("")
    assert learning.wanted.drop(key[7:19]) == key and learning.wanted.clear() == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"segments": [4, 0, 4]}, "must not be empty"),
        ({"segments": [9]}, "add up"),
        ({"segments": [], "tokens": b""}, "must not be empty"),
        ({"segments": [2**32 - 1] * 3}, "tokens in a wanted prefix"),
        ({"segments": [1] * 20_000, "tokens": bytes(80_000)}, "steps in a wanted prefix"),
        ({"fingerprint": b"[]"}, "fingerprint"),
        ({"fingerprint": b'{"step":"4"}'}, "step must be"),
        ({"fingerprint": b" " * 300_000}, "bytes in a fingerprint"),
    ],
)
def test_a_bad_prefix_is_refused(registry, change, words):
    registry.namespaces.set_learning(True)
    good = prefix([range(8)])
    fields = {"fingerprint": good.fingerprint, "tokens": good.tokens, "segments": [8]} | change
    with pytest.raises(kvgraft.InvalidInput, match=words):
        registry.connection.catalog.service.call(
            pb.PostWantedRequest(namespace="default", prefix=fields), pb.PostWantedResponse
        )
    assert not registry.wanted.list()


def test_the_queue_is_bounded_counts_against_the_quota_and_expires(registry, monkeypatch):
    monkeypatch.setattr(limits, "WANTED", 2)
    registry.namespaces.set_learning(True)
    size = prefix([range(100)]).ByteSize()
    registry.quotas.set(size + 100)
    want(registry, [range(100)])
    assert registry.quotas.get().stored_bytes == size
    with pytest.raises(kvgraft.QuotaExceeded):
        want(registry, [range(1, 101)])
    registry.quotas.set(None)
    want(registry, [range(1, 101)])
    with pytest.raises(kvgraft.LimitExceeded, match="kvgraft work"):
        want(registry, [range(2, 102)])
    sql(registry, "UPDATE wanted SET expires_at = expires_at - 86401")
    assert not registry.wanted.list() and not Lease(registry).key and not registry.quotas.get().stored_bytes
    registry.collect()
    assert not sql(registry, "SELECT * FROM wanted")


def test_only_what_was_learned_has_no_tag_and_lies_unused_is_collected(registry):
    registry.namespaces.set_learning(True, keep=timedelta(days=1))
    by_hand = put(registry, [0] * 8)
    time.sleep(0.01)
    made = {}
    for token, name in enumerate(("by hand", "tagged", "used", "unused")):
        want(registry, [[token] * 8])
        made[name] = put(registry, [token] * 8, name if name == "tagged" else None)
        lease = Lease(registry)
        registry.wanted.clear()  # Too late to stop the deposit.
        lease.finish(artifact=made[name].digest)
    assert made["by hand"].digest == by_hand.digest and registry.collect().artifacts == 0
    sql(registry, "UPDATE artifacts SET used_at = used_at - 2 * 86400")
    registry.pull(made["used"].digest)
    registry.namespaces.set_learning(False)
    planned, done = registry.collect(dry_run=True), registry.collect()
    assert planned == done and removed_by(done) == [made["unused"].digest] and done.chunks == 3
    assert len(list(registry.artifacts())) == 3 and not registry.audit().findings


def test_the_queues_length_is_a_metric(serve):
    replica = serve("--no-auth", "--metrics-listen", "127.0.0.1:0")

    def lengths():
        return {name: value for name, value in servers.scrape(replica).items() if name.startswith("wanted")}

    with kvgraft.connect(replica.address) as registry:
        registry.namespaces.set_learning(True)
        for count in (4, 8, 12):
            want(registry, [range(count)])
        Lease(registry)
        expected = {"waiting": 2, "leased": 1, "set aside": 0}
        servers.wait_until(
            lambda: lengths() == {f"wanted_prefixes default {s}": n for s, n in expected.items()}
        )
