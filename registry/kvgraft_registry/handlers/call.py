"""What a handler works with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvgraft_registry.base.access import Caller
from kvgraft_registry.base.events import Events
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog.database import Database, Transaction, lock_catalog
from kvgraft_registry.stores import Store


@dataclass(frozen=True, slots=True)
class Call:
    database: Database
    store: Store
    settings: Settings
    caller: Caller
    local: bool
    """Whether the caller is in this process."""
    events: Events = field(default_factory=Events)

    @contextmanager
    def change(self) -> Iterator[Transaction]:
        """A transaction that changes artifacts, tags or tokens."""
        with self.database.write() as db:
            lock_catalog(db)
            yield db
