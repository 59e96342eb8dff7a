"""A file that is too costly to read, or cannot be read, is named and skipped."""

import errno
import os
import random
import subprocess
import time
import zlib
from pathlib import Path

import fpdf
import psutil
import pytest

import kvgraft
from kvgraft.base import limits
from kvgraft_worker.base.limited_process import Budget, LimitedProcess, Stopped
from kvgraft_worker.library.pages import documents
from tests.support.documents import write_pdf, write_word

FACT = "The vault of Zanzibar opens with quokka."


def merged_cell(path):
    words = "<w:p><w:r><w:t>x</w:t></w:r></w:p>"
    row = f"<w:tr><w:tc><w:tcPr><w:vMerge%s/></w:tcPr>{words}</w:tc><w:tc>{words}</w:tc></w:tr>"
    write_word(path, "<w:tbl>" + row % ' w:val="restart"' + row % "" * 499 + "</w:tbl>")


def long_list(path):
    path.write_text("<ol>" + "<li>item</li>" * 20_000 + "</ol>")


def many_styles(path):
    rules = "".join(f"[id*='{number}'] * {{color: red}}" for number in range(20_000))
    path.write_text(f"<style>{rules}</style>" + "<div>" * 50 + "<p>item" * 20_000)


def empty_paragraphs(path):
    write_word(path, "<w:p/>" * 10_000_000)


def strokes(path):
    content = zlib.compress(b"0 0 m 9 9 l S\n" * 12_000_000)
    objects = (
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R>>",
        b"<</Length %d/Filter/FlateDecode>>\nstream\n%s\nendstream" % (len(content), content),
    )
    listed = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    path.write_bytes(b"%PDF-1.4\n" + listed + b"trailer\n<</Root 1 0 R>>\n%%EOF")


@pytest.fixture
def folder():
    Path("docs").mkdir()
    Path("docs/z.html").write_text(f"<p>{FACT}")
    return Path("docs")


def index_skipping(library, folder):
    with pytest.warns(kvgraft.KvgraftWarning, match="skipping"):
        done = library.index(folder)
    assert library.ask("What opens the vault of Zanzibar?", max_new_tokens=0).citation.text == FACT
    return done


@pytest.mark.parametrize(
    ("name", "make", "last_line", "lines"),
    [("merged.docx", merged_cell, "| x | x |", 500), ("list.html", long_list, "20000. item", 20_000)],
)
def test_a_long_merged_cell_and_a_long_list_are_read_within_the_limits(name, make, last_line, lines):
    make(Path(name))
    [section] = documents.read(Path(name), None).sections
    assert section.text.endswith(last_line) and len(section.text.splitlines()) == lines


@pytest.mark.parametrize(
    ("name", "make", "seconds", "cause"),
    [
        ("styled.html", many_styles, 1, "takes more than 1 s of processor time"),
        ("blank.docx", empty_paragraphs, 10, "needs more than 256 MiB of memory"),
        ("strokes.pdf", strokes, 10, "needs more than 256 MiB of memory"),
    ],
)
def test_a_costly_document_is_named_and_skipped(library, folder, monkeypatch, name, make, seconds, cause):
    # Lower limits than the real ones, which the same files pass too.
    monkeypatch.setattr(documents, "_SECONDS", seconds)
    monkeypatch.setattr(documents, "_MEMORY", 256 * limits.MIB)
    for allowance in ("_SECONDS_PER_MIB", "_SECONDS_PER_PAGE", "_MEMORY_PER_MIB"):
        monkeypatch.setattr(documents, allowance, 0)
    make(folder / name)
    done = index_skipping(library, folder)
    assert done.files == 1
    assert done.skipped == [f"reading docs/{name} {cause}: split it, or export it as plain text"]


def test_a_long_pdf_has_time_for_each_of_its_pages(monkeypatch):
    chance = random.Random(26)
    words = ["the", "employee", "must", "give", "notice", "of", "annual", "leave", "within", "days"]
    document = fpdf.FPDF()
    document.set_font("helvetica", size=9)
    for _ in range(580):
        document.add_page()
        for line in range(55):
            last_line = " ".join(chance.choices(words, k=15))
            document.text(15, 15 + 4.8 * line, last_line)
    document.output("long.pdf")
    with LimitedProcess() as process:
        documents.read(write_pdf("short.pdf", "BT /F 9 Tf 9 9 Td (a) Tj ET"), None, process)
        # With so little time for the file itself, only the pages' share can be enough.
        monkeypatch.setattr(documents, "_SECONDS", 1)
        monkeypatch.setattr(documents, "_SECONDS_PER_MIB", 0)
        found = documents.read(Path("long.pdf"), None, process)
    assert (len(found.sections), found.gaps) == (580, [])
    assert found.sections[-1].text.endswith(last_line)


def test_a_small_pdf_gets_no_time_for_the_pages_that_it_claims(monkeypatch):
    monkeypatch.setattr(documents, "_SECONDS", 1)
    path = write_pdf("many.pdf", "BT /F 9 Tf 9 9 Td (a) Tj ET 0 0 600 5 re f")
    tree = "".join(
        f"{number} 0 obj\n<</Type/Pages/Kids[{f'{kid} 0 R ' * 20}]/Count {20**depth}>>\nendobj\n"
        for depth, (number, kid) in enumerate([(7, 3), (8, 7), (9, 8)], 1)
    )
    path.write_text(path.read_text().replace("/Pages 2", "/Pages 9").replace("trailer", f"{tree}trailer"))
    with pytest.raises(kvgraft.InvalidInput, match="takes more than 1 s of processor time"):
        documents.read(path, None)


def test_a_small_document_that_unpacks_to_too_much_text_is_named_and_skipped(folder):
    paragraph = f"<w:p><w:r><w:t>{'word' * limits.MIB}</w:t></w:r></w:p>"
    write_word(folder / "long.docx", paragraph * 17)
    with pytest.raises(kvgraft.InvalidInput, match=r"long\.docx is over the limit of 64 MiB of text"):
        documents.read(folder / "long.docx", None)


def test_a_folder_with_oversized_and_unreadable_files_indexes_the_rest(library, folder):
    for name in ("huge.txt", "huge.pdf"):
        with (folder / name).open("wb") as file:
            file.truncate(limits.TEXT_BYTES + 1)
    (folder / "latin.txt").write_bytes("café".encode("cp1252"))
    (folder / "marks.txt").write_text("a" + "\u0301" * 999)
    (folder / "failing.txt").symlink_to("/proc/self/mem")  # Its first page is not mapped.
    done = index_skipping(library, folder)
    causes = ("cannot read docs/failing", "huge.pdf is over", "huge.txt is over", "--encoding", "combining")
    assert done.files == 1
    assert [cause in said for cause, said in zip(causes, done.skipped, strict=True)] == [True] * 5


def test_a_subfolder_that_cannot_be_listed_is_skipped_and_keeps_its_pages(library, folder, monkeypatch):
    (folder / "closed").mkdir()
    (folder / "closed/a.txt").write_text("Ask first.")
    library.index(folder)
    honest = os.scandir

    def scandir(path):
        if str(path).endswith("closed"):  # Modes do not stop root.
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return honest(path)

    monkeypatch.setattr(os, "scandir", scandir)
    done = index_skipping(library, folder)
    assert (done.skipped, done.removed) == (["cannot read docs/closed: Permission denied"], [])
    assert len(library.contents()[1]) == 2


def test_one_helper_reads_many_files_and_does_not_outlive_the_call(library, folder, monkeypatch):
    for number in range(5):
        (folder / f"{number}.html").write_text(f"<p>Note {number}.")
    started, honest = [], subprocess.Popen.__init__

    def start(process, *arguments, **options):
        honest(process, *arguments, **options)
        started.append(process)

    monkeypatch.setattr(subprocess.Popen, "__init__", start)
    assert library.index(folder).files == 6
    [helper] = [process for process in started if "limited_process" in str(process.args)]
    assert not psutil.pid_exists(helper.pid)


def test_a_crash_or_a_hang_costs_only_that_call(monkeypatch):
    monkeypatch.setattr("kvgraft_worker.base.limited_process._CLOCK_TIME_FACTOR", 1)
    budget = Budget(processor_seconds=1, memory_bytes=256 * limits.MIB)
    with LimitedProcess() as process:
        with pytest.raises(Stopped, match="crashes with status -6"):
            process.call(budget, os.abort)
        with pytest.raises(Stopped, match="does not end within 1 s"):
            process.call(budget, time.sleep, 600)
        with pytest.raises(Stopped, match="more than 256 MiB"):
            process.call(budget, bytearray, 1 << 40)
        assert process.call(budget, divmod, 7, 2) == (3, 1)


def test_a_file_with_erased_text_is_refused_and_the_rest_are_indexed(library, registry, folder):
    secret = "The patient Jane Doe was born on a Tuesday, and her number is 4821."
    worker = library.workspace.worker
    worker.deposit([secret], "secret")
    registry.erase("secret")
    (folder / "a.txt").write_text(f"Notes.\n\n{secret}\n")
    done = library.index(folder)
    assert [refusal.partition(":")[0] for refusal in done.erased] == ["docs/a.txt"]
    assert [file.name for file in library.contents()[1]] == ["docs/z.html"]
