"""The fault run's reader: a tiny model that grafts while the files of its home are damaged, one at a time.

The registry holds a sound artifact, and wrong state under a revoked key and under a dispute.
"""

import shutil
import warnings
from collections import Counter

import kvgraft
from kvgraft_worker import Worker
from kvgraft_worker.base.tiers import Tier
from tests.support.artifacts import wait_for_cache
from tests.support.damage import DAMAGE, damage
from tests.support.models import STEP, as_bytes, forget, ids, poisoning, reference, tiny

NAMESPACE, QUESTION = "readers", ids(3, seed=9)
DOCUMENTS = {name: ids(2 * STEP + 1, seed=seed) for seed, name in enumerate(("sound", "revoked", "disputed"))}
_MENDS_ITSELF = ("cache", "log_memory.json", "log_memory.backup.json", "notices.json", "followed")


class Reader:
    def __init__(self, folder, address):
        self._folder, self._address, self._home = folder, address, folder / "home"
        self.chunks, self.violations, self.counts = set(), [], Counter()
        model = tiny()
        self._expected = {name: as_bytes(reference(model, [d, QUESTION])[0]) for name, d in DOCUMENTS.items()}
        with kvgraft.connect(address, namespace=NAMESPACE, home=self._home) as registry:
            worker = Worker.from_transformers(model, registry=registry, step=STEP)
            self._runner, worker.core.runner.reader.memory = worker.core.runner, Tier(0)
            for name in DOCUMENTS:
                self._deposit(registry, name)
            assert not worker.replay("disputed").matches
            registry.signers.revoke("revoked")
            registry.signers.register("sound", "sound")
            registry.signers.register(unwanted := kvgraft.Keys(folder / "unwanted").own().key, "unwanted")
            registry.keys.distrust(registry.keys.trust(unwanted))
        kvgraft.login(address, namespace=NAMESPACE, home=self._home).close()
        shutil.copytree(self._home, folder / "backup")

    def _deposit(self, registry, name):
        with kvgraft.connect(self._address, namespace=NAMESPACE, home=self._folder / name) as theirs:
            worker = Worker(self._runner, None, theirs)
            with poisoning(step=-1 if name == "sound" else 1, layer=0):
                self.chunks |= {*worker.deposit([DOCUMENTS[name]], name).chunks}
            registry.keys.trust(theirs.keys.own().pem, name=name)
            registry.pull(name, self._folder / f"{name}.kvg")

    def _graft(self, name, *, from_archive):
        """As a new process would, with nothing in memory."""
        with kvgraft.connect(self._address, namespace=NAMESPACE, home=self._home) as registry:
            worker = Worker(self._runner, None, registry)
            forget(worker)
            if from_archive:
                result = worker.prefill([QUESTION], context=self._folder / f"{name}.kvg")
            else:
                result = worker.prefill([DOCUMENTS[name], QUESTION])
            wait_for_cache(registry)
        if as_bytes(result.logits) != self._expected[name] or (result.grafted and name != "sound"):
            self.violations.append(
                f"the reader grafted {result.grafted} tokens of {name}, or got wrong logits"
            )
        return result.grafted

    def endure(self, faults, chance):
        warnings.simplefilter("ignore", kvgraft.KvgraftWarning)
        for _ in range(faults):
            path = chance.choice(sorted(p for p in self._home.rglob("[!.]*") if p.is_file()))
            how, name = chance.choice(list(DAMAGE)), chance.choice(list(DOCUMENTS))
            damage(path, how, chance)
            try:
                outcome = "grafted" if self._graft(name, from_archive=chance.random() < 0.3) else "computed"
            except kvgraft.KvgraftError:
                outcome = "refused"
            except Exception as error:
                outcome = "crashed"
                self.violations.append(f"with {path.name} {how}: {error!r}")
            self.counts[outcome] += 1
            # An owner puts back a file that nothing can rebuild.
            relative = path.relative_to(self._home)
            if not {*relative.parts} & {*_MENDS_ITSELF}:
                shutil.copy(self._folder / "backup" / relative, path)

    def finish(self):
        for from_archive in (False, True):
            if not self._graft("sound", from_archive=from_archive):
                self.violations.append("the sound artifact no longer grafts")
        return dict(self.counts)
