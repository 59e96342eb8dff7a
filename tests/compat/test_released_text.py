"""A file that the released version reads gives the same text today, and so the same digest."""

import json
from pathlib import Path

from tests.support import released
from tests.support.servers import ROOT

TEXTS = [
    "Hello",
    "“Café” rules\r\n1. Be naïve.\n",
    "日本語のテキストです。\n",
    "Привет, мир! Как дела?",
    "1,2,3\n4,5,6\n",
    "<?xml version='1.0' encoding='utf-16'?><a>é</a>",
    "# -*- coding: latin-1 -*-\né",
    "GIF89a is a format",
    "~{abc~} +AGE- x",
    "😀 and some words",
    "一丁一七一万" * 20,
    "x" * 250_000 + "é",
    (ROOT / "LICENSE").read_text(),
]

READ = """
import json, pathlib, kvgraft
found = {}
for path in pathlib.Path("files").iterdir():
    for flag in (None, "cp1252", path.suffix[1:]):
        try:
            found[f"{path.name} {flag}"] = text.decode(path.read_bytes(), "a file", flag)
        except kvgraft.InvalidInput:
            pass
pathlib.Path("found.json").write_text(json.dumps(found))
print(len(found))
"""


def test_the_same_text_in_every_encoding(release):
    Path("files").mkdir()
    for number, content in enumerate(TEXTS):
        for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be", "cp1252", "shift_jis"):
            for mark in ("", "\ufeff"):
                Path(f"files/{number}-{len(mark)}.{encoding}").write_bytes(
                    (mark + content).encode(encoding, "ignore")
                )
    assert released.run(release, "from kvgraft import text" + READ) > 300
    before = json.loads(Path("found.json").read_text())
    exec("from kvgraft.base import text" + READ, today := {})
    assert [name for name, content in before.items() if today["found"].get(name) != content] == []
