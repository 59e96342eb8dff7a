"""Corpora and entries as people have them."""

import shutil
from pathlib import Path

import docx
import fpdf
import pytest
from PIL import Image

import kvgraft
from kvgraft_worker.library.storage.index import Origins

FACT, QUESTION = "The café of Zanzibar opens with quokka.", "What opens the café of Zanzibar?"


def pdf(path, *pages, password=None):
    document = fpdf.FPDF()
    document.set_font("helvetica")
    if password:
        document.set_encryption(password, password)
    for page in pages:
        document.add_page()
        document.multi_cell(0, text=page) if page else document.image(Image.new("L", (9, 9)))
    document.output(path)


def word(path):
    document = docx.Document()
    document.add_heading("Leave")
    document.add_paragraph("Ask first.")
    document.add_heading("Places", 2)
    document.add_table(1, 2).cell(0, 1).text = FACT
    document.save(path)


def html(path, encoding):
    body = f"<h1>Leave</h1><p>Ask first.<h2><a href=x>Places</a></h2><p>{FACT}"
    Path(path).write_text(f"<meta charset={encoding}><script>Zanzibar()</script>{body}", encoding)


@pytest.mark.parametrize(
    ("name", "make", "section"),
    [
        ("a.PDF", lambda path: pdf(path, "Ask first.", "Nothing here.", FACT), "page 3"),
        ("a.docx", word, "Places"),
        ("a.html", lambda path: html(path, "utf-8"), "Places"),
        ("a.htm", lambda path: html(path, "windows-1252"), "Places"),
    ],
)
def test_a_document_is_cited_by_page_or_heading(library, name, make, section):
    make(name)
    library.index(name)
    found = library.ask(QUESTION, max_new_tokens=0)
    assert found.entry == f"{name}, {section}" and found.tokens_grafted
    assert FACT in found.citation.text and not any(
        w in found.citation.text for w in ("<", "Ask first", "Zanzibar(")
    )


def test_a_scanned_locked_or_damaged_file_is_named_and_skipped(library):
    pdf("good.pdf", FACT, None)
    pdf("scan.pdf", None)
    pdf("locked.pdf", FACT, password="secret")
    Path("cut.pdf").write_bytes(Path("good.pdf").read_bytes()[:200])
    Path("locked.docx").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(99))
    Path("text.docx").write_text(FACT)
    causes = {
        "scan.pdf": "scanned",
        "locked.pdf": "locked",
        "cut.pdf": "damaged",
        "locked.docx": "locked",
        "text.docx": "damaged",
    }
    with pytest.warns(kvgraft.KvgraftWarning) as warned:
        done = library.index("good.pdf", *causes)
    partial = "good.pdf is read only in part: scanned or drawn pages have no text to read (page 2)"
    assert done.files == 1 and done.incomplete == [partial] == [str(warned[0].message)]
    assert all(
        said.startswith(f"{name} is {cause}")
        for said, (name, cause) in zip(done.skipped, causes.items(), strict=True)
    )
    with pytest.raises(kvgraft.InvalidInput, match=r"scan\.pdf is scanned"):
        library.index("scan.pdf")


@pytest.mark.parametrize("has_origins", [True, False])
@pytest.mark.parametrize("first", [".", "docs"])
def test_a_file_from_two_working_folders_is_one_file(library, tmp_path, monkeypatch, first, has_origins):
    (docs := tmp_path / "docs").mkdir()
    for name, content in (("a.txt", FACT), ("b.txt", "Ask first.")):
        (docs / name).write_text(content)
    (tmp_path / "far").mkdir()
    monkeypatch.chdir(tmp_path / first)
    library.index(docs)
    names = [file.name for file in library.contents()[1]]
    if not has_origins:  # As earlier releases leave it.
        library.workspace.store._replace(Origins, lambda _: Origins())
    for folder in (docs, tmp_path, tmp_path / "far"):
        monkeypatch.chdir(folder)
        done = library.index(docs)
        assert [file.name for file in library.contents()[1]] == names and not done.pages_computed + len(
            done.removed
        )
    (docs / "a.txt").write_text(FACT + " Always.")
    (docs / "b.txt").unlink()
    assert library.index(docs).removed == names[1:]
    cited = library.ask(QUESTION, max_new_tokens=0).citation
    assert (cited.file, cited.text) == (names[0], FACT + " Always.")


def test_another_file_with_that_name_and_text_is_another_file(library, monkeypatch):
    Path("one").mkdir()
    Path("one/a.txt").write_text(FACT)
    shutil.copytree("one", "two")
    monkeypatch.chdir("one")
    library.index("a.txt")
    monkeypatch.chdir("..")
    library.index("one", "two")
    assert sorted(file.name for file in library.contents()[1]) == ["a.txt", "two/a.txt"]
    Path("three").mkdir()
    Path("three/a.txt").write_text("Other words.")
    monkeypatch.chdir("three")
    assert not library.index(".").removed and len(library.contents()[1]) == 3


DOUBLE, ADD = "def solve(n): return 2 * n", "def solve(a, b): return a + b"


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ([(DOUBLE, "3,5", "7")], ((3.5,), "7")),
        ([(DOUBLE, "[1800]", "3.600")], ((1800,), "3600")),
        ([(DOUBLE, "[1.8]", "3.600")], ((1.8,), "3.6")),
        ([(DOUBLE, "3.600", "7200")], ((3600,), "7200")),
        ([(DOUBLE, "3.600", "7.200"), (DOUBLE, "0,25", "0,5")], ((3600,), "7200")),
        ([(DOUBLE, "3,600", "7,200"), (DOUBLE, "0.25", "0.5")], ((3600,), "7200")),
        ([(DOUBLE, "1.200,25", "2 400,5")], ((1200.25,), "2400.5")),
        ([(ADD, '"1,5; 2"', "3,5")], ((1.5, 2), "3.5")),
        ([(ADD, "[3,5]", "8")], ((3, 5), "8")),
        ([(DOUBLE, "'3,75", "'7,5")], ((3.75,), "7.5")),
        ([(DOUBLE, '"[""3.600""]"', "7200")], ((3600,), "7200")),
        (
            [(DOUBLE, "1,200", "2,400"), (ADD, "3,4", "31.12.2024")],
            "may mean [1200] with the answer 2,400 or [1.2]",
        ),
        ([(DOUBLE, "'12", "24")], ((12,), "24")),
        ([(ADD, '"[""1"", ""2.5""]"', "3,5")], ((1, 2.5), "3.5")),
        ([(ADD, '"[""1"", ""2""]"', "12")], (("1", "2"), "12")),
        ([(DOUBLE, "3.600", "7.200")], "may mean [3.6] with the answer 7.200 or"),
    ],
)
def test_numbers_in_a_file_with_semicolons_are_what_was_meant_or_the_doubt_is_named(library, rows, wanted):
    lines = [f"Question {chr(97 + n)}?;" + ";".join(row) for n, row in enumerate(rows)]
    Path("e.csv").write_text("\n".join(["question;program;arguments;answer", *lines]))
    first = library.add("e.csv")[0]
    if isinstance(wanted, str):
        assert wanted in first.reason
        with pytest.raises(kvgraft.InvalidInput, match=r"line 2: its numbers may mean"):
            library.evaluate("e.csv")
    else:
        assert first.ok, first
        problem = library.entries()[first.entry]
        assert (problem.arguments, problem.answer) == wanted


def test_a_number_saved_as_text_is_a_number_for_other_values_too(library):
    entry = {
        "question": "The larger of 7 and 3?",
        "program": "def solve(a, b): return max(a, b)",
        "answer": 7,
    }
    library.add([entry | {"arguments": ["7", "3"]}])
    assert library.ask("The larger of 9 and 12?").answer == "12"
