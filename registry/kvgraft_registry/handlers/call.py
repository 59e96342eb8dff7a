"""What a handler works with, and the checks that several handlers make."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from kvgraft.errors import InvalidInput
from kvgraft.rpc.service import R
from kvgraft_registry.base.access import OWNER, Caller
from kvgraft_registry.base.events import Events
from kvgraft_registry.base.settings import RegistrySettings
from kvgraft_registry.catalog.changes import KeyPages
from kvgraft_registry.catalog.database import Database, Transaction, lock_catalog
from kvgraft_registry.catalog.keyring import Keyring
from kvgraft_registry.catalog.removing import replies
from kvgraft_registry.catalog.usage.reads import Recorder
from kvgraft_registry.handlers.ownership import OwnedStore
from kvgraft_registry.stores import Store

LARGEST_NUMBER = 1 << 62
"""The most that a request may give for an index or a size, since the catalog's integers are signed."""


def check_id(given: str) -> str:
    """Check and return the id that a client gives a call, so that it can send that call again."""
    if not re.fullmatch("[0-9a-f]{32}", given):
        raise InvalidInput("a call's id has 32 hex digits")
    return given


def bad_page_token() -> InvalidInput:
    return InvalidInput("the page token is not one that this registry gave")


@dataclass(frozen=True, slots=True)
class Call:
    """One call's context: who is calling, and the parts of the registry that all calls share."""

    database: Database
    store: OwnedStore
    settings: RegistrySettings
    events: Events
    reads: Recorder
    key_pages: KeyPages
    keyring: Keyring
    caller: Caller
    local: bool
    """Whether the caller is in this process."""

    @classmethod
    def by_owner(
        cls, database: Database, store: Store, settings: RegistrySettings, events: Events | None = None
    ) -> Self:
        """Make the context of calls from this process. Only a server has `events`."""
        return cls(
            database=database,
            store=OwnedStore(database, store),
            settings=settings,
            events=events or Events(),
            # Any process but a server may end at any moment, so it records its reads at once.
            reads=Recorder(database, store.estimate_now, in_background=events is not None),
            key_pages=KeyPages(database),
            keyring=Keyring(settings.master_keys),
            caller=OWNER,
            local=True,
        )

    def by(self, caller: Caller) -> "Call":
        """Copy this context for a caller on the network."""
        # Not `dataclasses.replace`, which is slower, and this runs for each lookup.
        return Call(
            self.database,
            self.store,
            self.settings,
            self.events,
            self.reads,
            self.key_pages,
            self.keyring,
            caller,
            local=False,
        )

    @contextmanager
    def change(self) -> Iterator[Transaction]:
        """Open a transaction that may change artifacts, tags or tokens, and so holds the catalog's lock."""
        with self.database.write() as db:
            lock_catalog(db)
            yield db

    def change_once(self, request: Any, reply_type: type[R], work: Callable[[Transaction], R]) -> R:
        """Make a change, unless a request with this `id` has made it. Then give that request's reply."""
        if not request.id:
            with self.change() as db:
                return work(db)
        name = f"{request.namespace}/{reply_type.__name__}/{check_id(request.id)}"
        with self.change() as db:
            earlier = replies.find(db, name)
            if earlier is not None:
                return reply_type.FromString(earlier)
            reply = work(db)
            replies.keep(db, name, reply.SerializeToString())
            return reply
