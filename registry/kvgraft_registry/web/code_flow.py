"""Signing in with an issuer: the authorisation code flow, with PKCE. The browser keeps its state, sealed."""

import base64
import hashlib
import hmac
import json
import secrets
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from kvgraft.base import openid
from kvgraft.errors import NotFound, Unauthenticated
from kvgraft_registry.base.oidc.issuers import Issuer, Issuers
from kvgraft_registry.web.sessions import Sessions, is_secure

CALLBACK = "/signed-in"
_COOKIE, _SECONDS = "-flow", 600


def _issuer(issuers: Issuers, name: str) -> Issuer:
    if name not in issuers.for_people:
        raise NotFound(f"there is no sign-in with {name!r:.80}")
    return issuers.for_people[name]


def _client(request: Request, issuer: Issuer) -> dict[str, str]:
    """The host is the visitor's word, but the issuer sends a code only to an address that it has on file."""
    back = f"{'https' if is_secure(request) else 'http'}://{request.url.netloc}{CALLBACK}"
    return {"client_id": issuer.config.client_id, "redirect_uri": back}


def begin(request: Request, issuers: Issuers, sessions: Sessions, following: str) -> Response:
    issuer = _issuer(issuers, request.path_params["issuer"])
    state, nonce, verifier = (secrets.token_urlsafe(32) for _ in range(3))
    query = _client(request, issuer) | {
        "response_type": "code",
        "scope": " ".join(word for word in issuer.config.scope.split() if word != "offline_access"),
        "state": state,
        "nonce": nonce,
        "code_challenge": base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest())
        .decode()
        .rstrip("="),
        "code_challenge_method": "S256",
    }
    url = openid.check_url(issuer.keys.discover().get("authorization_endpoint"), "the issuer's sign-in page")
    response = RedirectResponse(f"{url}{'&' if '?' in url else '?'}{urlencode(query)}", 303)
    sessions.keep(request, response, json.dumps([issuer.name, state, nonce, verifier, following]), _COOKIE)
    return response


def finish(request: Request, issuers: Issuers, sessions: Sessions) -> tuple[str, str]:
    """The person's ID token, and the page that they wanted."""
    if not (kept := sessions.kept(request, _COOKIE, _SECONDS)):
        raise Unauthenticated("this browser has not started a sign-in")
    name, state, nonce, verifier, following = json.loads(kept)
    issuer, given = _issuer(issuers, name), request.query_params
    is_ours = hmac.compare_digest(given.get("state", "").encode(), state.encode())
    if not is_ours or given.get("iss", issuer.config.url) != issuer.config.url:
        raise Unauthenticated("this is the answer to another sign-in than the last one")
    if "code" not in given:
        raise Unauthenticated(f"the issuer refused: {openid.refusal(given)}")
    form = {"grant_type": "authorization_code", "code": given["code"], "code_verifier": verifier}
    answer = issuer.keys.issuer.call(
        issuer.keys.discover().get("token_endpoint"), form | _client(request, issuer)
    )
    if not isinstance(token := answer.get("id_token"), str):
        raise Unauthenticated(f"the issuer refused: {openid.refusal(answer)}")
    signer, claims = issuers.verified(token)
    if signer is not issuer or claims.get("nonce") != nonce:
        raise Unauthenticated("the issuer's token is for another sign-in")
    return token, following
