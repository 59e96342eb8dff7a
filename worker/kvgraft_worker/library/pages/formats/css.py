"""Parses a page's CSS with tinycss2, and rewrites it for turbohtml's cascade.

That cascade skips nested rules, shorthands and some properties.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import tinycss2
from turbohtml import Document, Element

# Each property that the cascade lacks travels as one that it has, and that says nothing about the text.
DECORATION = "z-index"
VARIANT_POSITION = "clear"
CONTENT_VISIBILITY = "box-sizing"
FONT_FAMILY = "cursor"  # Both are inherited.
_CARRIERS = {
    "text-decoration": DECORATION,
    "text-decoration-line": DECORATION,
    "font-variant-position": VARIANT_POSITION,
    "font-feature-settings": VARIANT_POSITION,
    "content-visibility": CONTENT_VISIBILITY,
    "font-family": FONT_FAMILY,
    "font": "font-size",
    "list-style": "list-style-type",
    "background": "background-color",
}

# The cascade has none of a browser's own rules. These come first, so that any of the page's overrides them.
_BROWSER_RULES = """
    :where([hidden]:not([hidden=until-found i])) {display: none}
    :where(ol) {list-style-type: decimal}
    :where(ul) {list-style-type: disc}
"""

_ALWAYS = re.compile(
    r"""(?ix) @layer\b.* | @supports\b(?!.*\bnot\b).*
    | @media\ (.*,\ ?)?((only\ )?(screen|all)|not\ print)(\ ?,.*)?"""
)
_NEVER = re.compile(r"(?i)@media (only )?print\b[^,]*|@[\w-]*(keyframes|font-face|page|property)\b.*")
_ADDED_BOX = re.compile(r"(?i)::?(before|after|marker)\b")
_UP_TO_FAMILY = re.compile(r"^[^,'\"]*\d\S*\s+")


@dataclass(frozen=True, slots=True)
class CssRule:
    """One declaration, with its selector and the at-rules that it is inside, such as `@media screen`."""

    selector: str
    conditions: tuple[str, ...]
    name: str
    value: str
    is_important: bool

    @property
    def always_applies(self) -> bool:
        return all(map(_ALWAYS.fullmatch, self.conditions))

    @property
    def is_layered(self) -> bool:
        return any(condition.startswith("@layer") for condition in self.conditions)

    @property
    def styles_added_text(self) -> bool:
        return bool(_ADDED_BOX.search(self.selector))

    def elements(self, page: Document) -> list[Element]:
        """Return what the rule selects, or what it adds text to. A browser also skips a bad selector."""
        try:
            return page.select(_ADDED_BOX.sub("", self.selector))
        except ValueError:
            return []


def rewrite(page: Document) -> list[CssRule]:
    """Replace the page's style sheets with one of the rules that always apply. Return all that may apply."""
    rules: list[CssRule] = []
    for sheet in page.select("style"):
        media = (sheet.attr("media") or "").strip()
        rules += _rules(tinycss2.parse_stylesheet(sheet.text), "", (f"@media {media}",) if media else ())
    rules = [rule for rule in rules if not any(map(_NEVER.fullmatch, rule.conditions))]

    page.remove("style")
    sheet = Element("style")
    sheet.set_text(_BROWSER_RULES + "\n".join(_flat_rules(rules)))
    page.select("head")[0].append(sheet)

    for element in page.select("[style], font[face]"):
        face = f"font-family: {element.attr('face')};" if element.matches("font[face]") else ""
        element.attrs["style"] = "".join(map(_carried, inline_rules(face + (element.attr("style") or ""))))
    return rules


def inline_rules(style: str) -> Iterator[CssRule]:
    """Yield the declarations of a `style` attribute."""
    return _rules(tinycss2.parse_blocks_contents(style), "*", ())


def _flat_rules(rules: list[CssRule]) -> Iterator[str]:
    """Write the rules that always apply. One in a layer loses to any outside, however specific it is."""
    applied = sorted((rule for rule in rules if rule.always_applies), key=lambda rule: not rule.is_layered)
    for (selector, is_layered), group in groupby(applied, lambda rule: (rule.selector, rule.is_layered)):
        declarations = "".join(map(_carried, group))
        yield f":where({selector}) {{{declarations}}}" if is_layered else f"{selector} {{{declarations}}}"


def _carried(rule: CssRule) -> str:
    if rule.name in (DECORATION, VARIANT_POSITION, CONTENT_VISIBILITY, FONT_FAMILY) or "url(" in rule.value:
        return ""
    values = {_CARRIERS.get(rule.name, rule.name): rule.value}
    if rule.name == "font":
        values[FONT_FAMILY] = _UP_TO_FAMILY.sub("", rule.value)
    priority = " !important" if rule.is_important else ""
    return "".join(f"{name}: {value}{priority};" for name, value in values.items())


def _rules(nodes: list[Any], selector: str, conditions: tuple[str, ...]) -> Iterator[CssRule]:
    """Yield the rules among tinycss2's nodes in order, however deeply they are nested."""
    for node in nodes:
        if node.type == "declaration" and selector:
            yield CssRule(selector, conditions, node.lower_name, _written(node.value), node.important)
        elif node.type == "qualified-rule":
            contents = tinycss2.parse_blocks_contents(node.content)
            yield from _rules(contents, _nested(selector, _written(node.prelude)), conditions)
        elif node.type == "at-rule" and node.content:
            condition = f"@{node.lower_at_keyword} {_written(node.prelude)}"
            yield from _rules(
                tinycss2.parse_blocks_contents(node.content), selector, (*conditions, condition)
            )


def _written(tokens: list[Any]) -> str:
    return " ".join(tinycss2.serialize(token for token in tokens if token.type != "comment").split())


def _nested(outer: str, inner: str) -> str:
    if not outer:
        return inner
    if "&" in inner:
        return inner.replace("&", f":is({outer})")
    return ", ".join(f":is({outer}) {each}" for each in inner.split(","))
