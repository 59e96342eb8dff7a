"""A reader that the registry refuses will hear of no erasure, so it keeps nothing."""

import pytest

import kvgraft
from tests.support.artifacts import key_of, matches, put
from tests.support.servers import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")


@pytest.fixture
def made(team):
    """An artifact that the reader has cached."""
    made = put(team.admin, range(8), "doc")
    with team.connect() as registry:
        registry.keys.trust(key_of(team.admin).id.pem())
        registry.pull("doc")
    return made


def exports_offline(team, made):
    with team.cable.cut(), team.connect() as registry:
        try:
            registry.pull(made.digest, "export.kvg")
        except kvgraft.Unreachable:
            return False
    return True


REFUSED = {
    "pull by digest": lambda registry, made: registry.pull(made.digest),
    "pull by tag": lambda registry, made: registry.pull("doc"),
    "lookup": lambda registry, made: matches(registry, made.tokens),
    "ls": lambda registry, made: list(registry.artifacts()),
    "whoami": lambda registry, made: registry.tokens.current(),
    "rm": lambda registry, made: registry.remove("doc"),
}


@pytest.mark.parametrize("asked", REFUSED)
def test_a_revoked_token_drops_the_registrys_cache(team, made, asked):
    team.admin.tokens.revoke(team.token.id)
    team.admin.erase("doc")
    with team.connect() as registry, pytest.raises(kvgraft.Unauthenticated):
        REFUSED[asked](registry, made)
    assert kvgraft.Cache().usage().size == 0
    assert not exports_offline(team, made)


def test_a_token_that_has_lost_one_namespace_drops_only_that(team, made):
    other = f"{team.namespace}-other"
    kept = put(team.admin, range(1, 9), f"{other}/doc")
    narrower = team.admin.tokens.create("reader", read=other).secret
    with team.connect(token=narrower) as registry:
        registry.pull(f"{other}/doc")
        with pytest.raises(kvgraft.Denied):
            registry.pull("doc")
    assert [cached.digest for cached in kvgraft.Cache().list()] == [kept.digest]
    assert not exports_offline(team, made)


def test_an_outage_or_a_refusal_of_another_right_drops_nothing(team, made):
    with team.connect() as registry:
        for refused in (
            lambda: registry.remove("doc"),
            lambda: registry.erase("doc"),
            lambda: put(registry, range(4)),
            lambda: registry.tokens.create("more", read=team.namespace),
            lambda: registry.pull("elsewhere/doc"),
        ):
            with pytest.raises(kvgraft.Denied):
                refused()
    with team.cable.cut(), team.connect() as registry, pytest.raises(kvgraft.Unreachable):
        registry.pull("doc")
    with pytest.raises(kvgraft.Unauthenticated):
        kvgraft.login(team.cable.address, token="mistyped")
    assert exports_offline(team, made)


def test_an_archive_that_is_written_offline_has_the_proofs_of_the_pull(team, made):
    assert exports_offline(team, made)
    with team.connect() as registry:
        [resolved] = registry.connection.resolver.resolve("export.kvg")
    assert resolved.inclusion.entries.keys() == {made.artifact.attestations[0].digest}


def test_other_addresses_of_that_registry_go_and_other_registries_stay(team, made, serve, guarded_replica):
    direct = put(team.admin, range(1, 9))
    with kvgraft.connect(guarded_replica.address, token=team.token.secret, namespace=team.namespace) as same:
        same.pull(direct.digest)
    with kvgraft.connect(serve("--no-auth").address) as unrelated:
        kept = put(unrelated, range(2, 10))
        unrelated.pull(kept.digest)
    team.admin.tokens.revoke(team.token.id)
    with team.connect() as registry, pytest.raises(kvgraft.Unauthenticated):
        registry.pull("doc")
    [cached] = kvgraft.Cache().list()
    assert (cached.digest, cached.cached_size) == (kept.digest, kept.artifact.size)


def test_an_idle_process_that_watches_drops_the_cache_unasked(team, made):
    with team.connect() as registry:
        wait_until(lambda: registry.connection.resolver.watch(team.namespace).view())
        team.admin.tokens.revoke(team.token.id)
        wait_until(lambda: kvgraft.Cache().usage().size == 0)
    assert not exports_offline(team, made)
