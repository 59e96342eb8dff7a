"""The Merkle log. An entry is appended in the transaction of the change that it records."""

import secrets
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError
from kvgraft.formats import log_format, merkle
from kvgraft.formats.log_format import Body, Leaf
from kvgraft_registry.catalog.database import Transaction, batches, identity, now
from kvgraft_registry.catalog.schema import catalog, log_entries, log_nodes

_PAGE = 5000
_LEVELS = 64


def _place(level: int, index: int) -> int:
    """A node's row: one number, so that many can be fetched through one index."""
    return index * _LEVELS + level


def _subtree_hashes(db: Transaction, spans: Sequence[merkle.Span]) -> list[list[bytes]]:
    """For each span, the hashes of its complete subtrees. Those are stored, so a proof costs O(log n)."""
    places = [[_place(*subtree) for subtree in merkle.subtrees(span)] for span in spans]
    wanted, nodes = sorted({place for each in places for place in each}), {}
    for batch in batches(wanted):
        nodes.update(
            {
                row.place: row.hash
                for row in db.execute(sa.select(log_nodes).where(log_nodes.c.place.in_(batch)))
            }
        )
    if len(nodes) != len(wanted):
        raise IntegrityError("part of the log's tree was removed from the database")
    return [[nodes[place] for place in each] for each in places]


def hashes(db: Transaction, spans: Sequence[merkle.Span]) -> list[bytes]:
    return [merkle.fold(subtrees) for subtrees in _subtree_hashes(db, spans)]


def append(db: Transaction, actor: str, event: str, namespace: str, **facts: Any) -> int:
    """Returns the entry's index. The update locks the catalog's row, so replicas append in turn."""
    grow = sa.update(catalog).values(log_size=catalog.c.log_size + 1)
    index: int = db.execute(grow.returning(catalog.c.log_size)).scalar_one() - 1
    body = Body(secrets.token_hex(16), int(now(db)), namespace, actor, **facts)
    data = canonical.encode(body)
    leaf = canonical.encode(Leaf(log_format.FORMAT, event, log_format.scope(namespace), Digest.of(data)))
    made = merkle.append(_subtree_hashes(db, [(0, index)])[0], index, leaf)
    db.execute(
        sa.insert(log_nodes), [{"place": _place(n, index >> n), "hash": node} for n, node in enumerate(made)]
    )
    row = {"number": index, "event": event, "namespace": namespace, "attestation": body.attestation}
    db.execute(sa.insert(log_entries), row | {"leaf": leaf, "body": data})
    return index


def origin(db: Transaction) -> str:
    return f"kvgraft/{identity(db).id}"


def first_record(db: Transaction, namespace: str, attestation: Digest) -> Any:
    """The earliest entry for an attestation, or None."""
    query = sa.select(log_entries).where(
        log_entries.c.attestation == attestation, log_entries.c.namespace == namespace
    )
    return db.execute(query.order_by(log_entries.c.number).limit(1)).first()


def page(db: Transaction, start: int, end: int, scopes: Sequence[str], notices_only: bool) -> Sequence[Any]:
    """Every leaf, with its body only if it is in one of the `scopes`."""
    shown: sa.ColumnElement[bool] = log_entries.c.namespace.in_(scopes)
    if notices_only:
        shown &= log_entries.c.event.in_(log_format.NOTICES)
    query = sa.select(
        log_entries.c.number, log_entries.c.leaf, sa.case((shown, log_entries.c.body)).label("body")
    )
    within = log_entries.c.number.between(start, min(end, start + _PAGE) - 1)
    return db.execute(query.where(within).order_by(log_entries.c.number)).all()
