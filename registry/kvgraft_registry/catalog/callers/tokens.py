"""The rows of tokens. Each change is logged."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import EVERY
from kvgraft_registry.catalog import paging, transparency_log
from kvgraft_registry.catalog.database import Transaction
from kvgraft_registry.catalog.schema import tokens


def find(db: Transaction, token_id: str) -> Any:
    return db.execute(sa.select(tokens).where(tokens.c.id == token_id)).first()


def exist(db: Transaction) -> bool:
    return db.execute(sa.select(tokens.c.id).limit(1)).first() is not None


def page(db: Transaction, request: pb.ListTokensRequest) -> tuple[Sequence[Any], str]:
    return paging.page(db, sa.select(tokens), tokens.c.number, request)


def _granted(db: Transaction, actor: str, write: sa.Insert | sa.Update) -> Any:
    row = db.execute(write.returning(tokens)).one()
    transparency_log.append(
        db, actor, "token-create", EVERY, detail=f"{row.id} for {row.owner}: {row.grants}"
    )
    return row


def insert(db: Transaction, actor: str, **columns: object) -> Any:
    return _granted(db, actor, sa.insert(tokens).values(made_by=actor, revoked=False, **columns))


def regrant(db: Transaction, actor: str, token_id: str, owner: str, grants: str) -> Any:
    return _granted(
        db, actor, sa.update(tokens).where(tokens.c.id == token_id).values(owner=owner, grants=grants)
    )


def revoke(db: Transaction, actor: str, token_id: str) -> Any:
    row = db.execute(
        sa.update(tokens).where(tokens.c.id == token_id).values(revoked=True).returning(tokens)
    ).one()
    transparency_log.append(db, actor, "token-revoke", EVERY, detail=f"{row.id} for {row.owner}")
    return row
