"""An issuer's public keys. They come only from where the configuration says, and never from a token."""

import logging
import math
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import jwt

from kvgraft.base import background, text
from kvgraft.config.credentials import TokenFile
from kvgraft.errors import KvgraftError, RateLimited, Unreachable
from kvgraft_registry.base.oidc.config import IssuerConfig

_log = logging.getLogger(__name__)

ALGORITHMS = {
    "RSA": ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"],
    "EC": ["ES256", "ES384", "ES512"],
    "OKP": ["EdDSA"],
}
"""What a token may be signed with, for each type of public key."""

_FRESH_SECONDS = 300
"""After this, keys are fetched again in the background. A tenth of it passes between failed tries."""
_STALE_SECONDS = 86_400
"""How long keys are still used while their issuer is down."""
_PAUSE_SECONDS = 0.5
"""The least time between fetches, however many tokens name keys that are not known."""
_WAIT_SECONDS = 1
"""How long a caller waits for a fetch, so that an issuer which hangs holds up no other caller for long."""


def _signing_keys(key_set: dict[str, Any]) -> list[jwt.PyJWK]:
    """Return a set's public signing keys. Malformed or unknown ones are left out, and so are secrets."""
    members = key_set.get("keys")
    keys = []
    for member in members if isinstance(members, list) else ():
        # One at a time, since `PyJWKSet` fails as a whole for some malformed members.
        with suppress(jwt.PyJWTError, AttributeError, KeyError, TypeError, ValueError, NotImplementedError):
            key = jwt.PyJWK(member)
            if key.public_key_use in ("sig", None) and key.key_type in ALGORITHMS:
                keys.append(key)
    return keys


class IssuerKeys:
    """The keys that were last fetched from one issuer, when that was, and why the last try failed, if it did.

    PyJWT's own `PyJWKClient` would not do. It drops its keys while the issuer is down, makes every caller
    wait for a fetch, and ignores keys with no id.
    """

    def __init__(self, config: IssuerConfig, folder: Path) -> None:
        """Read the files that `config` names. Nothing is fetched yet, since the issuer may be down."""
        from kvgraft.base import openid

        authority = text.read_certificate(folder / config.ca_cert) if config.ca_cert else ""
        self.server = openid.IssuerClient(config.url, config.client_id, authority)
        self._keys_url = config.keys_url
        self._token_file = TokenFile(str(folder / config.token_file)) if config.token_file else None
        self._fetching = threading.Lock()
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = -math.inf
        self._tried_at = -math.inf
        self._failure = ""

    def discover(self) -> dict[str, Any]:
        """Get the issuer's metadata, which lists its endpoints."""
        return self.server.discover(self._bearer_token())

    def find(self, key_id: str | None) -> list[jwt.PyJWK]:
        """Return the keys with this id, or all for None. An unknown id is fetched: it may be a new key's."""
        now = time.monotonic()
        if known := self._known(key_id):
            if now > self._fetched_at + _FRESH_SECONDS and now > self._tried_at + _FRESH_SECONDS / 10:
                self._start_fetch(wait=0)
            return known

        if now >= self._tried_at + _PAUSE_SECONDS:
            self._start_fetch(wait=_WAIT_SECONDS)
        known = self._known(key_id)
        was_just_fetched = self._fetched_at >= now
        if known or was_just_fetched:
            return known
        # The issuer may have such a key, so the token is not called bad.
        if self._failure:
            raise Unreachable(f"the registry cannot check this token: {self._failure}")
        raise RateLimited(f"the registry is fetching the keys of {self.server.url}")

    def _known(self, key_id: str | None) -> list[jwt.PyJWK]:
        if time.monotonic() >= self._fetched_at + _STALE_SECONDS:
            return []
        return [key for key in self._keys if key_id in (None, key.key_id)]

    def _bearer_token(self) -> str:
        return self._token_file() if self._token_file else ""

    def _start_fetch(self, wait: float) -> None:
        """Fetch the keys on another thread, unless a fetch is under way, and wait up to `wait` seconds."""
        if self._fetching.acquire(blocking=False):
            with suppress(TimeoutError):
                background.start(self._fetch_and_unlock, "issuer-keys").result(wait)

    def _fetch_and_unlock(self) -> None:
        try:
            url = self._keys_url or self.discover().get("jwks_uri")
            keys = _signing_keys(self.server.fetch(url, self._bearer_token()))
            if not keys:
                raise Unreachable(f"the issuer {self.server.url} lists no signing key")
            self._keys = keys
            self._fetched_at = time.monotonic()
            self._failure = ""
        except KvgraftError as error:
            if not self._failure:
                _log.warning("cannot fetch keys: %s", error)
            self._failure = str(error)
        finally:
            self._tried_at = time.monotonic()
            self._fetching.release()
