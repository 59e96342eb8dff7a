"""Queries a Word file's XML: its elements, its fields, and the settings that text has from its styles."""

import re
from collections.abc import Iterator
from typing import Any

# Word draws these from their instructions, and stores no result.
DRAWN_FIELDS = {
    "EQ",
    "SYMBOL",
    "MACROBUTTON",
    "GOTOBUTTON",
    "LISTNUM",
    "AUTONUM",
    "AUTONUMLGL",
    "AUTONUMOUT",
}

# Queries are XPath. The namespace of equations differs in strict files, so their elements go by local name.
TEXT = "*[local-name() = 't']"


class WordMarkup:
    """Queries the parts of one file.

    It holds the file's styles and lists, and its namespace, which differs in strict files.
    """

    def __init__(self, namespace: str, definitions: list[Any]) -> None:
        self._w = f"{{{namespace}}}"
        self.namespaces = {"w": namespace}
        self._definitions = definitions
        self._styles = {style.get(self.name("styleId")): style for style in self.defined("w:style")}
        self._default_style = next(
            iter(self.defined("w:style[@w:type = 'paragraph'][@w:default = 1]/@w:styleId")), None
        )
        self._defaults = {
            name: setting
            for defaults in self.defined("w:docDefaults/w:rPrDefault")
            for name, setting in self.own_settings(defaults)
        }
        self._inherited: dict[str | None, dict[str, Any]] = {None: {}}

    def name(self, local_name: str) -> str:
        """Return the full name of one of Word's elements or attributes."""
        return self._w + local_name

    def find(self, element: Any, query: str, **variables: str) -> list[Any]:
        found: list[Any] = element.xpath(query, namespaces=self.namespaces, **variables)
        return found

    def defined(self, query: str, **variables: str) -> list[Any]:
        """Run a query on the file's styles and lists."""
        return [found for part in self._definitions for found in self.find(part, query, **variables)]

    def fields(self, part: Any) -> Iterator[tuple[Any, str]]:
        """Yield the element that starts each field, and the field's name, such as `PAGE`."""
        instructions = {
            field: field.get(self.name("instr"), "") for field in part.iter(self.name("fldSimple"))
        }
        start = None
        for element in part.iter(self.name("fldChar"), self.name("instrText")):
            if element.get(self.name("fldCharType")) == "begin":
                start = element.getparent()
                instructions[start] = ""
            elif start is not None:
                instructions[start] += element.text or ""
        for field, instruction in instructions.items():
            if name := re.search(r"\w+|\S", instruction):
                yield field, name[0].upper()

    def value(self, element: Any, path: str) -> str | None:
        """Return the `w:val` of the first element at a path, if there is one."""
        found = element.find(path, self.namespaces)
        return None if found is None else str(found.get(self.name("val")))

    def setting(self, looks: dict[str, Any], name: str, attribute: str = "val") -> str:
        """Return a setting's attribute: "on" if it has none, and "off" if the setting is absent."""
        return str(looks[name].get(self.name(attribute), "on")) if name in looks else "off"

    def own_settings(self, element: Any) -> Iterator[tuple[str, Any]]:
        """Yield the settings of text and of numbering that an element makes itself, by name."""
        for path in ("w:rPr/w:*", "w:pPr/w:numPr/w:*"):
            for setting in element.iterfind(path, self.namespaces):
                yield setting.tag.removeprefix(self._w), setting

    def style_settings(self, name: str | None) -> dict[str, Any]:
        """Return the settings of a style, with those that it inherits."""
        if name not in self._inherited:
            self._inherited[name] = {}  # Styles may be based on each other in a circle.
            if (style := self._styles.get(name)) is not None:
                based_on = self.value(style, "w:basedOn")
                settings = self.style_settings(based_on) | dict(self.own_settings(style))
                if self.find(style, "w:tblStylePr/w:rPr/w:vanish"):
                    settings["partly_hidden"] = style
                self._inherited[name] = settings
        return self._inherited[name]

    def paragraph_settings(self, paragraph: Any) -> dict[str, Any]:
        """Return the settings that text has from the file's defaults, its table and its paragraph's style."""
        table = next(paragraph.iterancestors(self.name("tbl")), None)
        table_style = None if table is None else self.value(table, "w:tblPr/w:tblStyle")
        style = self.value(paragraph, "w:pPr/w:pStyle") or self._default_style
        return self._defaults | self.style_settings(table_style) | self.style_settings(style)
