"""A running worker whose token is revoked forgets what it grafted."""

import pytest

import kvgraft
from tests.support.artifacts import key_of, wait_for_cache
from tests.support.models import assert_exact, ids


@pytest.mark.filterwarnings("ignore::kvgraft.KvgraftWarning")
def test_a_refused_worker_empties_its_memory_once_and_its_disk(serve, make_worker, model, monkeypatch):
    monkeypatch.setenv("KVGRAFT_WATCH", "off")
    monkeypatch.setenv("KVGRAFT_RETRY_FOR", "0s")
    replica, secret = serve(), ids(48)
    with kvgraft.connect(replica.address, token=replica.token({"*": "admin"}), home="admin") as admin:
        stored = make_worker(model, registry=admin).deposit([secret], "secret")
        token = admin.tokens.create("reader", read="default")
        with kvgraft.connect(replica.address, token=token.secret) as registry:
            registry.keys.trust(key_of(admin).id.pem())
            worker = make_worker(model, registry=registry)
            assert [worker.prefill([secret, [1]]).grafted for _ in range(3)] == [48] * 3
            wait_for_cache(registry)
            assert registry.cache.usage().size > stored.size / 2

            admin.tokens.revoke(token.id)
            admin.erase("secret")
            other = [ids(48, seed=1), [1]]
            assert_exact(worker.prefill(other), model, other, grafted=0)
            assert registry.cache.usage().size == 0
            # Later refusals leave alone what it has computed since.
            assert_exact(worker.prefill(other), model, other, grafted=48)

            replica.stop()
            with pytest.raises(kvgraft.Unreachable):
                worker.prefill([[1]], context=stored.digest)
            assert_exact(worker.prefill([secret, [2]]), model, [secret, [2]], grafted=0)
