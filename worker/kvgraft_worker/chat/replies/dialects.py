"""The older spellings that tools' schemas have, put in a form that a JSON Schema validator understands."""

from typing import Any
from urllib.parse import unquote

from kvgraft_worker.chat.replies import patterns

_HOLD_DATA = {"const", "enum", "default", "examples", "example"}
_HOLD_NAMED_SCHEMAS = {
    "properties",
    "dependencies",
    "dependentSchemas",
    "$defs",
    "definitions",
}
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_NULL = {"type": "null"}


class _Rewriter:
    """Rewrites the parts of one schema, and keeps each `$ref` pointing at the same part."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._names_its_draft = "$schema" in root

    def _is_nullable(self, part: object) -> bool:
        """Tell whether a part of the schema, other than its root, is marked `nullable`.

        OpenAPI's `nullable` is how transformers, among others, describes an optional argument.
        """
        return part is not self._root and isinstance(part, dict) and part.get("nullable") is True

    def _new_keywords(self, part: object) -> dict[str, str]:
        """Return the new names for a part's keywords, where an old draft spells them otherwise.

        Up to draft 7, a list of `items` describes a tuple.
        """
        if self._names_its_draft or not (isinstance(part, dict) and isinstance(part.get("items"), list)):
            return {}
        return {"items": "prefixItems", "additionalItems": "items"}

    def _reference(self, reference: str) -> str:
        if not reference.startswith("#/"):
            return reference
        steps = ["#"]
        part: Any = self._root
        for step in reference.split("/")[1:]:
            if self._is_nullable(part):
                steps += ["anyOf", "0"]
            steps.append(self._new_keywords(part).get(step, step))
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            try:
                part = part[int(key) if isinstance(part, list) else key]
            except (LookupError, TypeError, ValueError):
                return reference
        return "/".join(steps)

    def _value(self, keyword: str, value: Any) -> Any:
        if keyword == "$ref" and isinstance(value, str):
            return self._reference(value)
        if keyword == "pattern" and isinstance(value, str):
            return patterns.standard(value)
        if keyword == "patternProperties" and isinstance(value, dict):
            return {patterns.standard(pattern): self.rewritten(part) for pattern, part in value.items()}
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            return {name: self.rewritten(part) for name, part in value.items()}
        # A `$ref` can also point under an unknown keyword, such as OpenAPI's `components`.
        return value if keyword in _HOLD_DATA else self.rewritten(value)

    def rewritten(self, part: Any) -> Any:
        if isinstance(part, list):
            return [self.rewritten(each) for each in part]
        if not isinstance(part, dict):
            return part
        renamed = self._new_keywords(part)
        new = {renamed.get(keyword, keyword): self._value(keyword, value) for keyword, value in part.items()}
        if not self._names_its_draft:
            # In draft 4, these are flags beside their bounds.
            for flag, bound in _EXCLUSIVE_BOUNDS.items():
                if new.get(flag) is True and bound in new:
                    new[flag] = new.pop(bound)
                elif new.get(flag) is False:
                    del new[flag]
        return {"anyOf": [new, _NULL]} if self._is_nullable(part) else new


def standard(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema without `nullable`. If it names no draft, the forms of drafts 4 and 7 become 2020-12's."""
    return dict(_Rewriter(schema).rewritten(schema))
