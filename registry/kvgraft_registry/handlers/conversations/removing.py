"""Removing the conversations that have expired or were cleared, without anybody's asking."""

from contextlib import suppress
from functools import partial

from kvgraft.errors import KvgraftError
from kvgraft.rpc.calls import Right
from kvgraft_registry.catalog.conversations import packs, removal, settings
from kvgraft_registry.catalog.database import now, until_done
from kvgraft_registry.catalog.removing import garbage
from kvgraft_registry.catalog.removing.erasure import pending
from kvgraft_registry.handlers import erasure
from kvgraft_registry.handlers.call import Call


def _remove_some_turns(call: Call, namespace: str, time: float) -> bool:
    """Remove a batch of the turns that are due by `time`, and return whether more are."""
    with call.database.write() as db:
        current = settings.get(db, namespace, lock=True)
        removal.remove_some_due(db, current, time)
        return removal.is_due(db, current, time)


def _abandon(call: Call, namespace: str, session: str) -> None:
    with call.database.write() as db:
        packs.abandon(db, namespace, session)


def _remove_rows(call: Call, namespace: str) -> bool:
    """Remove the turns that are due, and lapsed uploads. Return whether packs may wait to be destroyed."""
    store_time = call.store.estimate_now()
    with call.database.read() as db:
        current = settings.get(db, namespace)
        if not current.era:
            return False
        time = min(now(db), store_time)  # As in a collection, both clocks must agree.
        is_due = removal.is_due(db, current, time)
        lapsed = packs.lapsed_sessions(db, namespace)
        has_work = bool(is_due or lapsed or pending(db, namespace, only_doomed=True))
    while is_due:
        is_due = until_done(partial(_remove_some_turns, call, namespace, time))
    for session in lapsed:
        until_done(partial(_abandon, call, namespace, session))
    return has_work


def _destroy_some_packs(call: Call, namespace: str) -> bool:
    """Return whether the batch was full. If not, all that waited has gone, though more may come."""
    destroyed = until_done(partial(erasure.destroy_some, call, namespace, only_doomed=True))
    return destroyed is not None and destroyed.objects == garbage.BATCH


def step(call: Call, namespace: str) -> bool:
    """Remove what a namespace no longer keeps, and destroy a batch of packs. Return whether more wait.

    The rows go first, so that nothing is found past its time while the store is away.
    """
    return _remove_rows(call, namespace) and _destroy_some_packs(call, namespace)


def expire(call: Call, namespace: str) -> None:
    """Remove all that a namespace no longer keeps, and destroy its packs."""
    if _remove_rows(call, namespace):
        while _destroy_some_packs(call, namespace):
            pass


def clear(call: Call, namespace: str) -> None:
    """Remove all of a namespace's conversations, and refuse the turns that workers still hold."""
    with call.database.write() as db:
        settings.begin_era(db, namespace, clear=True)
    expire(call, namespace)


def expire_all(call: Call) -> None:
    """Expire the conversations of each namespace that the caller administers."""
    with call.database.read() as db:
        namespaces = settings.namespaces(db)
    for namespace in namespaces:
        if call.caller.can(Right.ADMIN, namespace):
            expire(call, namespace)


def expire_if_embedded(call: Call, namespace: str) -> None:
    """Do during a call what a server's thread would, since an embedded registry has none."""
    if call.local:
        with suppress(KvgraftError):  # Its disk may be read-only.
            expire(call, namespace)
