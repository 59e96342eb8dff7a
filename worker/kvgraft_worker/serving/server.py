"""Starting and stopping the model server."""

import logging
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn

from kvgraft.base import addresses, background
from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft_worker.core.learning.counting import LearningPolicy as LearningPolicy
from kvgraft_worker.core.learning.learner import Learner
from kvgraft_worker.serving import connections
from kvgraft_worker.serving.allowed_contexts import AllowedContexts
from kvgraft_worker.serving.app import Endpoints, HttpSettings
from kvgraft_worker.serving.bodies import Bodies
from kvgraft_worker.serving.completion import ServedModel
from kvgraft_worker.serving.library_hook import LibraryHook
from kvgraft_worker.serving.request_queue import RequestQueue
from kvgraft_worker.worker import Worker

_log = logging.getLogger("kvgraft")

_DEFAULT_PORT = 8000
# Longer than the openai client keeps an idle connection, so that it never writes to one that is closing.
_KEEP_ALIVE_SECONDS = 75


def bind(address: str, api_key: str | None) -> socket.socket:
    """Bind the server's socket, on which nobody can connect yet.

    Call it before the model loads, so that a bad address fails at once.
    """
    host, port = addresses.split_host(address, _DEFAULT_PORT)
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable()):
        raise InvalidInput("the API key must be printable ASCII, and not empty")
    if not api_key and not addresses.is_loopback(host):
        raise InvalidInput(f"{host} is beyond loopback, so it needs an API key: set KVGRAFT_API_KEY")
    return addresses.bind(host, port)


class _HttpServer(uvicorn.Server):
    """A uvicorn server that, when it stops, waits for its requests but not for a body that has stalled."""

    def __init__(self, config: uvicorn.Config, bodies: Bodies) -> None:
        super().__init__(config)
        self._bodies = bodies

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._bodies.hurry()
        await super().shutdown(sockets)


class ModelServer:
    """A model behind HTTP. It listens once it is made, and answers while `run` runs."""

    def __init__(
        self,
        worker: Worker,
        bound: socket.socket,
        settings: HttpSettings,
        *,
        preload: Sequence[str] = (),
        allow_contexts: Sequence[str] = (),
        learn: LearningPolicy | None = None,
        conversations: bool = False,
        library: LibraryHook | None = None,
        most_waiting: int,
        drain_seconds: int,
    ) -> None:
        self._learner = Learner(worker.core.connection, learn, _log) if learn else None
        self._conversations = worker.store_conversations() if conversations else None
        contexts = AllowedContexts(worker.registry.namespace, allow_contexts, has_key=bool(settings.api_key))
        self._model = ServedModel(worker.core, contexts, self._learner, library)
        self._queue = RequestQueue(most_waiting)
        self._socket = bound
        for reference in preload:
            self._model.preload(reference)
        endpoints = Endpoints(self._model, worker.fingerprint.digest, self._queue, settings)
        config = uvicorn.Config(
            endpoints.app(),
            log_level="warning",
            log_config=None,
            access_log=False,
            lifespan="off",
            http=connections.with_deadline(settings.body_seconds),
            ws="none",
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,
        )
        self._server = _HttpServer(config, endpoints.bodies)
        host, port = bound.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        try:
            bound.listen(config.backlog)
        except OSError as error:
            raise KvgraftError(f"cannot listen on {host}:{port}: {error.strerror}") from None

    def run(self) -> None:
        """Answer requests until `stop` is called.

        The model runs on this thread: on another, torch would start a second pool.
        """

        def serve_http() -> None:
            try:
                self._server.run([self._socket])
            except Exception:
                _log.exception("the HTTP server failed")
            finally:
                self._queue.close()

        background.start(serve_http, "http")
        self._queue.work(self._model.health.check_if_failing)
        self._model.close()
        if self._conversations:
            self._conversations.close()
        if self._learner:
            self._learner.close()

    def stop(self) -> None:
        """Take no more requests, and finish those that have come. A second call does not wait for them."""
        self._server.force_exit = self._server.should_exit
        self._server.should_exit = True

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        before = {n: signal.signal(n, lambda *_: self.stop()) for n in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
