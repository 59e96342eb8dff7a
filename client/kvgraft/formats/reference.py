"""References: `[namespace/]name[:tag]`, `[namespace/]name@sha256:…` and `[namespace/]sha256:…`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Self

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput

DEFAULT_NAMESPACE = "default"
DEFAULT_TAG = "latest"

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]*")
_PLAIN_PART = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.]*(-[A-Za-z0-9_.]+)*")
_DIGEST_PREFIX = re.compile(r"sha256:[0-9a-f]{8,64}")


def check_name(text: str, what: str) -> str:
    """Return a name, a tag or a namespace, or raise if it is not valid. `what` says which it is."""
    limits.require_at_most(limits.NAME_LENGTH, len(text), f"characters in the {what}")
    if not _NAME.fullmatch(text):
        raise InvalidInput(
            f"{text!r} is not a valid {what}: use ASCII letters, digits, '_', and after the first '.' or '-'"
        )
    return text


def one_or_more(names: Iterable[str]) -> list[str]:
    """List some names. A lone string is one name, and not a name for each of its letters."""
    return [names] if isinstance(names, str) else list(names)


def check_digest_prefix(text: str) -> str:
    """Return a digest or the start of one, or raise if it is neither."""
    if not _DIGEST_PREFIX.fullmatch(text):
        raise InvalidInput(f"{text!r:.90} is not a digest: expected sha256: and 8 to 64 hex digits")
    return text


def tag_of_file(path: str) -> str:
    """Return the tag of a file in a corpus: its path, with -- for each /.

    If the path cannot be written so, the tag ends in --- and the path's hash.
    """
    parts = path.split("/")
    plain = "--".join(parts)
    if all(map(_PLAIN_PART.fullmatch, parts)) and len(plain) <= limits.NAME_LENGTH:
        return plain
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", path)[-100:].strip("-.") or "file"
    return f"{readable}---{Digest.of(path.encode()).hex[:16]}"


def is_hashed(tag: str) -> bool:
    """Return whether a tag ends in a hash, as `tag_of_file` gives to a path that it cannot spell."""
    return bool(re.fullmatch(".+---[0-9a-f]{16}", tag))


@dataclass(frozen=True, slots=True)
class TagPattern:
    """A pattern of tags: `[namespace/][name[:tag]]`, with a shell's `*`, `?` and `[…]`.

    A name or tag that is left out matches anything.
    """

    namespace: str
    name: str = "*"
    tag: str = "*"

    @classmethod
    def parse(cls, text: str, namespace: str) -> Self:
        if not isinstance(text, str):
            raise InvalidInput(f"a pattern is a string, such as 'docs:*', not a {type(text).__name__}")
        rest = text
        if "/" in text:
            namespace, _, rest = text.partition("/")
        has_wildcard = any(wildcard in rest for wildcard in "*?[")
        if rest and not has_wildcard:
            Reference.parse_tag(text, namespace)  # Raises unless it is a valid tag.
        limits.require_at_most(2 * limits.NAME_LENGTH + 1, len(rest), "characters in the pattern")
        name, _, tag = rest.partition(":")
        return cls(check_name(namespace, "namespace"), name or "*", tag or "*")

    @property
    def only_name(self) -> str:
        """The one name that it matches, or "" if it can match several."""
        return self.name if _NAME.fullmatch(self.name) else ""

    def matches(self, tag: str) -> bool:
        name, _, tag = tag.partition(":")
        return fnmatchcase(name, self.name) and fnmatchcase(tag, self.tag)


@dataclass(frozen=True, slots=True)
class Reference:
    """The name of a tag or, when `digest` is set, of one artifact.

    The fields after `digest` are no part of that name. They say what to claim when the tag is signed.
    """

    namespace: str
    name: str = ""
    tag: str = ""
    digest: str = ""
    is_file: bool = field(default=False, compare=False)
    """Whether the tag is to be signed as a file of a corpus."""
    path: str = field(default="", compare=False)
    """The path of that file, where it is known."""
    rebuilt_from: int = field(default=0, compare=False)
    """The `rebuilt_from` of the tag's claim."""
    date_is_pinned: bool | None = field(default=None, compare=False)
    """The `date_is_pinned` of the tag's claim."""

    @classmethod
    def parse(cls, text: str, namespace: str) -> Self:
        if not isinstance(text, str):
            raise InvalidInput(
                f"a reference is a string, such as artifact.digest, not a {type(text).__name__}"
            )
        if "/" in text:
            namespace, _, text = text.partition("/")
            if not text:
                raise InvalidInput(
                    f"{namespace}/ is only a namespace: add a name, as in {namespace}/NAME:TAG. "
                    "`kvgraft mirror` copies a whole namespace"
                )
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
        """Parse a reference that must name a tag, and not a digest."""
        reference = cls.parse(text, namespace)
        if reference.digest:
            raise InvalidInput(f"{text} is a digest, and a tag is needed here: use name:tag")
        return reference

    def __str__(self) -> str:
        prefix = "" if self.namespace == DEFAULT_NAMESPACE else f"{self.namespace}/"
        if self.digest:
            return prefix + (f"{self.name}@" if self.name else "") + self.digest
        return f"{prefix}{self.name}:{self.tag}"
