"""Which namespaces store conversations.

A batch of turns holds its namespace's row shared, and whatever removes turns holds it alone. That row is
locked before any other. Its *era* grows with each change and each erasure, and a batch that was computed in
an earlier era is refused. So nothing that was erased comes back from a worker's queue.
"""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import sqlalchemy as sa

from kvgraft.errors import Conflict, Denied
from kvgraft_registry.catalog import transparency_log
from kvgraft_registry.catalog.database import Transaction, fetch_first, has_rows, upsert
from kvgraft_registry.catalog.schema import conversation_settings, marks, turns

_FIRST_KEEP_SECONDS = 3600
_SECRET_BYTES = 32


@dataclass(frozen=True, slots=True)
class SettingsRow:
    """A namespace's settings. The defaults are those of one that has no row."""

    namespace: str
    enabled: bool = False
    keep_seconds: float = _FIRST_KEEP_SECONDS
    one_user: bool = False
    era: int = 0
    secret: bytes = b""
    cleared_to: int = 0


def get(db: Transaction, namespace: str, *, lock: bool = False, share: bool = False) -> SettingsRow:
    """Return a namespace's settings. `lock` and `share` hold its row."""
    query = sa.select(conversation_settings).where(conversation_settings.c.namespace == namespace)
    if lock or share:
        query = query.with_for_update(read=share)
    return fetch_first(db, SettingsRow, query) or SettingsRow(namespace)


def namespaces(db: Transaction) -> Sequence[str]:
    """List the namespaces that have ever stored conversations."""
    return db.execute(sa.select(conversation_settings.c.namespace)).scalars().all()


def has_tombstones(db: Transaction, namespace: str) -> bool:
    return has_rows(db, sa.select(marks.c.artifact).where(marks.c.namespace == namespace))


def hold_for_turns(db: Transaction, namespace: str, era: int) -> SettingsRow:
    """Hold the settings until the transaction ends, or raise unless turns of this era may be stored."""
    row = get(db, namespace, share=True)
    if not row.enabled:
        raise Denied(
            f"conversations are off until an admin runs `kvgraft namespace conversations {namespace}`"
        )
    if row.era != era:
        raise Conflict(
            f"the namespace {namespace} has had an erasure, or new settings, since these turns ran"
        )
    return row


def _save(db: Transaction, row: SettingsRow) -> None:
    values = asdict(row)
    upsert(db, conversation_settings, [values], *values.keys() - {"namespace"})


def _cleared(db: Transaction, row: SettingsRow) -> SettingsRow:
    """Return settings under which none of the present turns is found."""
    newest = db.execute(sa.select(sa.func.max(turns.c.id)).where(turns.c.namespace == row.namespace)).scalar()
    return replace(row, secret=secrets.token_bytes(_SECRET_BYTES), cleared_to=newest or row.cleared_to)


def begin_era(db: Transaction, namespace: str, *, clear: bool = False) -> SettingsRow:
    """Lock the settings, and refuse every turn that was computed before now. `clear` drops the stored too."""
    row = get(db, namespace, lock=True)
    if row.era:
        row = replace(_cleared(db, row) if clear else row, era=row.era + 1)
        _save(db, row)
    return row


def change(
    db: Transaction, actor: str, namespace: str, enabled: bool, keep: float | None, one_user: bool | None
) -> None:
    """Change a namespace's settings. What is None stays as it is."""
    upsert(db, conversation_settings, [asdict(SettingsRow(namespace))])
    before = get(db, namespace, lock=True)
    row = replace(
        before,
        enabled=enabled,
        keep_seconds=before.keep_seconds if keep is None else keep,
        one_user=before.one_user if one_user is None else one_user,
        era=before.era + 1,
    )
    if not (before.enabled and enabled):
        row = _cleared(db, row)
    _save(db, row)
    whose = "everyone's, as one user's" if row.one_user else "those of named callers"
    detail = f"on, keeping {whose} for {row.keep_seconds:.0f} s" if enabled else "off"
    transparency_log.append(db, actor, "conversations", namespace, detail=detail)
