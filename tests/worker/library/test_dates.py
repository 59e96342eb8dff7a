"""A library's entries and pages keep their date, until they are deposited again."""

import json
from pathlib import Path

import pytest

from kvgraft_worker import Library, Worker
from tests.support.dates import DATED, stop_clock
from tests.support.models import tiny, tiny_tokenizer

QUESTION = "What opens the vault of Zanzibar?"
ENTRY = {
    "question": "Double 8.",
    "program": "def solve(n):\n    return 2 * n",
    "arguments": [8],
    "answer": 16,
}


@pytest.fixture
def library(registry, embedder, bubblewrap, monkeypatch):
    worker = Worker.from_transformers(tiny(), tiny_tokenizer(DATED), registry=registry, step=16)
    library = Library(worker, embedder=embedder)
    Path("notes.txt").write_text("The vault of Zanzibar opens with quokka.")
    stop_clock(monkeypatch, "2031-03-09")
    library.index("notes.txt")
    library.add([ENTRY])
    stop_clock(monkeypatch, "2031-10-10")
    return library


def test_a_page_grafts_on_a_later_day_and_a_deposit_renews_it(library):
    found = library.ask(QUESTION, max_new_tokens=1)
    assert (found.mode, found.date) == ("page", "2031-03-09") and found.tokens_grafted > 80
    assert found.logits_sha256 == library.ask(QUESTION, max_new_tokens=1, fresh=True).logits_sha256
    assert library.ask("Who painted the Mona Lisa?", max_new_tokens=1).date == "2031-10-10"

    for status, computed in (("added", 1), ("unchanged", 0)):
        [outcome], pages = library.deposit()
        assert (outcome.status, pages.pages_computed) == (status, computed)
    renewed = library.ask(QUESTION, max_new_tokens=1)
    assert renewed.date == "2031-10-10" and renewed.tokens_grafted > 80


def test_receipts_record_the_date(library, says):
    says(library, "16")
    library.evaluate([{"question": "Double 8.", "answer": 16}], receipts="run.json", max_new_tokens=2)
    recorded = {
        row["arm"]: row.get("date") for row in json.loads(Path("run.json").read_text())["run"]["receipts"]
    }
    assert recorded == {"plain": "2031-10-10", "text": "2031-03-09", "graft": "2031-03-09", "direct": None}
