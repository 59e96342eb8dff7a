"""`erase` removes what an interrupted command left in a library, and says how to free the rest."""

import re
import shlex
from pathlib import Path

import pytest

import kvgraft
from kvgraft_worker import find_text
from kvgraft_worker.library.storage.store import LibraryStore
from tests.support.artifacts import files_holding

SECRET = "The PIN of the patient Jane Doe is 4821, and she keeps it on a card."
TEXT = "\n\n".join(
    [SECRET, *(f"Paragraph {n} says that lunch is served at noon each day." for n in range(3))]
)
ENTRY = {"question": "Jane's PIN is 4821. What is it?", "program": "def solve(): return 4821", "answer": 4821}


def interrupt(monkeypatch, method, command, *arguments, **options):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LibraryStore, method, stop)
        command(*arguments, **options)


def holder(registry, kind):
    [found] = [each for each in find_text(registry, "4821") if any(f":{kind}-" in tag for tag in each.tags)]
    return found.digest


def assert_erased(registry):
    assert find_text(registry, "4821") == []
    assert not files_holding(registry.address, b"is 4821")


@pytest.mark.parametrize(
    ("earlier", "before", "named"),
    [
        (None, "add_shelf", "a page"),
        (None, "update", "the whole text"),
        ("other.txt", "add_shelf", "the whole text"),
        ("staff.txt", "update", "a page"),
    ],
)
def test_what_an_interrupted_index_left_is_erased(library, registry, monkeypatch, earlier, before, named):
    if earlier:
        Path(earlier).write_text("The vault of Zanzibar opens with quokka.")
        library.index(earlier)
    Path("staff.txt").write_text(TEXT)
    interrupt(monkeypatch, before, library.index, "staff.txt", page_size=100)

    page = holder(registry, "page")
    registry.erase(page if named == "a page" else library.workspace.worker.deposit([TEXT]).digest)
    assert_erased(registry)
    if earlier:
        found = library.ask("What opens the vault of Zanzibar?", max_new_tokens=0)
        assert found.citation.file == earlier and found.tokens_grafted
    assert len(library.index("staff.txt", page_size=100).erased) == 1
    assert_erased(registry)


def test_what_an_interrupted_rm_left_is_erased(library, registry, monkeypatch):
    Path("staff.txt").write_text(TEXT)
    library.index("staff.txt", page_size=100)
    interrupt(monkeypatch, "untag", library.remove, "staff.txt")
    registry.erase(holder(registry, "page"))
    assert_erased(registry)


@pytest.mark.parametrize("before", ["attest", "update"])
def test_what_an_interrupted_add_left_is_erased(library, registry, monkeypatch, before):
    library.add([{"question": "What is two and two?", "program": "def solve(): return 4", "answer": 4}])
    interrupt(monkeypatch, before, library.add, [ENTRY])
    registry.erase(holder(registry, "entry"))
    assert_erased(registry)
    assert library.ask("What is two and two?").answer == "4"


@pytest.mark.parametrize("kind", ["page", "entry"])
def test_the_command_that_erase_names_runs_as_it_is_shown(open_library, registry, cli, kind):
    library = open_library(name="faq")
    if kind == "page":
        for name in ("-Jane's notes.txt", "copy.txt"):
            Path(name).write_text(TEXT)
            library.index(name, page_size=100)
    else:
        library.add([ENTRY])
    named = holder(registry, kind)

    with pytest.raises(kvgraft.InvalidInput, match="library default/faq") as refused:
        registry.erase(named)
    command = shlex.split(re.search("`kvgraft (.*)`", str(refused.value))[1])
    assert cli(*command, KVGRAFT_REGISTRY=registry.address).code == 0
    registry.erase(named)
    assert_erased(registry)


@pytest.mark.parametrize("after", ["a page", "a shelf"])
def test_an_index_that_is_still_running_does_not_bring_erased_text_back(library, registry, after):
    Path("staff.txt").write_text(TEXT)
    Path("vault.txt").write_text("The vault of Zanzibar opens with quokka.")

    def erase_once(done, total):
        if (after == "a page" or done > len(TEXT)) and find_text(registry, "4821"):
            registry.erase(holder(registry, "page"))

    done = library.index("staff.txt", "vault.txt", page_size=100, progress=erase_once)
    assert [refusal.partition(":")[0] for refusal in done.erased] == ["staff.txt"] and done.files == 1
    assert library.ask("What opens the vault of Zanzibar?", max_new_tokens=0).citation.file == "vault.txt"
    assert_erased(registry)
