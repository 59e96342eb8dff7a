"""Adding turns, and finding them. Neither reads more than the turns that it adds or returns."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from kvgraft.base import canonical, limits
from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats.turn import StoredTurn, TurnManifest, index_name, keyed
from kvgraft_registry.catalog import paging
from kvgraft_registry.catalog.conditions import IS_LIVE, IS_PACK_OF
from kvgraft_registry.catalog.conversations.settings import SettingsRow
from kvgraft_registry.catalog.database import (
    Condition,
    Transaction,
    batches,
    fetch_all,
    has_rows,
    insert_many,
    now,
    select_fields,
    upsert,
)
from kvgraft_registry.catalog.schema import turn_index, turn_packs, turns


@dataclass(frozen=True, slots=True)
class TurnPlace:
    """Where a turn is in its conversation."""

    digest: Digest
    caller: Digest
    children: int
    depth: int
    chain_bytes: int


@dataclass(frozen=True, slots=True)
class TurnRow:
    """A turn as it is stored."""

    id: int
    digest: Digest
    depth: int
    stored_at: float
    manifest: bytes
    envelope: bytes


@dataclass(frozen=True, slots=True)
class AddedTurns:
    """What has become of a batch. A turn that was stored already is in neither list."""

    added: list[StoredTurn]
    refused: list[Digest]
    extending: list[StoredTurn]
    """Those of `added` that are their parent's only child, and so do not fork a conversation."""


def _is_visible(settings: SettingsRow) -> Condition:
    return (turns.c.namespace == settings.namespace) & (turns.c.id > settings.cleared_to)


def exist(db: Transaction, namespace: str) -> bool:
    return has_rows(db, sa.select(turns.c.id).where(turns.c.namespace == namespace))


def places(db: Transaction, settings: SettingsRow, digests: Collection[Digest]) -> dict[Digest, TurnPlace]:
    """Return those of some turns that are stored."""
    query = select_fields(TurnPlace, turns).where(_is_visible(settings))
    found = (fetch_all(db, TurnPlace, query.where(turns.c.digest.in_(batch))) for batch in batches(digests))
    return {row.digest: row for rows in found for row in rows}


def change_children(db: Transaction, namespace: str, changes: Mapping[Digest, int]) -> None:
    """Add to the count of each of some turns' children."""
    by_change = defaultdict(list)
    for digest, change in changes.items():
        by_change[change].append(digest)
    for change, digests in by_change.items():
        update = sa.update(turns).values(children=turns.c.children + change)
        for batch in batches(sorted(digests)):
            db.execute(update.where(turns.c.namespace == namespace, turns.c.digest.in_(batch)))


def _place_after(turn: StoredTurn, parent: TurnPlace | None) -> TurnPlace | None:
    """Return the place of a new turn, or None if it cannot follow `parent`."""
    manifest = turn.manifest
    size = len(turn.data) + len(turn.attestation.envelope)
    if manifest.parent is None:
        return TurnPlace(turn.digest, manifest.caller, 0, 1, size)
    if parent is None or parent.caller != manifest.caller:
        return None
    # So that one reply can always carry a whole conversation.
    if parent.chain_bytes + size > limits.MANIFEST_BYTES:
        return None
    return TurnPlace(turn.digest, manifest.caller, 0, parent.depth + 1, parent.chain_bytes + size)


def add(
    db: Transaction,
    settings: SettingsRow,
    batch: Mapping[StoredTurn, Sequence[Digest]],
    free_packs: Mapping[Digest, int],
) -> AddedTurns:
    """Add turns, each with its caller's names. `free_packs` has the size of each that a turn may take."""
    parents = {turn.manifest.parent for turn in batch if turn.manifest.parent}
    known = places(db, settings, parents | {turn.digest for turn in batch})
    free = dict(free_packs)
    children: Counter[Digest] = Counter()
    result = AddedTurns([], [], [])
    for turn in batch:
        if turn.digest in known:
            continue
        parent = known.get(turn.manifest.parent) if turn.manifest.parent else None
        place = _place_after(turn, parent)
        if place is None or any(free.pop(pack.digest, 0) != pack.size for pack in turn.manifest.packs()):
            result.refused.append(turn.digest)
            continue
        known[turn.digest] = place
        result.added.append(turn)
        if parent:
            children[parent.digest] += 1
            if parent.children + children[parent.digest] == 1:
                result.extending.append(turn)
    _insert(db, settings.namespace, {turn: batch[turn] for turn in result.added}, known)
    change_children(db, settings.namespace, children)
    return result


def _insert(
    db: Transaction,
    namespace: str,
    batch: Mapping[StoredTurn, Sequence[Digest]],
    known: Mapping[Digest, TurnPlace],
) -> None:
    rows = (
        asdict(known[turn.digest])
        | {"signer": str(turn.attestation.signer), "parent": turn.manifest.parent}
        | {"manifest": turn.data, "envelope": turn.attestation.envelope}
        for turn in batch
    )
    insert_many(db, sa.insert(turns).values(namespace=namespace, stored_at=now(db)), rows)
    numbered = sa.select(turns.c.digest, turns.c.id).where(turns.c.namespace == namespace)
    numbers: dict[Digest, int] = {}
    for digests in batches(turn.digest for turn in batch):
        numbers |= {row.digest: row.id for row in db.execute(numbered.where(turns.c.digest.in_(digests)))}
    index = []
    packs = []
    for turn, caller_names in batch.items():
        manifest = turn.manifest
        names = [*caller_names, *(index_name(manifest.caller, step.key) for step in manifest.steps)]
        index += [{"name": name, "turn": numbers[turn.digest]} for name in names]
        packs += [{"digest": pack.digest, "turn": numbers[turn.digest]} for pack in manifest.packs()]
    upsert(db, turn_index, index)
    insert_many(db, sa.insert(turn_packs).values(namespace=namespace), packs)


def deepest(
    db: Transaction, settings: SettingsRow, steps: Sequence[Digest], signers: Collection[str]
) -> Digest | None:
    """Return the newest of the turns that have the latest of these steps.

    A turn whose time is up counts only with its last step. Otherwise prompts that merely open as it does
    would keep the rest of it stored for ever.
    """
    has_time_left = turns.c.stored_at >= now(db) - settings.keep_seconds
    query = (
        sa.select(turn_index.c.name, turns.c.id, turns.c.digest, has_time_left.label("has_time_left"))
        .join_from(turn_index, turns)
        .where(_is_visible(settings), turns.c.signer.in_(signers))
    )
    for batch in batches(reversed(steps)):
        order = {name: at for at, name in enumerate(batch)}
        rows = db.execute(query.where(turn_index.c.name.in_(batch))).all()
        for row in sorted(rows, key=lambda row: (order[row.name], -row.id)):
            if row.has_time_left or row.name == _name_of_last_step(db, row.id):
                return Digest(row.digest)
    return None


def _name_of_last_step(db: Transaction, number: int) -> Digest | None:
    data = db.execute(sa.select(turns.c.manifest).where(turns.c.id == number)).scalar()
    if data is None:  # It has just been removed.
        return None
    manifest = canonical.decode(data, TurnManifest, "a stored turn")
    return index_name(manifest.caller, manifest.steps[-1].key)


def chain(db: Transaction, namespace: str, last: Digest, held: Digest | None = None) -> list[TurnRow]:
    """Return a turn after all those before it or, if `held` is one of those, after the later ones."""
    in_namespace = turns.c.namespace == namespace
    link = sa.select(turns.c.id, turns.c.parent).where(in_namespace)
    links = link.where(turns.c.digest == last).cte("links", recursive=True)
    earlier = link.where(turns.c.digest == links.c.parent)
    links = links.union_all(earlier.where(links.c.parent != held) if held else earlier)
    query = select_fields(TurnRow, turns).join(links, links.c.id == turns.c.id)
    return fetch_all(db, TurnRow, query.order_by(turns.c.depth))


def stored_packs(db: Transaction, rows: Sequence[TurnRow]) -> set[Digest]:
    """Return those packs of some turns that can still be read."""
    query = sa.select(turn_packs.c.digest).where(sa.exists().where(IS_PACK_OF, IS_LIVE).correlate(turn_packs))
    found: set[Digest] = set()
    for numbers in batches(row.id for row in rows):
        found.update(db.execute(query.where(turn_packs.c.turn.in_(numbers))).scalars())
    return found


def require(db: Transaction, settings: SettingsRow, digest: str) -> Digest:
    """Return the whole digest of the turn whose digest starts so."""
    query = sa.select(turns.c.digest).where(_is_visible(settings), paging.starts_with(turns.c.digest, digest))
    found = db.execute(query.limit(2)).scalars().all()
    if not found:
        raise NotFound(f"there is no turn {digest:.19} in {settings.namespace}")
    if len(found) > 1:
        raise InvalidInput(f"{digest} is the start of several turns' digests: give more of it")
    return Digest(found[0])


def is_of_caller(settings: SettingsRow, name: Digest) -> Condition:
    """Return the condition that a turn's caller gave this name, in any field and beside any others."""
    first = turns.alias()
    callers = (
        sa.select(first.c.caller)
        .join_from(turn_index, first, first.c.id == turn_index.c.turn)
        .where(turn_index.c.name == keyed(settings.secret, name), first.c.namespace == settings.namespace)
    )
    return (turns.c.namespace == settings.namespace) & turns.c.caller.in_(callers)


def last_turns(
    db: Transaction, settings: SettingsRow, caller_name: Digest | None, request: paging.PageRequest
) -> tuple[list[TurnRow], str]:
    """Return a page of the turns that have no children, and the next page's token."""
    query = select_fields(TurnRow, turns).where(_is_visible(settings), turns.c.children == 0)
    if caller_name:
        query = query.where(is_of_caller(settings, caller_name))
    return paging.page(db, TurnRow, query, turns.c.id, request)
