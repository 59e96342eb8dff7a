"""Running the console, on a thread of its own."""

import socket
import ssl
import threading

import uvicorn

from kvgraft_registry.base.oidc.issuers import Issuers
from kvgraft_registry.base.settings import Settings
from kvgraft_registry.catalog.database import Database, identity
from kvgraft_registry.web.app import Console
from kvgraft_registry.web.local_user import LocalUser
from kvgraft_registry.web.sessions import Identify, Sessions

_MOST_CONNECTIONS = 256
_STOP_SECONDS = 3


class ConsoleServer:
    def __init__(
        self,
        database: Database,
        settings: Settings,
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
        config = uvicorn.Config(
            Console(
                database, settings, sessions, issuers or Issuers(None), any_host=any_host, user=user
            ).app(),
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
        self._thread = threading.Thread(
            target=self._server.run, args=([bound],), name="kvgraft-web", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join(_STOP_SECONDS + 1)
