"""The Merkle log. An entry is appended in the transaction of the change that it records."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from kvgraft.base import canonical
from kvgraft.base.digest import Digest
from kvgraft.errors import IntegrityError, InvalidInput, KvgraftError
from kvgraft.formats import attestation, log_format, merkle
from kvgraft.formats.log_format import Body, Entry, Leaf
from kvgraft_registry.catalog import paging
from kvgraft_registry.catalog.database import (
    Condition,
    Query,
    Transaction,
    batches,
    fetch_all,
    fetch_first,
    identity,
    now,
)
from kvgraft_registry.catalog.records import LogRow, TagRow
from kvgraft_registry.catalog.schema import IS_NOTICE, catalog, log_entries, log_nodes, log_subjects

_PAGE = 5000
_NOTICES_PAGE = 500
_LEVELS = 64


@dataclass(frozen=True, slots=True)
class ShownEntry:
    """An entry as one caller gets it."""

    number: int
    leaf: bytes
    body: bytes | None
    """None if it is not for this caller."""


# The tree.


def _place(level: int, index: int) -> int:
    """Return a node's row. It is one number, so that many can be fetched through one index."""
    return index * _LEVELS + level


def _subtree_hashes(db: Transaction, spans: Sequence[merkle.Span]) -> list[list[bytes]]:
    """Return the hashes of each span's complete subtrees. Those are stored, so a proof costs O(log n)."""
    places_by_span = [[_place(*subtree) for subtree in merkle.subtrees(span)] for span in spans]
    wanted = sorted({place for places in places_by_span for place in places})
    nodes = {}
    for batch in batches(wanted):
        for row in db.execute(sa.select(log_nodes).where(log_nodes.c.place.in_(batch))):
            nodes[row.place] = row.hash
    if len(nodes) != len(wanted):
        raise IntegrityError("part of the log's tree was removed from the database")
    return [[nodes[place] for place in places] for places in places_by_span]


def hashes(db: Transaction, spans: Sequence[merkle.Span]) -> list[bytes]:
    """Return the root hash of each span of entries."""
    return [merkle.fold(subtrees) for subtrees in _subtree_hashes(db, spans)]


def edge(db: Transaction, size: int) -> list[bytes]:
    """Return the hashes that a reader needs to go on from `size` entries, without having read them."""
    return _subtree_hashes(db, [(0, size)])[0]


def origin(db: Transaction) -> str:
    """Return the log's name, as its checkpoints have it."""
    return f"kvgraft/{identity(db).id}"


# Appending.


def _chain_before(db: Transaction, index: int) -> Digest:
    """Return the hash chain of all the notices before an entry."""
    previous = sa.select(log_entries.c.leaf).where(log_entries.c.number == index - 1)
    data = db.execute(previous).scalar() or b""
    with suppress(InvalidInput):  # A damaged leaf is for an audit to report.
        leaf = canonical.decode(data, Leaf, "a leaf")
        if leaf.notices and leaf.event in log_format.NOTICES:
            return log_format.chained(leaf.notices, index - 1, data)
        if leaf.notices:
            return leaf.notices
    # The log is empty, or its last leaf was written before leaves had the chain.
    chain = log_format.NO_NOTICES
    every_notice = sa.select(log_entries.c.number, log_entries.c.leaf).where(IS_NOTICE)
    for row in db.execute(every_notice.order_by(log_entries.c.number)):
        chain = log_format.chained(chain, row.number, row.leaf)
    return chain


def append(db: Transaction, actor: str, event: str, namespace: str, **facts: Any) -> int:
    """Append an entry, and return its index. `facts` are fields of its `Body`."""
    # This locks the catalog's row, so replicas append in turn.
    db.execute(sa.update(catalog).values(log_size=catalog.c.log_size + 1))
    index = identity(db).log_size - 1
    body = Body(secrets.token_hex(16), int(now(db)), namespace, actor, **facts)
    data = canonical.encode(body)
    leaf = canonical.encode(
        Leaf(log_format.FORMAT, event, log_format.scope(namespace), Digest.of(data), _chain_before(db, index))
    )
    new_hashes = merkle.append(edge(db, index), index, leaf)
    nodes = [{"place": _place(level, index >> level), "hash": node} for level, node in enumerate(new_hashes)]
    db.execute(sa.insert(log_nodes), nodes)
    row = {"number": index, "event": event, "namespace": namespace, "attestation": body.attestation}
    db.execute(sa.insert(log_entries), row | {"leaf": leaf, "body": data})
    if body.artifact:
        subject = {"namespace": namespace, "artifact": body.artifact, "number": index}
        db.execute(sa.insert(log_subjects), subject)
    return index


def tag_name(row: TagRow) -> str:
    """Spell a tag for the log. Nothing there can be erased, so a file's name is hidden."""
    spelled = f"{row.name}:{row.tag}"
    with suppress(KvgraftError):  # One that cannot be read may be a file's.
        if not attestation.verify_tag(row.envelope).claim.file:
            return spelled
    return log_format.hidden(spelled)


# Reading.


def last_with_chain(db: Transaction, size: int) -> int | None:
    """Return the latest of a log's last leaves that has the chain of notices. Old leaves have none."""
    query = sa.select(log_entries.c.number, log_entries.c.leaf).where(log_entries.c.number < size)
    for count in (1, _PAGE):  # Nearly always, it is the very last.
        for row in db.execute(query.order_by(log_entries.c.number.desc()).limit(count)):
            if b'"notices":' in row.leaf:
                return int(row.number)
    return None


def about(db: Transaction, namespace: str, artifact: str, *, event: str) -> list[Entry]:
    """Return the entries of one kind that are about the artifacts whose digests start so, oldest first."""
    query = (
        sa.select(log_entries)
        .join(log_subjects, log_subjects.c.number == log_entries.c.number)
        .where(
            log_subjects.c.namespace == namespace,
            paging.starts_with(log_subjects.c.artifact, artifact),
            log_entries.c.event == event,
        )
        .order_by(log_entries.c.number)
    )
    return [Entry.parse(row.number, row.leaf, row.body) for row in db.execute(query)]


def first_record(db: Transaction, namespace: str, attestation: Digest) -> LogRow | None:
    """Find the earliest entry for an attestation."""
    query = sa.select(log_entries).where(
        log_entries.c.attestation == attestation, log_entries.c.namespace == namespace
    )
    return fetch_first(db, LogRow, query.order_by(log_entries.c.number).limit(1))


def _entries(start: int, end: int, shows_body: Condition) -> Query:
    body = sa.case((shows_body, log_entries.c.body)).label("body")
    query = sa.select(log_entries.c.number, log_entries.c.leaf, body)
    return query.where(log_entries.c.number.between(start, end - 1)).order_by(log_entries.c.number)


def page(
    db: Transaction, start: int, end: int, scopes: Sequence[str], notices_only: bool
) -> list[ShownEntry]:
    """Return the first leaves of a run. Each has its body only if it is in one of the `scopes`."""
    shows_body: Condition = log_entries.c.namespace.in_(scopes)
    if notices_only:
        shows_body &= log_entries.c.event.in_(log_format.NOTICES)
    return fetch_all(db, ShownEntry, _entries(start, min(end, start + _PAGE), shows_body))


def notices(db: Transaction, start: int, end: int, scopes: Sequence[str]) -> list[ShownEntry]:
    """Return the first notices of a run. Each has its body only if it is in one of the `scopes`."""
    query = _entries(start, end, log_entries.c.namespace.in_(scopes))
    return fetch_all(db, ShownEntry, query.where(IS_NOTICE).limit(_NOTICES_PAGE))
