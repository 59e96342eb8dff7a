"""Upload sessions, their leases on chunks, and their pending uploads."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft_registry.catalog import chunks, key_versions
from kvgraft_registry.catalog.database import Transaction, batches, identity, now, upsert
from kvgraft_registry.catalog.schema import State, leases, objects, sessions
from kvgraft_registry.catalog.usage import quotas

CHUNK_PREFIX = "chunks"
_SESSION = re.compile(r"[0-9a-f]{32}")
TICKET = re.compile(r"chunks/[0-9a-f]{12}/[0-9a-f]{2}/[0-9a-f]{32}(\.k[0-9]{1,9})?")


def session_id(namespace: str, session: str) -> str:
    if not _SESSION.fullmatch(session):
        raise InvalidInput("an upload session is named by 32 hex digits")
    return f"{namespace}/{session}"


def own_prefix(db: Transaction) -> str:
    """Each catalog writes under its own, so that two that share a store by mistake cannot hurt each other."""
    return f"{CHUNK_PREFIX}/{identity(db).id[:12]}"


def _new_key(prefix: str) -> str:
    # Random, so that a bucket's listing does not tell which prompts are stored.
    name = secrets.token_hex(16)
    return f"{prefix}/{name[:2]}/{name}"


def renew(db: Transaction, namespace: str, session: str, seconds: float) -> None:
    row = {"id": session, "namespace": namespace, "expires_at": now(db) + seconds}
    upsert(db, sessions, [row], "expires_at")


def lease(db: Transaction, session: str, keys: Sequence[str]) -> None:
    upsert(db, leases, [{"session": session, "key": key} for key in keys])


def add_pending(db: Transaction, namespace: str, sizes: dict[Digest, int], version: int) -> dict[Digest, str]:
    """An object for each chunk, to be sealed with this version of the namespace's key."""
    prefix = own_prefix(db)
    new = {digest: _new_key(prefix) + key_versions.suffix(version) for digest in sizes}
    pending = [{"key": k, "digest": d, "size": sizes[d], "stored_size": sizes[d]} for d, k in new.items()]
    db.execute(sa.insert(objects).values(namespace=namespace, state=State.PENDING.value), pending)
    return new


def issue_tickets(
    db: Transaction, namespace: str, session: str, sizes: dict[Digest, int], version: int
) -> dict[Digest, str]:
    """An object key for each chunk. A session that offers a chunk again gets the same one."""
    ours = sa.exists().where(leases.c.key == objects.c.key, leases.c.session == session)
    query = sa.select(objects).where(
        objects.c.namespace == namespace, objects.c.state == State.PENDING.value, ours
    )
    rows = [
        row for batch in batches(list(sizes)) for row in db.execute(query.where(objects.c.digest.in_(batch)))
    ]
    tickets = {
        row.digest: row.key
        for row in rows
        if row.size == sizes[row.digest] and key_versions.of_object(row.key) == version
    }
    if new := {digest: size for digest, size in sizes.items() if digest not in tickets}:
        quotas.require_room(db, namespace, sum(new.values()))
        tickets |= add_pending(db, namespace, new, version)
    return tickets


def held_by(db: Transaction, session: str, tickets: Sequence[str]) -> list[Any]:
    """The rows of the tickets that this session holds, in digest order."""
    if not all(map(TICKET.fullmatch, tickets)):
        raise InvalidInput("a ticket is not one that OfferChunks gave")
    query = sa.select(objects).join(leases, leases.c.key == objects.c.key).where(leases.c.session == session)
    rows = [row for batch in batches(tickets) for row in db.execute(query.where(leases.c.key.in_(batch)))]
    return sorted(rows, key=lambda row: (row.digest, row.key))


def _leave_pending(db: Transaction, row: Any, **values: object) -> bool:
    still_pending = (objects.c.key == row.key) & (objects.c.state == State.PENDING.value)
    return db.execute(sa.update(objects).where(still_pending).values(**values)).rowcount == 1


def reject(db: Transaction, row: Any) -> None:
    _leave_pending(db, row, state=State.DOOMED.value)


def make_live(db: Transaction, session: str, row: Any, stored_size: int) -> int | None:
    """Make an upload live or, if another upload of the chunk got there first, lease that one.

    Returns the bytes that became live, or None if the chunk is not live.
    """
    try:
        with db.begin_nested():
            if _leave_pending(db, row, state=State.LIVE.value, stored_size=stored_size):
                return stored_size
    except sa.exc.IntegrityError:
        reject(db, row)
    winner = chunks.live(db, row.namespace, [row.digest], lock=True).get(row.digest)
    if winner:
        lease(db, session, [winner.key])
    return 0 if winner else None


def close_session(db: Transaction, namespace: str, session: str) -> None:
    db.execute(sa.delete(sessions).where(sessions.c.id == session_id(namespace, session)))
