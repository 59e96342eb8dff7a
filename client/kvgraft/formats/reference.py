"""References: `[namespace/]name[:tag]`, `[namespace/]name@sha256:…` and `[namespace/]sha256:…`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kvgraft.base import limits
from kvgraft.errors import InvalidInput

DEFAULT_NAMESPACE = "default"
DEFAULT_TAG = "latest"
LIBRARY_PREFIX = "library."
"""Starts the name under which a library tags all that it holds."""

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]*")
_DIGEST_PREFIX = re.compile(r"sha256:[0-9a-f]{8,64}")


def check_name(text: str, what: str) -> str:
    limits.require_at_most(limits.NAME_LENGTH, len(text), f"characters in the {what}")
    if not _NAME.fullmatch(text):
        raise InvalidInput(
            f"{text!r} is not a valid {what}: use ASCII letters, digits, '_', and after the first '.' or '-'"
        )
    return text


def one_or_more(names: Iterable[str]) -> list[str]:
    """A lone string is one name, and not a name for each of its letters."""
    return [names] if isinstance(names, str) else list(names)


def check_digest_prefix(text: str) -> str:
    if not _DIGEST_PREFIX.fullmatch(text):
        raise InvalidInput(f"{text!r:.90} is not a digest: expected sha256: and 8 to 64 hex digits")
    return text


@dataclass(frozen=True, slots=True)
class Reference:
    """Names a tag, or, when `digest` is set, one artifact."""

    namespace: str
    name: str = ""
    tag: str = ""
    digest: str = ""

    @classmethod
    def parse(cls, text: str, namespace: str) -> Self:
        if not isinstance(text, str):
            raise InvalidInput(
                f"a reference is a string, such as artifact.digest, not a {type(text).__name__}"
            )
        if "/" in text:
            namespace, _, text = text.partition("/")
        check_name(namespace, "namespace")
        if text.startswith("sha256:"):
            return cls(namespace, digest=check_digest_prefix(text))
        if "@" in text:
            name, _, digest = text.partition("@")
            return cls(namespace, check_name(name, "name"), digest=check_digest_prefix(digest))
        name, colon, tag = text.partition(":")
        return cls(namespace, check_name(name, "name"), check_name(tag if colon else DEFAULT_TAG, "tag"))

    @classmethod
    def parse_tag(cls, text: str, namespace: str) -> Self:
        reference = cls.parse(text, namespace)
        if reference.digest:
            raise InvalidInput(f"{text} is a digest, and a tag is needed here: use name:tag")
        return reference

    def __str__(self) -> str:
        prefix = "" if self.namespace == DEFAULT_NAMESPACE else f"{self.namespace}/"
        if self.digest:
            return prefix + (f"{self.name}@" if self.name else "") + self.digest
        return f"{prefix}{self.name}:{self.tag}"
