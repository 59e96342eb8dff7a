"""A certificate that is read again when its files change, as they do when an issuer renews it."""

import logging
import ssl
from pathlib import Path
from typing import Any

import grpc

from kvgraft.base import text
from kvgraft.errors import InvalidInput, KvgraftError

_log = logging.getLogger(__name__)


class Tls:
    """A certificate and its key. `_seen` is what their files last held, and `_context` the last good pair."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._certificate = certificate
        self._key = key
        self._seen = self._read()
        self._first = self._checked(self._seen)

    def _read(self) -> tuple[bytes, bytes]:
        return text.read_file(self._key), text.read_file(self._certificate)

    def _checked(self, pair: tuple[bytes, bytes]) -> grpc.ServerCertificateConfiguration:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate, self._key, password="")
        except OSError:
            raise InvalidInput(
                f"{self._certificate} and {self._key} are not a PEM certificate and its unencrypted key"
            ) from None
        self._context = context
        return grpc.ssl_server_certificate_configuration([pair])

    def _renewed(self) -> grpc.ServerCertificateConfiguration | None:
        """Return the new certificate, if the files have changed. This runs before each handshake."""
        try:
            pair = self._read()
            if pair == self._seen:
                return None
            self._seen = pair
            return self._checked(pair)
        except KvgraftError as error:
            _log.warning("keeping the last certificate: %s", error)
            return None

    def context(self) -> ssl.SSLContext:
        """Make a context for HTTPS. Use another `Tls` than gRPC's, since each renewal is reported once."""

        def before_handshake(connection: Any, *_: object) -> None:
            self._renewed()
            connection.context = self._context

        self._context.sni_callback = before_handshake
        return self._context

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._first, self._renewed)  # type: ignore[arg-type]
