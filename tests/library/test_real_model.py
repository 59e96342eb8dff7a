"""The library with SmolLM2 and MiniLM, with nothing scripted."""

from pathlib import Path

import pytest

from benchmarks import workload
from benchmarks.families.tuning import FAMILIES
from kvgraft_cli import demo
from kvgraft_worker import Library, Worker


@pytest.mark.slow
def test_a_small_model_reads_out_transfers_abstains_and_cites(registry, bubblewrap):
    library, family = Library(Worker.from_pretrained(workload.MODEL, registry=registry)), FAMILIES[1]
    assert all(outcome.ok for outcome in library.add([each.entry() for each in FAMILIES[:3]]))
    for number, mode in enumerate(("recurrence", "transfer")):
        found = library.ask(family.ask(family.reworded[0], number))
        assert (found.mode, found.answer) == (mode, str(family.answer(number))) and found.tokens_grafted
    assert library.ask(family.ask(family.look_alikes[0], 0), max_new_tokens=1).mode == "unverified"
    Path("handbook.txt").write_text(demo.handbook()[5000:8000])
    library.index("handbook.txt", page_size=600)
    found = library.ask(demo.QUESTION, max_new_tokens=1)
    assert "probation" in found.citation.text.lower() and found.tokens_grafted
