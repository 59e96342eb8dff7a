"""A clock that is, or once was, wrong gives no trust back."""

import json
import os
import time
from datetime import datetime, timedelta

import jwt
import pytest

import kvgraft
from kvgraft.base import openid
from kvgraft.config.credentials import Session, SignIn
from kvgraft.config.home import Home
from kvgraft.formats.keys import SigningKey
from tests.support.artifacts import key_of, matches, put, set_policy
from tests.support.homes import clock_off_by
from tests.support.servers import wait_until

YEAR = timedelta(days=365)
DAY = timedelta(days=1)

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


@pytest.fixture
def made(team, home):
    """An artifact in doc.kvg, for a reader that may be a week behind the log."""
    made = put(team.admin, range(8), "doc")
    with team.connect() as registry:
        registry.keys.trust(key_of(team.admin).id.pem())
        registry.pull("doc", "doc.kvg")
    set_policy(home, 'replays = 0\nmax_checkpoint_age = "7d"')
    return made


def verify(team):
    with team.connect() as registry:
        return registry.verify("doc.kvg")


def test_a_reading_that_is_dated_in_the_future_counts_as_unknown_until_the_next(team, made):
    with clock_off_by(YEAR):
        assert verify(team)
    with team.cable.cut(), pytest.raises(kvgraft.TrustError, match=r"in the future.*max_checkpoint_age"):
        verify(team)
    assert verify(team)
    with team.cable.cut():
        assert verify(team)
        with clock_off_by(8 * DAY), pytest.raises(kvgraft.TrustError, match="max_checkpoint_age"):
            verify(team)


def test_such_a_reading_does_not_become_fresh_when_its_date_comes(team, made):
    with clock_off_by(30 * DAY):
        assert verify(team)
    with team.cable.cut(), clock_off_by(31 * DAY), pytest.raises(kvgraft.TrustError, match="31 days"):
        verify(team)


@pytest.mark.parametrize("shown", [-YEAR, DAY], ids=["before the reading", "after it"])
def test_a_clock_that_is_set_back_does_not_make_a_reading_younger(team, made, shown):
    eight_days_later = clock_off_by(shown, monotonic=8 * DAY.total_seconds())
    with team.cable.cut(), eight_days_later, pytest.raises(kvgraft.TrustError, match="max_checkpoint_age"):
        verify(team)


def test_a_process_that_wakes_from_sleep_reads_the_log_first(team):
    made = put(team.admin, range(8), key=(leaked := SigningKey()))
    with team.connect() as registry:
        registry.keys.trust(leaked.id.pem())
        assert matches(registry, made.tokens) == [(made.digest, 2)]
        team.admin.signers.revoke(leaked.id)
        with clock_off_by(DAY):  # The monotonic clock stood still.
            assert matches(registry, made.tokens) == []


def test_a_process_that_wakes_from_sleep_uses_no_remembered_answer(team):
    with team.connect() as registry:
        watch = registry.connection.resolver.watch(team.namespace)
        wait_until(watch.view)
        with team.cable.trickling(rate=1), clock_off_by(DAY):
            assert watch.view() is None


def test_a_delegation_expires_for_a_reader_whose_clock_is_behind(team):
    builder = SigningKey()
    made = put(team.admin, range(8), key=builder)
    kvgraft.Keys().trust(key_of(team.admin).id, root=True)
    added = team.admin.delegations.add(builder.id, "builder", lifetime=timedelta(seconds=2))
    team.admin.pull(made.digest, "doc.kvg")
    wait_until(lambda: time.time() > added.expires_at.timestamp() + 0.1)
    with clock_off_by(-DAY):
        with pytest.raises(kvgraft.TrustError, match="delegation expired"):
            verify(team)
        with team.connect() as registry:
            assert [each.status for each in registry.delegations.list()] == ["expired"]
        with team.cable.cut(), pytest.raises(kvgraft.TrustError, match="delegation expired"):
            verify(team)


def test_a_clock_that_was_ahead_once_ends_no_delegation(team):
    builder = SigningKey()
    team.admin.pull(put(team.admin, range(8), key=builder).digest, "doc.kvg")
    kvgraft.Keys().trust(key_of(team.admin).id, root=True)
    team.admin.delegations.add(builder.id, "builder")
    with clock_off_by(YEAR), pytest.raises(kvgraft.TrustError, match="delegation expired"):
        verify(team)
    with team.cable.cut():
        assert verify(team)


def test_a_clock_that_is_ahead_signs_no_delegation(team):
    with clock_off_by(YEAR), pytest.raises(kvgraft.InvalidInput, match=r"clock is 36.* ahead"):
        team.admin.delegations.add(SigningKey().id, "builder", lifetime=DAY)
    assert team.admin.delegations.list() == []


def test_a_sign_in_that_was_renewed_by_a_clock_ahead_is_renewed_again(monkeypatch):
    def issued(name):
        return openid.IssuedTokens(jwt.encode({"sub": name, "iat": 0, "exp": 600}, "k" * 32), name)

    sign_in = SignIn(Home(), "grpc://127.0.0.1:1")
    with clock_off_by(YEAR):
        session = Session("http://127.0.0.1:1", "client", "http://127.0.0.1:1/token")
        sign_in.save(session.with_tokens(issued("old").id_token, "old"))
    monkeypatch.setattr(openid.IssuerClient, "refresh", lambda *_: issued("new"))
    assert sign_in() == issued("new").id_token
    assert json.loads(sign_in.path.read_text())["expires_at"] <= time.time() + 600


def test_files_from_the_future_leave_the_cache_first(team, home, monkeypatch):
    monkeypatch.setenv("KVGRAFT_CACHE_SIZE", "250kB")
    old, used, new = (put(team.admin, range(n, n + 4), row=25_000) for n in range(3))
    with team.connect() as registry:
        registry.pull(old.digest)
        for path in home.glob("cache/v1/*/*"):
            os.utime(path, (time.time() + YEAR.total_seconds(),) * 2)
        registry.pull(used.digest)
        registry.pull(new.digest)
        whole = {cached.digest for cached in registry.cache.list() if cached.cached_size == cached.size}
    assert whole == {used.digest, new.digest}


def test_a_clock_that_is_ahead_passes_over_no_live_token(team, monkeypatch):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) + YEAR

    monkeypatch.setattr("kvgraft.operations.access.tokens.datetime", Ahead)
    for lifetime in (None, DAY):
        team.admin.tokens.create(team.namespace, read=team.namespace, lifetime=lifetime)
    with clock_off_by(YEAR), pytest.raises(kvgraft.InvalidInput, match="has 2 tokens"):
        team.admin.tokens.revoke(team.namespace)
