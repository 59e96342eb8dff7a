"""What a handler works with."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from kvgraft.errors import InvalidInput
from kvgraft.rpc.service import R
from kvgraft_registry.base.access import OWNER, Caller
from kvgraft_registry.base.events import Events
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog.changes import KeyPages
from kvgraft_registry.catalog.database import Database, Transaction, lock_catalog
from kvgraft_registry.catalog.keyring import Keyring
from kvgraft_registry.catalog.removing import replies
from kvgraft_registry.catalog.usage.reads import Recorder
from kvgraft_registry.handlers.ownership import OwnedStore
from kvgraft_registry.stores import Store


def check_id(given: str) -> str:
    """What a client names a call by, so that it can be sent again."""
    if not re.fullmatch("[0-9a-f]{32}", given):
        raise InvalidInput("a call's id has 32 hex digits")
    return given


@dataclass(frozen=True, slots=True)
class Call:
    database: Database
    store: OwnedStore
    settings: Settings
    events: Events
    reads: Recorder
    key_pages: KeyPages
    keyring: Keyring
    caller: Caller
    local: bool
    """Whether the caller is in this process."""

    @classmethod
    def by_owner(
        cls, database: Database, store: Store, settings: Settings, events: Events | None = None
    ) -> Self:
        """Only a server has `events`. Any other process may end at any moment, so it writes reads at once."""
        reads = Recorder(database, store.estimate_now, in_background=events is not None)
        pages, keyring = KeyPages(database), Keyring(settings.master_keys)
        owned = OwnedStore(database, store)
        return cls(database, owned, settings, events or Events(), reads, pages, keyring, OWNER, True)

    def by(self, caller: Caller) -> "Call":
        """The same for somebody on the network."""
        shared = (
            self.database,
            self.store,
            self.settings,
            self.events,
            self.reads,
            self.key_pages,
            self.keyring,
        )
        return Call(*shared, caller, False)

    @contextmanager
    def change(self) -> Iterator[Transaction]:
        """A transaction that changes artifacts, tags or tokens."""
        with self.database.write() as db:
            lock_catalog(db)
            yield db

    def change_once(self, request: Any, kind: type[R], work: Callable[[Transaction], R]) -> R:
        """If a request with this `id` has been done already, its reply is given again."""
        name = request.id and f"{request.namespace}/{kind.__name__}/{check_id(request.id)}"
        with self.change() as db:
            if name and (earlier := replies.find(db, name)) is not None:
                return kind.FromString(earlier)
            reply = work(db)
            if name:
                replies.keep(db, name, reply.SerializeToString())
            return reply
