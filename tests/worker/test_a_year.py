"""A corpus through the changes of a year."""

from collections import Counter
from pathlib import Path

import pytest

import kvgraft
from kvgraft_worker import Corpus, Worker, find_text, rebuild_tags
from tests.support.artifacts import files_holding
from tests.support.models import ids, tiny, tiny_tokenizer


@pytest.mark.parametrize("count", [8, pytest.param(200, marks=pytest.mark.long)])
def test_a_corpus_follows_its_folder_a_new_fingerprint_retention_a_mirror_and_an_erasure(registry, count):
    model, folder = tiny(), Path("docs")

    def worker_on(where, step):
        return Worker.from_transformers(model, tiny_tokenizer(), registry=where, step=step)

    def did(outcomes):
        return Counter(outcome.status for outcome in outcomes)

    def deposit():
        return did(
            o
            for i in range(2)
            for o in Corpus(folder, "docs", shard=(i, 2), prune=True, raw=True).deposit(old)
        )

    def check(where, step):
        worker = worker_on(where, step)
        files = {f"docs:{path.name}": path.read_text() for path in folder.iterdir()}
        assert {tag for row in where.artifacts() for tag in row.tags} == files.keys()
        for tag, text in files.items():
            grafted, fresh = worker.prefill(["Why?"], context=tag), worker.prefill([text, "Why?"], fresh=True)
            assert (
                grafted.grafted == where.inspect(tag)[0].tokens
                and grafted.logits_sha256 == fresh.logits_sha256
            )
        assert not where.audit().findings

    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.txt").write_text(f"Rule {number}: be on time, and say so.")
    old = worker_on(registry, 16)
    assert deposit() == {"deposited": count}
    check(registry, 16)

    for name in ("0", "1", "new"):
        (folder / f"{name}.txt").write_text(f"Rule {name}: be early.")
    for name in ("2", "3"):
        (folder / f"{name}.txt").unlink()
    assert deposit() == {"deposited": 3, "unchanged": count - 4, "pruned": 2}
    check(registry, 16)

    new = worker_on(registry, 8)
    assert [did(rebuild_tags(new, "docs")) for _ in range(2)] == [
        {"deposited": count - 1},
        {"unchanged": count - 1},
    ]
    assert [row.tags for row in registry.collect(keep_last=1).removals] == [(), ()]
    check(registry, 16)
    check(registry, 8)

    with kvgraft.connect("./mirror") as mirror:
        assert registry.mirror(mirror).artifacts == 2 * (count - 1)
        assert mirror.collect(keep_last=1).artifacts == 0
        check(mirror, 8)

        (folder / "new.txt").unlink()
        [found, _] = find_text(registry, "Rule new", models=old)
        assert len(registry.erase(found.digest).artifacts) == 2 and not registry.mirror(mirror).problems
        assert deposit() == {"unchanged": count - 2}
        for where in (registry, mirror):
            assert not find_text(where, "Rule new", models=old)
            assert files_holding(where.address, b"new.txt") == []
            check(where, 8)


def test_an_edit_during_a_rebuild_is_not_taken_back(registry):
    old, new = (Worker.from_transformers(tiny(), registry=registry, step=step) for step in (16, 8))
    old.deposit([ids(20)], "doc")
    edits = []
    new.rebuild("doc", progress=lambda *_: edits or edits.append(old.deposit([ids(20, 1)], "doc")))
    assert [rebuild_tags(worker, "doc")[0].status for worker in (old, new)] == ["unchanged", "deposited"]
    assert {artifact.prompt_digest for artifact in registry.inspect("doc")} == {edits[0].prompt_digest}
