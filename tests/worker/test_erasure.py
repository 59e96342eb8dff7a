"""Finding a text, and what an erasure does to a running worker."""

from pathlib import Path

import pytest

import kvgraft
from kvgraft_worker import find_text
from tests.support.artifacts import chunk_file, flip_bit, wait_for_cache
from tests.support.models import ids, tiny_tokenizer


def test_grep_finds_a_text_however_it_was_cut_and_says_what_it_could_not_search(cli, model_folder, registry):
    Path("a.txt").write_text("Jané Doe was born\n  on a Tuesday.\n")
    Path("b.txt").write_text("Nobody else was.\n")
    for name, flags in (("a", ()), ("a", ("--raw",)), ("b", ())):
        assert (
            cli(
                "deposit",
                f"{name}.txt",
                "-m",
                model_folder,
                "--step",
                16,
                "-t",
                name + "-raw" * len(flags),
                *flags,
            ).code
            == 0
        )
    found = cli("grep", "JANE\u0301 doe was born on", "-i", "-m", model_folder, "--json").json
    assert [each["tags"] for each in found] == [["a:latest"], ["a-raw:latest"]]
    assert "No artifact" in cli("grep", "JANÉ", "-m", model_folder).err
    assert "Jané Doe was born on a Tuesday." in cli("grep", "Doe").out
    colleague = {"KVGRAFT_HOME": "colleague", "KVGRAFT_REGISTRY": registry.address}
    unsearched = cli("grep", "Doe", **colleague)
    unsearched.refused(1, "3 artifacts could not be searched", "tokenizer of tiny-llama", "--model")
    Path("tiny-llama").symlink_to(model_folder)
    assert "Jané Doe was born on a Tuesday." in cli("grep", "Doe", **colleague).out
    flip_bit(chunk_file(registry, registry.inspect("b")[0].chunks[0]))
    damaged = cli("grep", "Doe")
    assert damaged.code == 1 and "a:latest" in damaged.out and "damaged" in damaged.err
    cli("grep", "Doe", "-n", "typo").refused(3, "no namespace typo")
    cli("grep", " \n").refused(2, "give a text")


def test_ids_outside_a_tokenizer_are_not_searched_with_it(worker, make_worker, model, registry):
    worker.deposit([tiny_tokenizer()("by ids alone")["input_ids"]])
    assert [found.excerpt for found in find_text(registry, "ids", models=worker)] == ["by ids alone"]
    worker.core.tokenizer.size = 5
    assert "--model" in find_text(registry, "ids", models=worker)[0].problem


@pytest.mark.parametrize("hears", ["itself", "through another process"])
def test_a_worker_empties_its_memory_and_keeps_the_rest_of_its_disk(
    serve, make_worker, model, hears, monkeypatch
):
    address, secret, other = serve("--no-auth").address, ids(48), [*ids(48)[:16], *ids(32, 1)]
    monkeypatch.setattr("kvgraft.trust.freshness.POLL_SECONDS", 0 if hears == "itself" else 600)
    monkeypatch.setenv("KVGRAFT_WATCH", "off")
    with kvgraft.connect(address) as registry, kvgraft.connect(address, home="admin") as admin:
        worker = make_worker(model, registry=registry)
        worker.prefill([secret, [1]])  # It keeps these steps as its own.
        worker.deposit([secret], "secret")
        kept = worker.deposit([other], "other")
        fresh = worker.prefill([secret, [2]], fresh=True)
        assert [worker.prefill([prompt, [1]]).grafted for prompt in (secret, secret, other)] == [48] * 3
        wait_for_cache(registry)
        admin.erase("secret")
        if hears != "itself":
            with kvgraft.connect(address) as neighbour:
                neighbour.log.checkpoint()
        assert worker.core.runner.reader.memory.size
        with pytest.raises(kvgraft.NotFound) if hears == "itself" else pytest.raises(kvgraft.InvalidInput):
            worker.prefill([[1]], context="secret") if hears == "itself" else worker.prefill([])
        assert not worker.core.runner.reader.memory.size
        after = worker.prefill([secret, [2]])
        assert (after.grafted, after.logits_sha256) == (16, fresh.logits_sha256)
        [cached] = registry.cache.list()
        assert cached.digest == kept.digest and cached.cached_size > kept.size * 0.9
