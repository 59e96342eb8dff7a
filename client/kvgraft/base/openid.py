"""Calls to an OpenID Connect issuer, from a client or a registry."""

import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

from kvgraft.base import limits
from kvgraft.base.addresses import is_loopback
from kvgraft.errors import InvalidInput, Unreachable

_SECONDS = 5


def check_url(url: object, what: str) -> str:
    try:
        parts = urlsplit(url if isinstance(url, str) and url.isascii() and url.isprintable() else "")
        if parts.hostname and (
            parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))
        ):
            return str(url)
    except ValueError:
        pass
    raise InvalidInput(f"{what} must be an https:// URL, not {url!r:.100}")


@dataclass(frozen=True, slots=True)
class Issuer:
    url: str
    ca_cert: str = ""
    """PEM text. Without it, the system's authorities are trusted."""

    def call(
        self, url: object, form: Mapping[str, str] | None = None, authorization: str = ""
    ) -> dict[str, Any]:
        """A GET, or with a form a POST. A refusal is returned with its `error`. No redirect is followed."""
        from http.client import HTTPException
        from urllib import request

        address, opener = check_url(url, f"an address of the issuer {self.url}"), request.OpenerDirector()
        headers = {"Accept": "application/json, application/jwk-set+json"}
        headers |= {"Authorization": authorization} if authorization else {}
        try:
            for handler in (
                request.ProxyHandler({} if is_loopback(urlsplit(address).hostname or "") else None),
                request.HTTPHandler(),
                request.HTTPSHandler(context=ssl.create_default_context(cadata=self.ca_cert or None)),
            ):
                opener.add_handler(handler)
            body = None if form is None else urlencode(form).encode()
            with opener.open(request.Request(address, body, headers), timeout=_SECONDS) as reply:
                status, data = reply.status, reply.read(limits.MIB)
        except (OSError, HTTPException) as error:
            raise Unreachable(
                f"the issuer {self.url} does not answer: {getattr(error, 'reason', error)}"
            ) from None
        try:
            answer = json.loads(data)
        except (ValueError, RecursionError):
            answer = None
        if isinstance(answer, dict) and (status == 200 or (form and status < 500 and "error" in answer)):
            return answer
        raise Unreachable(f"the issuer {self.url} gave {status}, and not what was asked for, at {address}")

    def discover(self, authorization: str = "") -> dict[str, Any]:
        found = self.call(f"{self.url.rstrip('/')}/.well-known/openid-configuration", None, authorization)
        if found.get("issuer") != self.url:
            raise Unreachable(
                f"the issuer {self.url} calls itself {found.get('issuer')!r:.200}: configure that"
            )
        return found


def refusal(answer: Mapping[str, Any]) -> str:
    """Why an issuer gave no ID token."""
    said = answer.get("error_description") or answer.get("error") or "its reply has no ID token"
    return " ".join(str(said).split())[:200]
