"""The Merkle log. An entry is appended in the transaction of the change that it records."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import sqlalchemy as sa

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput, KvgraftError
from kvgraft.formats import attestation, log_format, merkle
from kvgraft.formats.log_format import Body, Entry, Leaf
from kvgraft_registry.catalog import paging
from kvgraft_registry.catalog.database import Transaction, batches, has_table, identity, now
from kvgraft_registry.catalog.schema import IS_NOTICE, catalog, log_entries, log_nodes, log_subjects

_PAGE = 5000
_NOTICES_PAGE = 500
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


def _chain_before(db: Transaction, index: int) -> Digest:
    """From the previous leaf or, if an earlier release wrote that, from every notice."""
    data = db.execute(sa.select(log_entries.c.leaf).where(log_entries.c.number == index - 1)).scalar() or b""
    with suppress(InvalidInput):  # A damaged leaf is for an audit to report.
        last = canonical.decode(data, Leaf, "a leaf")
        if last.notices:
            is_notice = last.event in log_format.NOTICES
            return log_format.chained(last.notices, index - 1, data) if is_notice else last.notices
    chain = log_format.NO_NOTICES
    every = sa.select(log_entries.c.number, log_entries.c.leaf).where(IS_NOTICE)
    for row in db.execute(every.order_by(log_entries.c.number)):
        chain = log_format.chained(chain, row.number, row.leaf)
    return chain


def last_with_chain(db: Transaction, size: int) -> int | None:
    """Of a log's last leaves, the latest that has the chain of notices."""
    query = sa.select(log_entries.c.number, log_entries.c.leaf).order_by(log_entries.c.number.desc())
    for count in (1, _PAGE):
        for row in db.execute(query.where(log_entries.c.number < size).limit(count)):
            if b'"notices":' in row.leaf:
                return int(row.number)
    return None


def edge(db: Transaction, size: int) -> list[bytes]:
    """What a reader needs to go on from `size` entries, without having read them."""
    return _subtree_hashes(db, [(0, size)])[0]


def append(db: Transaction, actor: str, event: str, namespace: str, **facts: Any) -> int:
    """Returns the entry's index. The update locks the catalog's row, so replicas append in turn."""
    db.execute(sa.update(catalog).values(log_size=catalog.c.log_size + 1))
    index: int = identity(db).log_size - 1
    body = Body(secrets.token_hex(16), int(now(db)), namespace, actor, **facts)
    data = canonical.encode(body)
    leaf = canonical.encode(
        Leaf(log_format.FORMAT, event, log_format.scope(namespace), Digest.of(data), _chain_before(db, index))
    )
    made = merkle.append(edge(db, index), index, leaf)
    db.execute(
        sa.insert(log_nodes), [{"place": _place(n, index >> n), "hash": node} for n, node in enumerate(made)]
    )
    row = {"number": index, "event": event, "namespace": namespace, "attestation": body.attestation}
    db.execute(sa.insert(log_entries), row | {"leaf": leaf, "body": data})
    if body.artifact and has_table(db, log_subjects):
        db.execute(
            sa.insert(log_subjects), {"namespace": namespace, "artifact": body.artifact, "number": index}
        )
    return index


def tag_name(row: Any) -> str:
    """How a tag's row is written in the log, where nothing can be erased: a file's name is hidden."""
    with suppress(KvgraftError):
        if not attestation.verify_tag(row.envelope).claim.file:
            return f"{row.name}:{row.tag}"
    return log_format.hidden(f"{row.name}:{row.tag}")


def about(db: Transaction, namespace: str, artifact: str, *, event: str) -> list[Entry]:
    """The entries of one kind that are about the artifacts whose digests start so, oldest first."""
    if not has_table(db, log_subjects):
        return []
    query = sa.select(log_entries).join(log_subjects, log_subjects.c.number == log_entries.c.number)
    query = query.where(
        log_subjects.c.namespace == namespace,
        paging.starts_with(log_subjects.c.artifact, artifact),
        log_entries.c.event == event,
    )
    return [
        Entry.parse(row.number, row.leaf, row.body)
        for row in db.execute(query.order_by(log_entries.c.number))
    ]


def origin(db: Transaction) -> str:
    return f"kvgraft/{identity(db).id}"


def first_record(db: Transaction, namespace: str, attestation: Digest) -> Any:
    """The earliest entry for an attestation, or None."""
    query = sa.select(log_entries).where(
        log_entries.c.attestation == attestation, log_entries.c.namespace == namespace
    )
    return db.execute(query.order_by(log_entries.c.number).limit(1)).first()


def _entries(shown: sa.ColumnElement[bool], start: int, end: int) -> sa.Select[Any]:
    columns = log_entries.c.number, log_entries.c.leaf, sa.case((shown, log_entries.c.body)).label("body")
    query: Any = sa.select(*columns).where(log_entries.c.number.between(start, end - 1))
    return cast(sa.Select[Any], query.order_by(log_entries.c.number))


def page(db: Transaction, start: int, end: int, scopes: Sequence[str], notices_only: bool) -> Sequence[Any]:
    """Every leaf, with its body only if it is in one of the `scopes`."""
    shown: sa.ColumnElement[bool] = log_entries.c.namespace.in_(scopes)
    if notices_only:
        shown &= log_entries.c.event.in_(log_format.NOTICES)
    return db.execute(_entries(shown, start, min(end, start + _PAGE))).all()


def notices(db: Transaction, start: int, end: int, scopes: Sequence[str]) -> Sequence[Any]:
    """The same for the leaves of notices alone."""
    query = _entries(log_entries.c.namespace.in_(scopes), start, end)
    return db.execute(query.where(IS_NOTICE).limit(_NOTICES_PAGE)).all()
