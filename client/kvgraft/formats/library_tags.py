"""How a library names its tags. The client knows a library's names only through this module.

Libraries belong to the worker. Retention and mirrors need none of this, since they see only a pinned name.
Two things in the client need more, and must work where no worker is installed:

- An erasure must find a text in a library's pages, and must not remove a page that the index still lists.
- `Registry.artifacts(library_parts=False)` shows a library as its index.

The names are stored and signed, so they cannot change. docs/format.md describes them.
"""

from typing import Literal, TypeAlias, get_args

from kvgraft.base.digest import Digest

INDEX = "index"

ListedKind: TypeAlias = Literal["entry", "page", "shelf"]
"""The kinds of artifact that are in use only while the index lists them."""

_NAME_PREFIX = "library."


def name_of(library: str) -> str:
    """Return the name under which a library tags all that it holds."""
    return _NAME_PREFIX + library


def library_of(name: str) -> str:
    """Undo `name_of`."""
    return name.removeprefix(_NAME_PREFIX)


def is_in_library(name_and_tag: str) -> bool:
    """Tell whether a `name:tag` is a library's."""
    return name_and_tag.startswith(_NAME_PREFIX)


def is_part(name_and_tag: str) -> bool:
    """Tell whether a `name:tag` is a library's, and not its index."""
    return is_in_library(name_and_tag) and name_and_tag.partition(":")[2] != INDEX


def is_page(name_and_tag: str) -> bool:
    """Tell whether a `name:tag` is that of a library's page."""
    return is_in_library(name_and_tag) and kind_of(name_and_tag.partition(":")[2]) == "page"


def kind_of(tag: str) -> ListedKind | None:
    """Return what one of a library's tags holds, or None for its index and its notes."""
    kinds: tuple[ListedKind, ...] = get_args(ListedKind)
    return next((kind for kind in kinds if tag.startswith(f"{kind}-")), None)


def _tag(kind: ListedKind, digest: Digest) -> str:
    return f"{kind}-{digest.hex[:32]}"


def entry_tag(digest: Digest) -> str:
    """Name an entry's tag by a digest of all that was verified."""
    return _tag("entry", digest)


def page_tag(text: str) -> str:
    """Name a page's tag by its text alone, so that a page which only moves is not computed again."""
    return _tag("page", Digest.of(text.encode()))


def shelf_tag(digest: Digest) -> str:
    """Name a shelf's tag by its artifact's digest."""
    return _tag("shelf", digest)
