"""Workers that store conversations in one registry."""

import itertools
import random
from contextlib import ExitStack

import kvgraft
from kvgraft_worker import Worker
from tests.support.models import STEP, ids


class Fleet(ExitStack):
    """An admin's connection, and replicas with homes of their own. By default they share the admin's key."""

    def __init__(self, folder, address=None, namespace="chat", token=None):
        super().__init__()
        self.folder = folder
        self.address = address or folder / "registry"
        self._options = {"namespace": namespace, "token": token}
        self._numbers = itertools.count()
        self.admin = self.connect(shares_key=False)
        self.key = self.admin.keys.own().key
        self.admin.namespaces.set_conversations(True)

    def connect(self, *, shares_key=True, **options):
        home = self.folder / f"home{next(self._numbers)}"
        registry = self.enter_context(kvgraft.connect(self.address, home=home, **self._options | options))
        if shares_key:
            (home / "keys").mkdir()
            (home / "keys/signing.pem").write_bytes(self.admin.connection.home.key_path.read_bytes())
            registry.keys.trust(self.key, name="fleet")
        return registry

    def replica(self, model, tokenizer=None, *, portable=False, **options):
        registry = self.connect(**options)
        worker = Worker.from_transformers(model, tokenizer, registry=registry, step=STEP, portable=portable)
        worker.store_conversations()
        return worker

    def conversations(self, caller=None):
        return list(self.admin.conversations.list(caller))

    def stored_bytes(self):
        return self.admin.quotas.get().stored_bytes

    def objects(self):
        """The files of an embedded registry's store."""
        return [path for path in (self.address / "chunks").rglob("*") if path.is_file()]


def growing(turns, seed=0):
    """Yield a chat's prompts as segments. Each adds a reply and a question."""
    chance = random.Random(seed)
    segments = [ids(2 * STEP + 3, seed), ids(7, seed + 1)]
    for _ in range(turns):
        yield segments
        segments = [*segments, *(ids(chance.randint(1, 2 * STEP), chance.random()) for _ in range(2))]


def length(segments):
    return sum(map(len, segments))


def run_turn(worker, segments, caller="ada", **options):
    """Run a prompt, and wait until it is stored."""
    result = worker.prefill(segments, caller=caller, **options)
    worker.store_conversations().flush()
    return result
