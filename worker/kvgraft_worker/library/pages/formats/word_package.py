"""Prepares a Word file for anydoc: unpacks it, has its parts rewritten, and packs it again."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lxml import etree

from kvgraft.base import limits
from kvgraft_worker.library.pages.formats import reading
from kvgraft_worker.library.pages.formats.word_gaps import name_gaps
from kvgraft_worker.library.pages.formats.word_markup import TEXT, WordMarkup
from kvgraft_worker.library.pages.formats.word_rewriting import WordRewriter

_NOT_CONTENT = ("customXml/", "docProps/")
_WITH_TEXT = ("document", "footnotes", "endnotes")
_NOT_FALLBACK = "[not(ancestor::*[local-name() = 'Fallback'])]"


@dataclass(frozen=True, slots=True)
class Package:
    """A rewritten file, with what the text that is read from it should hold and will lack."""

    data: bytes
    characters: Counter[str]
    equation_characters: Counter[str]
    gaps: list[str]


def prepare(data: bytes, path: Path) -> Package:
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        unpacked = sum(part.file_size for part in packed.infolist())
        limits.require_at_most(4 * limits.TEXT_BYTES, unpacked, f"unpacked bytes in {path}")
        parts = {name: packed.read(name) for name in packed.namelist()}
    roots, gaps = _parse(parts)
    by_kind: dict[str, list[Any]] = {}
    for name, root in roots.items():
        if "/glossary/" not in name:  # It has building blocks to insert, and none of the text.
            by_kind.setdefault(etree.QName(root).localname, []).append(root)
    if "document" not in by_kind:
        raise ValueError("it has no document")

    document = by_kind["document"][0]
    reading.require_short_enough(path, document.itertext())
    markup = WordMarkup(
        etree.QName(document).namespace, [*by_kind.get("styles", []), *by_kind.get("numbering", [])]
    )
    rewriter = WordRewriter(markup)
    margins = [*by_kind.get("hdr", []), *by_kind.get("ftr", [])]
    rewriter.append_margins(document, margins)
    with_text = [root for kind in _WITH_TEXT for root in by_kind.get(kind, [])]
    for root in with_text:
        rewriter.rewrite(root)

    rewritten = io.BytesIO()
    with zipfile.ZipFile(rewritten, "w") as packed:
        for name, content in parts.items():
            packed.writestr(name, etree.tostring(roots[name]) if roots.get(name) in with_text else content)
    gaps += name_gaps(
        markup, [*with_text, *margins], has_removed_hidden_row_text=rewriter.has_removed_hidden_row_text
    )
    shown = [document, *_cited_notes(markup, document, with_text)]

    def count(query: str) -> Counter[str]:
        return Counter("".join(words for part in shown for words in markup.find(part, query)))

    return Package(
        rewritten.getvalue(),
        characters=count(f".//w:t{_NOT_FALLBACK}/text()"),
        equation_characters=count(
            f".//*[local-name() = 'oMath']//{TEXT}[not(self::w:t)]{_NOT_FALLBACK}/text()"
        ),
        gaps=gaps,
    )


def _parse(parts: dict[str, bytes]) -> tuple[dict[str, Any], list[str]]:
    """Parse the parts that are XML, and name each damaged one that the file uses."""
    parser = etree.XMLParser(resolve_entities=False)
    relationships = b"".join(content for name, content in parts.items() if name.endswith(".rels"))
    roots = {}
    gaps = []
    for name, content in parts.items():
        if name.endswith(".xml") and not name.startswith(_NOT_CONTENT):
            try:
                roots[name] = etree.fromstring(content, parser)
            except etree.XMLSyntaxError:
                file_name = re.escape(name.rpartition("/")[2].encode())
                if re.search(rb"""["'/]%s["']""" % file_name, relationships):
                    gaps.append(f"its part {name!r:.100} is damaged")
    return roots, gaps


def _cited_notes(markup: WordMarkup, document: Any, parts: list[Any]) -> Iterator[Any]:
    for kind in ("footnote", "endnote"):
        cited = set(markup.find(document, f"//w:{kind}Reference/@w:id"))
        for part in parts:
            yield from (
                note for note in markup.find(part, f"w:{kind}") if note.get(markup.name("id")) in cited
            )
