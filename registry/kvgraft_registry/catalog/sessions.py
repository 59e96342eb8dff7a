"""Upload sessions, their leases on chunks, and their pending uploads.

A ticket is the key of a pending object. It lets its session upload one chunk there.
"""

import re
import secrets
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft_registry.catalog import chunks, key_versions
from kvgraft_registry.catalog.database import Transaction, batches, fetch_all, identity, now, upsert
from kvgraft_registry.catalog.records import ObjectRow
from kvgraft_registry.catalog.schema import State, leases, objects, sessions
from kvgraft_registry.catalog.usage import quotas

CHUNK_PREFIX = "chunks"
TICKET = re.compile(r"chunks/[0-9a-f]{12}/[0-9a-f]{2}/[0-9a-f]{32}(\.k[0-9]{1,9})?")

_SESSION = re.compile(r"[0-9a-f]{32}")


def session_id(namespace: str, session: str) -> str:
    """Check the name that a client gave its session, and return the session's id in the catalog."""
    if not _SESSION.fullmatch(session):
        raise InvalidInput("an upload session is named by 32 hex digits")
    return f"{namespace}/{session}"


def own_prefix(db: Transaction) -> str:
    """Return the start of this catalog's keys. Two that share a store by mistake cannot hurt each other."""
    return f"{CHUNK_PREFIX}/{identity(db).id[:12]}"


def _new_key(prefix: str) -> str:
    # Random, so that a bucket's listing does not tell which prompts are stored.
    name = secrets.token_hex(16)
    return f"{prefix}/{name[:2]}/{name}"


def renew(db: Transaction, namespace: str, session: str, seconds: float) -> None:
    """Start a session, or give it more time."""
    row = {"id": session, "namespace": namespace, "expires_at": now(db) + seconds}
    upsert(db, sessions, [row], "expires_at")


def lease(db: Transaction, session: str, keys: Sequence[str]) -> None:
    """Keep objects from being collected while a session lasts."""
    upsert(db, leases, [{"session": session, "key": key} for key in keys])


def add_pending(
    db: Transaction, namespace: str, sizes: Mapping[Digest, int], version: int
) -> dict[Digest, str]:
    """Add an object for each chunk, to be encrypted with this version of the key. Returns their tickets."""
    prefix = own_prefix(db)
    keys = {digest: _new_key(prefix) + key_versions.suffix(version) for digest in sizes}
    rows = [
        {"key": keys[digest], "digest": digest, "size": size, "stored_size": size}
        for digest, size in sizes.items()
    ]
    db.execute(sa.insert(objects).values(namespace=namespace, state=State.PENDING.value), rows)
    return keys


def issue_tickets(
    db: Transaction, namespace: str, session: str, sizes: Mapping[Digest, int], version: int
) -> dict[Digest, str]:
    """Return a ticket for each chunk. A session that offers a chunk again gets the same one."""
    is_ours = sa.exists().where(leases.c.key == objects.c.key, leases.c.session == session)
    pending = sa.select(objects).where(
        objects.c.namespace == namespace, objects.c.state == State.PENDING.value, is_ours
    )
    tickets = {}
    for batch in batches(sizes):
        for row in fetch_all(db, ObjectRow, pending.where(objects.c.digest.in_(batch))):
            if row.size == sizes[row.digest] and key_versions.of_object(row.key) == version:
                tickets[row.digest] = row.key
    if new := {digest: size for digest, size in sizes.items() if digest not in tickets}:
        quotas.require_room(db, namespace, sum(new.values()))
        tickets |= add_pending(db, namespace, new, version)
    return tickets


def held_by(db: Transaction, session: str, tickets: Sequence[str]) -> list[ObjectRow]:
    """Return the objects of those tickets that this session holds, in digest order."""
    if not all(TICKET.fullmatch(ticket) for ticket in tickets):
        raise InvalidInput("a ticket is not one that OfferChunks gave")
    query = sa.select(objects).join(leases, leases.c.key == objects.c.key).where(leases.c.session == session)
    rows = []
    for batch in batches(tickets):
        rows += fetch_all(db, ObjectRow, query.where(leases.c.key.in_(batch)))
    return sorted(rows, key=lambda row: (row.digest, row.key))


def _change_if_pending(db: Transaction, row: ObjectRow, **values: object) -> bool:
    still_pending = (objects.c.key == row.key) & (objects.c.state == State.PENDING.value)
    return db.execute(sa.update(objects).where(still_pending).values(**values)).rowcount == 1


def reject(db: Transaction, row: ObjectRow) -> None:
    """Doom an upload that is still pending."""
    _change_if_pending(db, row, state=State.DOOMED.value)


def make_live(db: Transaction, session: str, row: ObjectRow, stored_size: int) -> int | None:
    """Make an upload live or, if another upload of the chunk got there first, lease that one.

    Returns the bytes that became live, or None if the chunk is not live.
    """
    try:
        with db.begin_nested():
            if _change_if_pending(db, row, state=State.LIVE.value, stored_size=stored_size):
                return stored_size
    except sa.exc.IntegrityError:  # A chunk has only one live object.
        reject(db, row)
    winner = chunks.live(db, row.namespace, [row.digest], lock=True).get(row.digest)
    if winner is None:
        return None
    lease(db, session, [winner.key])
    return 0


def close_session(db: Transaction, namespace: str, session: str) -> None:
    db.execute(sa.delete(sessions).where(sessions.c.id == session_id(namespace, session)))
