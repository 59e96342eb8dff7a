"""Signing a person in through a browser on any device, as in RFC 8628."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import tenacity

from kvgraft.base import backoff
from kvgraft.base.addresses import check_https_url
from kvgraft.catalog import Catalog
from kvgraft.catalog.tokens import OfferedIssuer
from kvgraft.config.credentials import Session
from kvgraft.errors import InvalidInput, Unauthenticated, Unreachable
from kvgraft.rpc.service import Service

if TYPE_CHECKING:
    from kvgraft.base import openid

ShowCode: TypeAlias = Callable[[str, str], None]
"""Gets the address that the person must open, and the code to enter there."""

_DEFAULT_INTERVAL_SECONDS = 5
_SLOW_DOWN_SECONDS = 5
_DEFAULT_LIFETIME_SECONDS = 600
_LONGEST_WAIT_SECONDS = 1800


class _Pending(Exception):
    """Nobody has signed in with the code yet."""


def _choose(service: Service, name: str | None) -> OfferedIssuer:
    offered = Catalog(service).tokens.issuers()
    if not offered:
        raise InvalidInput(f"{service.address} has no sign-in for people: use a token, with --token-stdin")
    chosen = [issuer for issuer in offered if name in (None, issuer.name)]
    if len(chosen) != 1:
        raise InvalidInput(f"choose with --issuer, from {', '.join(issuer.name for issuer in offered)}")
    return chosen[0]


def _seconds(given: object, default: float) -> float:
    """Return a time that the issuer named, within reason."""
    if isinstance(given, int | float) and given > 0:
        return min(given, _LONGEST_WAIT_SECONDS)
    return default


def sign_in(service: Service, name: str | None, show: ShowCode) -> Session:
    """Show a person a code, and wait until they have signed in with it at the registry's issuer."""
    from kvgraft.base import openid

    offered = _choose(service, name)
    issuer = openid.IssuerClient(offered.url, offered.client_id)
    metadata = issuer.discover()
    if "device_authorization_endpoint" not in metadata:
        raise InvalidInput(f"the issuer {issuer.url} has no device flow: its admin must turn that on")
    token_url = check_https_url(metadata.get("token_endpoint"), "its token endpoint")

    try:
        started = issuer.start_device_flow(metadata["device_authorization_endpoint"], offered.scope)
    except openid.Refused as refusal:
        raise Unauthenticated(f"the issuer {issuer.url} refuses to start a sign-in: {refusal}") from None
    page = started.get("verification_uri_complete") or started.get("verification_uri")
    show(check_https_url(page, "the address to sign in at"), str(started.get("user_code")))

    tokens = _wait_for_tokens(
        issuer,
        token_url,
        str(started["device_code"]),
        interval=_seconds(started.get("interval"), _DEFAULT_INTERVAL_SECONDS),
        lifetime=_seconds(started.get("expires_in"), _DEFAULT_LIFETIME_SECONDS),
    )
    return Session(issuer.url, issuer.client_id, token_url).with_tokens(tokens.id_token, tokens.refresh_token)


def _wait_for_tokens(
    issuer: "openid.IssuerClient", token_url: str, device_code: str, *, interval: float, lifetime: float
) -> "openid.IssuedTokens":
    """Ask the issuer every `interval` seconds, until somebody has signed in or the code has run out."""
    from kvgraft.base import openid

    def ask() -> openid.IssuedTokens:
        nonlocal interval
        try:
            return issuer.redeem_device_code(token_url, device_code)
        except openid.Refused as refusal:
            if refusal.code == "slow_down":
                interval += _SLOW_DOWN_SECONDS
            elif refusal.code != "authorization_pending":
                raise Unauthenticated(f"the issuer {issuer.url} gave no token: {refusal}") from None
            raise _Pending from None

    polling = backoff.retrying(
        _Pending, Unreachable, wait=lambda _: interval, stop=tenacity.stop_after_delay(lifetime - interval)
    )
    time.sleep(interval)  # An issuer may count a first request that comes at once as too fast.
    try:
        return polling(ask)
    except (_Pending, Unreachable):
        raise Unauthenticated("the code ran out before anybody signed in with it") from None
