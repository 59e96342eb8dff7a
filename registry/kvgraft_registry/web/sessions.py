"""Who is visiting. A session is its token in a sealed cookie, so any replica can serve it."""

import base64
import hmac
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from cryptography.fernet import Fernet, InvalidToken
from starlette.requests import Request
from starlette.responses import Response

from kvgraft.errors import Unauthenticated
from kvgraft_registry.base.access import Caller

Identify: TypeAlias = Callable[[str, str], Caller]
"""Takes a token and the address that it came from, and raises if it is no good."""

LINK_KEY = "link-"
"""Starts the key in the link that `kvgraft web` prints."""
_SECONDS = 12 * 3600


@dataclass(frozen=True, slots=True)
class Sessions:
    identify: Identify
    cookie: str
    """Named for its catalog, since a browser sends a host's cookies to all of its ports."""
    secret: bytes

    def _seal(self) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(hmac.digest(self.secret, b"kvgraft.console.v1", "sha256")))

    def caller(self, request: Request, token: str | None = None) -> Caller:
        """The token is checked for every page, so a session ends with it."""
        if token is None:
            token = request.headers.get("authorization", "").removeprefix("Bearer ")
            try:
                if not token and self.cookie in request.cookies:
                    token = self._seal().decrypt(request.cookies[self.cookie].encode(), _SECONDS).decode()
            except InvalidToken:
                raise Unauthenticated("the session has ended") from None
        return self.identify(token, request.client.host if request.client else "")

    def start(self, request: Request, response: Response, token: str) -> None:
        secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        response.set_cookie(
            self.cookie, self._seal().encrypt(token.encode()).decode(), secure=secure, httponly=True
        )

    def end(self, response: Response) -> None:
        response.delete_cookie(self.cookie, httponly=True)
