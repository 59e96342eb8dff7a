"""Running the console, on a thread of its own."""

import logging
import socket
import ssl
from concurrent import futures
from functools import partial

import uvicorn

from kvgraft.base import background
from kvgraft_registry.base.oidc.issuers import Issuers
from kvgraft_registry.base.settings import RegistrySettings
from kvgraft_registry.catalog.database import Database, identity
from kvgraft_registry.web.app import Console
from kvgraft_registry.web.local_user import LocalUser
from kvgraft_registry.web.sessions import Identify, Sessions

_log = logging.getLogger(__name__)

_MOST_CONNECTIONS = 256
_STOP_SECONDS = 3


class ConsoleServer:
    """Serves the console on a bound socket, from when it is made until `stop`."""

    def __init__(
        self,
        database: Database,
        settings: RegistrySettings,
        identify: Identify,
        bound: socket.socket,
        *,
        tls: ssl.SSLContext | None = None,
        any_host: bool = True,
        issuers: Issuers | None = None,
        user: LocalUser | None = None,
    ) -> None:
        with database.read() as db:
            catalog = identity(db)
        sessions = Sessions(identify, f"kvgraft-{catalog.id[:8]}", catalog.log_key, database)
        console = Console(
            database, settings, sessions, issuers or Issuers(None), any_host=any_host, user=user
        )
        config = uvicorn.Config(
            console.app(),
            log_level="error",
            log_config=None,
            lifespan="off",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=_STOP_SECONDS,
        )
        config.load()
        config.ssl = tls
        self._server = uvicorn.Server(config)
        bound.listen()
        self._serving = background.start(partial(self._serve, bound), "web")

    def _serve(self, bound: socket.socket) -> None:
        try:
            self._server.run([bound])
        except Exception:  # Nobody reads the future's error.
            _log.exception("the console's server failed")

    def stop(self) -> None:
        self._server.should_exit = True
        futures.wait([self._serving], _STOP_SECONDS + 1)
