"""What holds for the readers of all formats."""

import random
import sys
from pathlib import Path

import pytest

import kvgraft
from kvgraft_worker.base.limited_process import LimitedProcess
from kvgraft_worker.library.pages import documents
from tests.support.documents import RAISED, drawn, paragraph, run, write_pdf, write_word


def test_no_format_joins_a_number_to_its_superscript(read):
    chance = random.Random(26)
    for _ in range(15):
        base, power = str(chance.randrange(10**6)), str(chance.randrange(100))
        size = chance.uniform(6, 30)
        small = (power, size * chance.uniform(0.5, 0.85), size * chance.uniform(0.2, 0.55))
        Path("a.html").write_text(f"{base}<sup>{power}</sup>")
        write_word("a.docx", paragraph(run(base), *(run(digit, RAISED) for digit in power)))
        write_pdf("a.pdf", drawn((base, size, 0), small))
        assert {read(name) for name in ("a.html", "a.docx", "a.pdf")} == {(f"{base}^{power}^", "")}


def test_no_file_is_indexed_with_its_markup_when_the_extra_is_missing(monkeypatch):
    Path("missing").mkdir()
    for library in ("anydoc", "lxml", "pypdfium2"):
        Path(f"missing/{library}.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setattr(sys, "path", [str(Path("missing").absolute()), *sys.path])
    Path("a.html").write_text("<p>Plain <b>words</b>")
    Path("a.rtf").write_text(r"{\rtf1\ansi Plain \b words}")
    with LimitedProcess() as process:
        assert documents.read(Path("a.html"), None, process).sections[0].text == "Plain words"
        for path in (write_word("a.docx", paragraph(run("a"))), write_pdf("a.pdf", drawn(("a", 12, 0)))):
            with pytest.raises(kvgraft.InvalidInput, match=r"install kvgraft with \[documents\]"):
                documents.read(path, None, process)
    with pytest.raises(kvgraft.InvalidInput, match=r"save it as a \.docx"):
        documents.read(Path("a.rtf"), None)
