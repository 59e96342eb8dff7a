"""Signing a person in through a browser on any device, as in RFC 8628."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from kvgraft.base import openid
from kvgraft.catalog import Catalog
from kvgraft.catalog.tokens import OfferedIssuer
from kvgraft.config.credentials import Session
from kvgraft.errors import InvalidInput, Unauthenticated, Unreachable
from kvgraft.rpc.service import Service

ShowCode: TypeAlias = Callable[[str, str], None]
"""Gets the address that the person must open, and the code to enter there."""

_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_USUAL_PAUSE, _LONGEST_WAIT = 5, 1800


def _choose(service: Service, name: str | None) -> OfferedIssuer:
    offered = Catalog(service).tokens.issuers()
    if not offered:
        raise InvalidInput(f"{service.address} has no sign-in for people: use a token, with --token-stdin")
    chosen = [issuer for issuer in offered if name in (None, issuer.name)]
    if len(chosen) != 1:
        raise InvalidInput(f"choose with --issuer, from {', '.join(issuer.name for issuer in offered)}")
    return chosen[0]


def _seconds(given: object, otherwise: float) -> float:
    return min(given, _LONGEST_WAIT) if isinstance(given, int | float) and given > 0 else otherwise


def sign_in(service: Service, name: str | None, show: ShowCode) -> Session:
    offered = _choose(service, name)
    issuer, client = openid.Issuer(offered.url), {"client_id": offered.client_id}
    about = issuer.discover()
    if "device_authorization_endpoint" not in about:
        raise InvalidInput(f"the issuer {issuer.url} has no device flow: its admin must turn that on")
    begun = issuer.call(about["device_authorization_endpoint"], client | {"scope": offered.scope})
    if "device_code" not in begun:
        raise Unauthenticated(f"the issuer {issuer.url} refuses to start a sign-in: {openid.refusal(begun)}")
    where = begun.get("verification_uri_complete") or begun.get("verification_uri")
    show(openid.check_url(where, "the address to sign in at"), str(begun.get("user_code")))
    session = Session(
        issuer.url, offered.client_id, openid.check_url(about.get("token_endpoint"), "its token endpoint")
    )
    form = client | {"grant_type": _GRANT, "device_code": str(begun["device_code"])}
    pause, end = (
        _seconds(begun.get("interval"), _USUAL_PAUSE),
        time.monotonic() + _seconds(begun.get("expires_in"), 600),
    )
    while time.monotonic() < end:
        time.sleep(pause)
        with suppress(Unreachable):
            answer = issuer.call(session.token_url, form)
            if answer.get("error") not in ("authorization_pending", "slow_down"):
                return session.after(answer)
            pause += _USUAL_PAUSE * (answer["error"] == "slow_down")
    raise Unauthenticated("the code ran out before anybody signed in with it")
