"""Turning a JWT into a caller."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jwt

from kvgraft.base import limits
from kvgraft.errors import Denied, Unauthenticated
from kvgraft_registry.base.access import Caller
from kvgraft_registry.base.oidc import config
from kvgraft_registry.base.oidc.config import IssuerConfig
from kvgraft_registry.base.oidc.keys import IssuerKeys

_ALGORITHMS = {
    "RSA": ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"],
    "EC": ["ES256", "ES384", "ES512"],
    "OKP": ["EdDSA"],
}
_SKEW_SECONDS = 60
"""For a token from a clock that is ahead. One that has expired gets none."""
_LONGEST_NAME, _LATEST_TIME = 255, 1 << 37


def _printable(text: str) -> str:
    """Without brackets, in which the log has a token's id."""
    return "".join(c if c.isprintable() and c not in "()" else "\ufffd" for c in text[:_LONGEST_NAME])


@dataclass(frozen=True, slots=True)
class Issuer:
    name: str
    config: IssuerConfig
    keys: IssuerKeys

    def claims(self, token: str) -> dict[str, Any]:
        header = jwt.get_unverified_header(token)
        if not any(header.get("alg") in names for names in _ALGORITHMS.values()):
            raise Unauthenticated("the token is not signed with a public-key algorithm")
        for key in self.keys.find(header.get("kid")):
            try:
                claims = jwt.decode(
                    token,
                    key.key,
                    _ALGORITHMS[str(key.key_type)],
                    audience=self.config.audiences,
                    issuer=self.config.url,
                    leeway=_SKEW_SECONDS,
                    options={"require": ["exp", "iss", "aud", "sub"]},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError, jwt.InvalidKeyError):
                continue
            except jwt.InvalidAudienceError:
                raise Unauthenticated(
                    f"the token's audience is not {' or '.join(self.config.audiences)}"
                ) from None
            if not time.time() < float(claims["exp"]) < _LATEST_TIME:
                raise jwt.ExpiredSignatureError
            return claims
        raise Unauthenticated(f"the token is not signed by a key of {self.config.url}")

    def caller(self, claims: dict[str, Any]) -> Caller:
        subject, email = f"{self.name}:{_printable(claims['sub'])}", claims.get("email")
        owner = _printable(email) if isinstance(email, str) and config.is_verified(claims) else subject
        if not (grants := self.config.grants(claims)):
            raise Denied(f"{owner} has signed in, but no rule of the issuer {self.name} gives them a right")
        return Caller(owner, grants, subject, float(claims["exp"]))


class Issuers:
    def __init__(self, path: Path | None) -> None:
        given = config.load(path) if path else {}
        self.named = {
            name: Issuer(name, it, IssuerKeys(it, Path(path or "").parent)) for name, it in given.items()
        }
        self.for_people = {name: issuer for name, issuer in self.named.items() if issuer.config.client_id}

    def verified(self, token: str) -> tuple[Issuer, dict[str, Any]]:
        try:
            if len(token) > limits.TOKEN_LENGTH:
                raise jwt.DecodeError("it is too long")
            url = jwt.decode(token, options={"verify_signature": False}).get("iss")
            if not (issuer := next((each for each in self.named.values() if each.config.url == url), None)):
                raise Unauthenticated(f"the registry takes no tokens from the issuer {url!r:.200}")
            return issuer, issuer.claims(token)
        except jwt.ExpiredSignatureError:
            raise Unauthenticated("the token has expired") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise Unauthenticated(f"the token is not valid: {error!s:.100}") from None

    def check(self, token: str) -> Caller:
        issuer, claims = self.verified(token)
        return issuer.caller(claims)
