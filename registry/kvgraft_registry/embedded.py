"""The registry in the caller's own process: SQLite and chunks in one folder."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from google.protobuf.message import Message

from kvgraft.service import R
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_registry import service
from kvgraft_registry.call import Call
from kvgraft_registry.database import Database
from kvgraft_registry.settings import Settings
from kvgraft_registry.stores.folder import FolderStore

CATALOG_FILE = "catalog.db"


class EmbeddedService:
    local = True

    def __init__(self, folder: Path, settings: Settings | None = None) -> None:
        self.address = str(folder)
        store, database = FolderStore(folder), Database(folder / CATALOG_FILE)
        database.migrate()
        self._call = Call(database, store, settings or Settings(), local=True)

    def call(self, request: Message, reply: type[R]) -> R:
        return cast(R, service.unary(self._call, request))

    def write_chunk(self, requests: Iterable[pb.WriteChunkRequest]) -> None:
        service.write_chunk(self._call, iter(requests))

    def read_chunk(self, request: pb.ReadChunkRequest) -> Iterator[pb.ReadChunkResponse]:
        return service.read_chunk(self._call, request)

    def close(self) -> None:
        self._call.database.close()
