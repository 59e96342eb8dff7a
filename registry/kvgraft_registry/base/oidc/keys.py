"""An issuer's public keys. They come only from where the configuration says, and never from a token."""

import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import jwt

from kvgraft.base import background, openid, text
from kvgraft.config.credentials import TokenFile
from kvgraft.errors import KvgraftError, RateLimited, Unreachable
from kvgraft_registry.base.oidc.config import IssuerConfig

_log = logging.getLogger(__name__)

_FRESH_SECONDS = 300
_STALE_SECONDS = 86_400
"""How long keys are still used while their issuer is down."""
_PAUSE_SECONDS = 0.5
"""Between fetches, however many tokens name keys that it lacks."""


def _signing_keys(listed: object) -> list[jwt.PyJWK]:
    """One of a kind that is not known here is passed over, and so is a shared secret."""
    found = []
    for each in listed if isinstance(listed, list) else ():
        with suppress(jwt.PyJWTError, AttributeError, KeyError, TypeError, ValueError):
            if each.get("use", "sig") == "sig" and each["kty"] in ("RSA", "EC", "OKP"):
                found.append(jwt.PyJWK(each))
    return found


class IssuerKeys:
    def __init__(self, config: IssuerConfig, folder: Path) -> None:
        """Nothing is fetched yet, so a registry starts while its issuer is down."""
        authority = text.read_certificate(folder / config.ca_cert) if config.ca_cert else ""
        self.issuer, self._keys_url = openid.Issuer(config.url, authority), config.keys_url
        self._token = TokenFile(str(folder / config.token_file)) if config.token_file else None
        self._fetching = threading.Lock()
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._failure = ""

    def discover(self) -> dict[str, Any]:
        return self.issuer.discover(self._authorization())

    def _authorization(self) -> str:
        return f"Bearer {self._token()}" if self._token else ""

    def _fetch(self) -> None:
        """The caller has taken the lock."""
        try:
            url = self._keys_url or self.discover().get("jwks_uri")
            if not (keys := _signing_keys(self.issuer.call(url, None, self._authorization()).get("keys"))):
                raise Unreachable(f"the issuer {self.issuer.url} lists no signing key")
            self._keys, self._fetched_at, self._failure = keys, time.monotonic(), ""
        except KvgraftError as error:
            if not self._failure:
                _log.warning("cannot fetch keys: %s", error)
            self._failure = str(error)
        finally:
            self._tried_at = time.monotonic()
            self._fetching.release()

    def _known(self, name: str | None) -> list[jwt.PyJWK]:
        is_usable = time.monotonic() < self._fetched_at + _STALE_SECONDS
        return [key for key in self._keys if is_usable and name in (None, key.key_id)]

    def find(self, name: str | None) -> list[jwt.PyJWK]:
        """Those with this id. A new id makes it fetch them again, which is how a rotation is seen."""
        now = time.monotonic()
        if known := self._known(name):
            is_due = now > self._fetched_at + _FRESH_SECONDS and now > self._tried_at + _FRESH_SECONDS / 10
            if is_due and self._fetching.acquire(blocking=False):
                background.start(self._fetch)
            return known
        if now >= self._tried_at + _PAUSE_SECONDS and self._fetching.acquire(blocking=False):
            # On another thread, so that an issuer which hangs holds up no other caller's turn for long.
            with suppress(TimeoutError):
                background.start(self._fetch).result(1)
        if (known := self._known(name)) or self._fetched_at >= now:
            return known
        if self._failure:
            raise Unreachable(f"the registry cannot check this token: {self._failure}")
        raise RateLimited(f"the registry is fetching the keys of {self.issuer.url}")
