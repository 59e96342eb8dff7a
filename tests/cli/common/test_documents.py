"""Files as people save them."""

import io
import unicodedata
from pathlib import Path

import pytest

from tests.cli.conftest import TEXT

SAVED_AS = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 with no bom": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "blank lines": f"\n \t\n{TEXT}\n  \n".encode(),
    "ctrl-z": TEXT.encode() + b"\x1a",
}


@pytest.fixture
def digest(cli, with_model):
    return lambda *arguments: cli("deposit", *arguments, *with_model, "--json").json["digest"]


@pytest.mark.parametrize("framing", [[], ["--raw"]])
def test_a_file_as_people_save_it_gives_the_clean_digest(digest, document, framing):
    clean = digest(document, *framing)
    for name, data in SAVED_AS.items():
        Path(name).write_bytes(data)
        assert digest(name, *framing) == clean, name


def test_an_unknown_encoding_names_the_flag(cli, digest, document, with_model):
    Path("old.txt").write_bytes(TEXT.encode("cp1252"))
    cli("deposit", "old.txt", *with_model).refused(2, "old.txt", "--encoding")
    for name in ("klingon", "hex"):
        cli("deposit", "old.txt", "--encoding", name, *with_model).refused(2, "--encoding")
    assert digest("old.txt", "--encoding", "cp1252") == digest(document)


def test_standard_input_and_folders_read_as_files_do(digest, document, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-16"))))
    assert digest("-") == digest(document)
    Path("d/sub").mkdir(parents=True)
    files = {
        "d/b.txt": b"two",
        "d/a.txt": b"one",
        "d/sub/c.txt": b"three",
        "d/.DS_Store": b"x",
        "d/x.png": b"\x89\0\0",
    }
    for name, data in files.items():
        Path(name).write_bytes(data)
    assert digest("d") == digest("d/a.txt", "d/b.txt", "d/sub/c.txt")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (bytes(range(256)) * 4, "binary"),
        (b"text\0\0\0\0with zeros", "binary"),
        (b"%PDF-1.7 plain-looking", "PDF"),
        (b"word " * 400, "past the model's context of 1,024"),
        (b"a" * (65 << 20), "limit of 64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_and_stores_nothing(cli, with_model, home, data, words):
    Path("bad.txt").write_bytes(data)
    cli("deposit", "bad.txt", *with_model, "-t", "bad").refused(2, words)
    assert cli("ls", "--json").json == [] and not list(home.rglob("chunks/*/*/*"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ('{"prompt": 1}', '"messages"'),
        ('[{"role": "user"}]', "nothing"),
        ("[1]", "role"),
        ('{"system": "x", "messages": []}', "top-level"),
        pytest.param('{"messages": [], "tools": [{"a":' + "[" * 600 + "]" * 600 + "}]}", "nested", id="deep"),
    ],
)
def test_a_bad_request_gets_one_line(cli, with_model, text, words):
    Path("chat.json").write_text(text)
    cli("deposit", "--request", "chat.json", *with_model).refused(2, words)


def test_what_is_missing_or_wrong_is_named(cli, document, with_model, model_folder):
    cli("deposit", "absent.txt", *with_model).refused(3, "absent.txt")
    cli("ask", "Why?", "--context", "absent.txt", *with_model).refused(3, "no file absent.txt")
    cli("ask", " ", "--context", document, *with_model).refused(2, "empty")
    cli("deposit", document, "--model", "./absent").refused(3, "./absent")
    cli("deposit", document, "--model", ".").refused(3, "config.json")
    cli("deposit", document, *with_model, "-t", "bad name").refused(2, "bad name")
    cli("deposit", document, *with_model, "--dtype", "int3").refused(2, "int3")
    cli("deposit", document, *with_model, "--device", "abacus").refused(2, "abacus")
    cli("publish", document).refused(2, "not a kvgraft archive")
    cli("publish", "x" * 300 + ".kvg").refused(3, "no archive")
    cli("deposit", "--request", ".", *with_model).refused(2, "folder")
    Path("cut").mkdir()
    for path in Path(model_folder).iterdir():
        Path("cut", path.name).write_bytes(path.read_bytes()[:50_000])
    cli("deposit", document, "--model", "cut").refused(2, "cannot load the model cut")


def test_what_a_folder_leaves_out_is_said(cli, document, with_model):
    Path("d").mkdir()
    Path("d/a.txt").write_text(TEXT)
    Path("d/up").symlink_to("..")
    Path("d/broken").symlink_to("absent")
    said = cli("deposit", "d", *with_model).err
    assert "skipping d/up" in said and "skipping d/broken" in said
