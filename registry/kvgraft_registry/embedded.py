"""The service in the caller's own process."""

from pathlib import Path
from typing import cast

from google.protobuf.message import Message

from kvgraft.base.digest import Bytes
from kvgraft.rpc.service import R, joined, upload_messages
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry.base.access import OWNER
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog.database import Database
from kvgraft_registry.handlers import dispatcher, ownership
from kvgraft_registry.handlers.call import Call
from kvgraft_registry.stores.folder import FolderStore

CATALOG_FILE = "catalog.db"


class EmbeddedService:
    """SQLite and chunks in one folder or, for work on tokens alone, another `database`."""

    local = True

    def __init__(self, folder: Path, settings: Settings | None = None, database: str | None = None) -> None:
        settings, store = settings or Settings(), FolderStore(folder)
        catalog = Database(database or str(folder / CATALOG_FILE), settings.connections)
        catalog.migrate()
        if database is None:
            ownership.try_update(catalog, store)
        self.address = catalog.name if database else str(folder)
        self._call = Call(catalog, store, settings, OWNER, local=True)

    def call(self, request: Message, reply: type[R], *, fail_fast: bool = False) -> R:
        return cast(R, dispatcher.unary(self._call, request))

    def write_chunk(self, header: pb.WriteChunkRequest, stored: Bytes) -> None:
        dispatcher.write_chunk(self._call, upload_messages(header, stored))

    def read_chunk(self, request: pb.ReadChunkRequest) -> bytes:
        return joined(dispatcher.read_chunk(self._call, request))

    def close(self) -> None:
        self._call.database.close()
