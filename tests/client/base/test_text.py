import gzip
import io
import tarfile
import zipfile

import pytest

import kvgraft
from kvgraft.base import text


def zipped(name):
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr(name, "words")
    return saved.getvalue()


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"%PDF-1.7 plain-looking", "a PDF"),
        (zipped("word/document.xml"), "Office file"),
        (zipped("a.txt"), "a zip"),
        (gzip.compress(b"words", mtime=0), "a gzip file"),
        (tarfile.TarInfo("manifest.json").tobuf(tarfile.USTAR_FORMAT), "kvgraft publish"),
        (bytes(range(256)), "a binary file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_called_what_it_is(data, words, encoding):
    with pytest.raises(text.BinaryFile, match=words):
        text.decode(data, "notes", encoding)


@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_text_with_a_tars_mark_at_its_place_is_text(encoding):
    manual = ("Manual del usuario. " * 13)[:250] + "Para ajustar el volumen, gire el botón.\n"
    assert manual[257:263] == "ustar " and text.decode(manual.encode(), "manual", encoding) == manual


def test_a_short_gzip_file_is_not_taken_for_utf_16_whatever_time_it_holds():
    for time in range(1_798_714_500, 1_798_714_800):
        with pytest.raises(text.BinaryFile, match="a gzip file"):
            text.decode(gzip.compress(b"words", mtime=time), "notes")


@pytest.mark.parametrize("encoding", ["cp1252", "cp850", "mac-roman"])
def test_an_older_encoding_is_never_guessed_nor_skipped_as_binary(encoding):
    saved = "The café is naïve.\x1a".encode(encoding)
    with pytest.raises(
        kvgraft.InvalidInput, match="notes is not valid UTF-8 at byte 7: .*--encoding"
    ) as raised:
        text.decode(saved, "notes")
    assert not isinstance(raised.value, text.BinaryFile)
    assert text.decode(saved, "notes", encoding) == "The café is naïve."
