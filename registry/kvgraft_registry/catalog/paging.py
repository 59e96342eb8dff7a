"""Pages of a listing, by a growing number, so that writers neither repeat nor hide a row."""

from typing import Any, Protocol, TypeVar

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import check_digest_prefix
from kvgraft_registry.catalog.database import Condition, Query, Transaction, fetch_all

T = TypeVar("T")

_DEFAULT_SIZE = 200
_MOST_TOKEN_DIGITS = 18  # More might not fit in the column.
_DIGEST_LENGTH = len("sha256:") + 64


class PageRequest(Protocol):
    """The fields that every request for a listing has."""

    page_token: str
    page_size: int


def page(
    db: Transaction, record: type[T], query: Query, number: sa.Column[int], request: PageRequest
) -> tuple[list[T], str]:
    """Return the rows that a request asks for, and the next page's token, which is empty at the end."""
    size = min(request.page_size or _DEFAULT_SIZE, limits.BATCH)
    if token := request.page_token:
        if not (token.isascii() and token.isdecimal() and len(token) <= _MOST_TOKEN_DIGITS):
            raise InvalidInput("the page token is not one that this registry gave")
        query = query.where(number > int(token))
    rows = fetch_all(db, record, query.order_by(number).limit(size))
    if len(rows) < size:
        return rows, ""
    return rows, str(getattr(rows[-1], number.name))


def starts_with(column: sa.Column[Any], prefix: str) -> Condition:
    """Return the condition that a column's digest starts so, as a range that an index can serve."""
    check_digest_prefix(prefix)
    lowest = Digest(prefix.ljust(_DIGEST_LENGTH, "0"))
    highest = Digest(prefix.ljust(_DIGEST_LENGTH, "f"))
    return column.between(lowest, highest)
