"""What every operation on a library works with."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import kvgraft
from kvgraft.base.digest import Digest
from kvgraft.errors import FingerprintMismatch, InvalidInput, KvgraftError, KvgraftWarning
from kvgraft_worker.library.matching import meaning
from kvgraft_worker.library.programs.sandbox import Sandbox
from kvgraft_worker.library.programs.verifiers import Verifier
from kvgraft_worker.library.storage import embedder, index
from kvgraft_worker.library.storage.cross_encoder import CrossEncoder
from kvgraft_worker.library.storage.embedder import Embedder
from kvgraft_worker.library.storage.entry_table import EntryTable
from kvgraft_worker.library.storage.index import EmbedderId, Index
from kvgraft_worker.library.storage.router import Router
from kvgraft_worker.library.storage.search_file import SearchFile
from kvgraft_worker.library.storage.store import LibraryStore
from kvgraft_worker.worker import Worker

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def _chosen(current: Index, named: str | None, default: str) -> str | None:
    """Choose the named model, or else the default, if the library has the default embedder.

    The default models are for English, and are downloaded. So they go only with that embedder.
    """
    return named or (default if current.embedder.name == embedder.DEFAULT else None)


class Workspace:
    """One open library: its store, sandbox, search tables and models.

    Each model is loaded when it is first needed, and then kept.
    """

    def __init__(
        self,
        source: Worker | kvgraft.Registry,
        name: str,
        verifiers: Sequence[Verifier],
        sandbox: Sandbox,
        embedder_name: str | None,
        load_worker: Callable[[], Worker] | None,
        judge: str | None = None,
        reranker: str | None = None,
    ) -> None:
        connection = (source.registry if isinstance(source, Worker) else source).connection
        self.store = LibraryStore(connection, name)
        self.home = connection.home
        self._load_worker = (lambda: source) if isinstance(source, Worker) else load_worker
        self.verifiers = verifiers
        self.sandbox = sandbox
        key = Digest.of(f"{connection.verifier.folder.name}/{self.store.target('index')}".encode())
        self.routes = connection.home.routes / key.hex[:32]
        is_secret = partial(connection.verifier.is_encrypted, self.store.namespace)
        self.router = Router(SearchFile(self.routes / "routes.db", is_secret), self.store.shelf)
        self.entry_table = EntryTable(SearchFile(self.routes / "entries.db", is_secret), self.store)
        self._embedder_name = embedder_name
        self._embedder: Embedder | None = None
        self._judge = judge
        self._reranker = reranker
        self._cross_encoders: dict[str, CrossEncoder | None] = {}

    @cached_property
    def worker(self) -> Worker:
        if self._load_worker is None:
            raise InvalidInput("this needs a model: open the library with a Worker, not a Registry")
        return self._load_worker().looking_in(self.store.namespace)

    def embedder(self, current: Index | None) -> Embedder:
        """Return the embedder that the library started with, since vectors of two cannot be compared."""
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

    def check_embedder(self) -> None:
        """Refuse an embedder that was named and is not the library's own, whatever the question."""
        if self._embedder_name:
            self.embedder(self.store.load())

    def _cross_encoder(
        self, current: Index, named: str | None, default: str, without: str
    ) -> CrossEncoder | None:
        """Load a model once. If a default one fails, warn of what is done `without` it, and go on."""
        if not (name := _chosen(current, named, default)):
            return None
        if name not in self._cross_encoders:
            try:
                self._cross_encoders[name] = CrossEncoder(name)
            except KvgraftError as error:
                if named:
                    raise
                self._cross_encoders[name] = None
                warnings.warn(f"{without}: {error}", KvgraftWarning, stacklevel=1)
        return self._cross_encoders[name]

    def has_judge(self, current: Index) -> bool:
        return bool(_chosen(current, self._judge, meaning.MODEL))

    def judge(self, current: Index) -> CrossEncoder | None:
        return self._cross_encoder(current, self._judge, meaning.MODEL, "nothing is matched by meaning")

    def reranker(self, current: Index) -> CrossEncoder | None:
        return self._cross_encoder(current, self._reranker, RERANKER, "pages are not reranked")

    def update(self, change: Callable[[Index], Index]) -> None:
        """Change the index, or start one."""

        def apply(current: Index | None) -> Index:
            ours = self.embedder(current)
            return change(
                current or Index(index.FORMAT, EmbedderId(ours.name, ours.revision, ours.digest), {}, {})
            )

        self.store.update(apply)
