"""The rows of tokens. Each change is logged."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import paging, transparency_log
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.catalog.database.statements import clock
from kvgraft_registry.catalog.schema import tokens


def find(db: Transaction, token_id: str) -> Any:
    """Its row, with the time as `now`."""
    query = sa.select(tokens, sa.literal_column(clock(db), sa.Double).label("now"))
    return db.execute(query.where(tokens.c.id == token_id)).first()


def good_digests(db: Transaction) -> Sequence[Digest]:
    unexpired = (tokens.c.expires_at == 0) | (tokens.c.expires_at > sa.literal_column(clock(db), sa.Double))
    return db.execute(sa.select(tokens.c.secret_digest).where(~tokens.c.revoked, unexpired)).scalars().all()


def descendants(db: Transaction, token_id: str) -> list[Any]:
    """The tokens that it made, and those that they made, however far down."""
    made = defaultdict(list)
    for row in db.execute(sa.select(tokens).where(tokens.c.made_by.endswith(")")).order_by(tokens.c.number)):
        made[row.made_by.rpartition(" (")[2].removesuffix(")")].append(row)
    found = made.pop(token_id, [])
    for row in found:
        found += made.pop(row.id, [])
    return found


def exist(db: Transaction) -> bool:
    return db.execute(sa.select(tokens.c.id).limit(1)).first() is not None


def page(db: Transaction, request: pb.ListTokensRequest) -> tuple[Sequence[Any], str]:
    return paging.page(db, sa.select(tokens), tokens.c.number, request)


def _granted(db: Transaction, actor: str, token_id: str) -> Any:
    row = find(db, token_id)
    transparency_log.append(
        db, actor, "token-create", EVERY, detail=f"{row.id} for {row.owner}: {row.grants}"
    )
    return row


def insert(db: Transaction, actor: str, token_id: str, **columns: object) -> Any:
    db.execute(sa.insert(tokens).values(id=token_id, made_by=actor, revoked=False, **columns))
    return _granted(db, actor, token_id)


def regrant(db: Transaction, actor: str, token_id: str, owner: str, grants: str) -> Any:
    db.execute(sa.update(tokens).where(tokens.c.id == token_id).values(owner=owner, grants=grants))
    return _granted(db, actor, token_id)


def revoke(db: Transaction, actor: str, token_id: str) -> Any:
    db.execute(sa.update(tokens).where(tokens.c.id == token_id).values(revoked=True))
    row = find(db, token_id)
    transparency_log.append(db, actor, "token-revoke", EVERY, detail=f"{row.id} for {row.owner}")
    return row
