"""Pages of a listing, by a growing number, so that writers neither repeat nor hide a row."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base import limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import check_digest_prefix

_DEFAULT_SIZE = 200


def page(db: sa.Connection, query: Any, number: sa.Column[int], request: Any) -> tuple[Sequence[Any], str]:
    """The rows that a request asks for, and the token for the next page."""
    token, size = request.page_token, min(request.page_size or _DEFAULT_SIZE, limits.BATCH)
    if token:
        if not (token.isascii() and token.isdecimal() and len(token) < 19):
            raise InvalidInput("the page token is not one that this registry gave")
        query = query.where(number > int(token))
    rows = db.execute(query.order_by(number).limit(size)).all()
    return rows, str(rows[-1]._mapping[number]) if len(rows) == size else ""


def starts_with(column: sa.Column[Any], prefix: str) -> sa.ColumnElement[bool]:
    check_digest_prefix(prefix)
    return column.between(Digest(prefix.ljust(71, "0")), Digest(prefix.ljust(71, "f")))
