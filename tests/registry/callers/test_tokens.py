"""Tokens that make tokens, calls that arrive twice, and floods of bad tokens."""

import secrets
from contextlib import closing

import grpc
import pytest
from sqlalchemy import event
from sqlalchemy.engine import Engine

import kvgraft
from kvgraft.rpc.grpc_service import GrpcService
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.embedded import EmbeddedService
from kvgraft_registry.handlers.callers.authenticator import Authenticator
from tests.support.artifacts import put


def works(replica, token):
    try:
        with kvgraft.connect(replica.address, token=token.secret) as registry:
            return bool(registry.tokens.current())
    except kvgraft.Unauthenticated:
        return False


@pytest.mark.parametrize("deployment", ["grpc_sqlite", "grpc_postgres"])
def test_revoking_a_token_ends_those_that_it_made_unless_told_otherwise(request, deployment, cli):
    replica = request.getfixturevalue(deployment)
    root = replica.token({"*": "admin"})

    def line(*owners):
        made = []
        for owner in owners:
            with kvgraft.connect(replica.address, token=made[-1].secret if made else root) as registry:
                made.append(registry.tokens.create(owner, admin="family"))
        return made

    remote = {"KVGRAFT_REGISTRY": replica.address, "KVGRAFT_TOKEN": root}
    first, second = line("a", "b", "c", "d"), line("a", "b")
    # An owner's name is free text, and can look like the end of another's.
    third = line(f"x ({first[0].id})", "y")
    assert cli("token", "revoke", first[1].id, "--keep-made", "--json", **remote).json["also_revoked"] == []
    assert [works(replica, token) for token in first] == [True, False, True, True]
    ended = cli("token", "revoke", first[0].id, "--json", **remote).json["also_revoked"]
    assert sorted(ended) == sorted(token.id for token in first[2:])
    assert [works(replica, token) for token in first + second + third] == [False] * 4 + [True] * 4


@pytest.mark.parametrize("any_registry", ["grpc_sqlite", "grpc_postgres"], indirect=True)
def test_a_call_whose_reply_was_lost_is_done_once(any_registry, monkeypatch):
    registry, retrying = any_registry, GrpcService._retrying
    made = [put(registry, range(start, start + 8), f"doc-{start}") for start in (0, 20)]

    def twice(self, send, *more):
        retrying(self, send, *more)
        return retrying(self, send, *more)

    with monkeypatch.context() as patch:
        patch.setattr(GrpcService, "_retrying", twice)
        token = registry.tokens.create("once", read=registry.namespace)
        registry.remove("doc-0")
        registry.remove(made[1].digest)
    assert [each.id for each in registry.tokens.list() if each.owner == "once"] == [token.id]
    for target in ("doc-0", made[1].digest):
        with pytest.raises(kvgraft.NotFound):
            registry.remove(target)
    taken = pb.CreateTokenRequest(
        owner="other", grants={registry.namespace: "read"}, secret=token.secret[:-64] + "0" * 64
    )
    with pytest.raises(kvgraft.InvalidInput, match="another token has the id"):
        registry.connection.catalog.service.call(taken, pb.CreateTokenResponse)


def bad():
    return f"kvg1_{secrets.token_hex(6)}_{secrets.token_hex(32)}"


def test_bad_tokens_do_not_reach_the_database_and_lock_nobody_out(tmp_path):
    with closing(EmbeddedService(tmp_path / "registry")) as service:
        request = pb.CreateTokenRequest(owner="good", grants={"a": "read"})
        good, asked = service.call(request, pb.CreateTokenResponse).secret, []
        checker = Authenticator(service._dispatcher.database, None)

        def count(*call):
            asked.extend([call] * ("tokens" in call[2]))

        def check(secret):
            checker.screen(secret, lambda: "proxy")
            return checker.check(secret, lambda: "proxy")

        event.listen(Engine, "before_cursor_execute", count)
        try:
            for secret in [bad() for _ in range(2000)] + ["nonsense"] * 2000:
                with pytest.raises((kvgraft.Unauthenticated, kvgraft.RateLimited)):
                    check(secret)
        finally:
            event.remove(Engine, "before_cursor_execute", count)
        assert 0 < len(asked) < 200 and check(good).owner == "good"


def test_a_server_limits_them(serve):
    replica, codes = serve(), set()
    with grpc.insecure_channel(replica.address.removeprefix("grpc://")) as channel:
        ask = channel.unary_unary("/kvgraft.v1.RegistryService/WhoAmI")
        good = replica.token({"a": "read"})
        for _ in range(200):
            codes.add(ask.future(b"", metadata=[("authorization", f"Bearer {bad()}")]).code())
        assert codes == {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert ask(b"", metadata=[("authorization", f"Bearer {good}")])
