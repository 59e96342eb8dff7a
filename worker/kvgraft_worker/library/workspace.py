"""What every operation on a library works with."""

from collections.abc import Callable, Sequence
from functools import cached_property

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.errors import FingerprintMismatch, InvalidInput
from kvgraft_worker.library.programs.sandbox import Sandbox
from kvgraft_worker.library.programs.verifiers import Verifier
from kvgraft_worker.library.storage import embedder, index
from kvgraft_worker.library.storage.embedder import Embedder
from kvgraft_worker.library.storage.index import EmbedderId, Index
from kvgraft_worker.library.storage.router import Router
from kvgraft_worker.library.storage.store import Store
from kvgraft_worker.worker import Worker


class Workspace:
    def __init__(
        self,
        source: Worker | kvgraft.Registry,
        name: str,
        verifiers: Sequence[Verifier],
        sandbox: Sandbox,
        embedder_name: str | None,
        load_worker: Callable[[], Worker] | None,
    ) -> None:
        connection = (source.registry if isinstance(source, Worker) else source)._connection
        self.store = Store(connection, name)
        self._load_worker = (lambda: source) if isinstance(source, Worker) else load_worker
        self.verifiers, self.sandbox = verifiers, sandbox
        key = Digest.of(f"{connection.folder.name}/{self.store.target('index')}".encode())
        self.routes = connection.home.routes / key.hex[:32]
        self.router = Router(
            self.routes, self.store.shelf, lambda: connection.is_encrypted(self.store.namespace)
        )
        self._embedder_name = embedder_name
        self._embedder: Embedder | None = None

    @cached_property
    def worker(self) -> Worker:
        if self._load_worker is None:
            raise InvalidInput("this needs a model: open the library with a Worker, not a Registry")
        return self._load_worker()._looking_in(self.store.namespace)

    def embedder(self, current: Index | None) -> Embedder:
        """A library keeps the one that it started with, since vectors of two cannot be compared."""
        if self._embedder is None:
            if current and self._embedder_name in (None, current.embedder.name):
                self._embedder = Embedder(current.embedder.name, current.embedder.revision or None)
            else:
                self._embedder = Embedder(self._embedder_name or embedder.DEFAULT)
        if current and current.embedder.digest != self._embedder.digest:
            raise FingerprintMismatch(
                f"the library {self.store.name} was made with the embedder {current.embedder.name}, and "
                f"{self._embedder.name} has other weights here: pass a copy of that one with --embedder"
            )
        return self._embedder

    def update(self, change: Callable[[Index], Index]) -> None:
        """Change the index, or start one."""

        def apply(current: Index | None) -> Index:
            ours = self.embedder(current)
            return change(
                current or Index(index.FORMAT, EmbedderId(ours.name, ours.revision, ours.digest), {}, {})
            )

        self.store.update(apply)
