"""Tokens that change while a program runs: one in a file that rotates, and a person's sign-in."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock

from kvgraft.base import canonical, files, limits, text
from kvgraft.base.digest import Digest
from kvgraft.config import clock
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput, KvgraftError, StorageError, Unauthenticated, Unreachable

_TOKEN_CHARACTERS = re.compile(r"[!-~]*")
_TOKEN_PREFIXES = ("eyJ", "kvg1_")
"""How a JWT and a registry's own token start."""

_REREAD_FILE_SECONDS = 0.2
_RENEW_AHEAD_SECONDS = 60
_BETWEEN_RENEWALS_SECONDS = 5
_LOCK_WAIT_SECONDS = 8


class SignInLapsed(Unauthenticated):
    """This machine has no token to send. That is its own finding, and no refusal by a server."""


def checked(token: str, what: str = "the token") -> str:
    """Return the token if it can be sent in a header."""
    limits.require_at_most(limits.TOKEN_LENGTH, len(token), f"characters in {what}")
    if not _TOKEN_CHARACTERS.fullmatch(token):
        raise InvalidInput(f"{what} has characters that no token has: copy it again")
    return token


class TokenFile:
    """A token in a file that another program replaces. Calling it gives the last token that it could read."""

    def __init__(self, path: str) -> None:
        if path.startswith(_TOKEN_PREFIXES) and "/" not in path:  # Not quoted: it is a secret.
            raise InvalidInput("KVGRAFT_TOKEN_FILE must name a file: put a token itself in KVGRAFT_TOKEN")
        self._path = files.expanded(path).absolute()
        self._token = self._read()
        self._read_at = time.monotonic()

    def _read(self) -> str:
        token = text.read(self._path).strip()
        if not token:
            raise InvalidInput(f"{self._path} has no token")
        return checked(token, f"the token in {self._path}")

    def __call__(self) -> str:
        now = time.monotonic()
        if now > self._read_at + _REREAD_FILE_SECONDS:
            self._read_at = now
            with suppress(KvgraftError):  # It is being replaced.
                self._token = self._read()
        return self._token


@lru_cache(8)
def _lifetime_of(token: str) -> float | None:
    """Return the seconds for which a JWT was issued, or None if it is not one. Nothing is verified."""
    import jwt

    try:
        claims = jwt.decode(token, options={"verify_signature": False})
        return float(claims["exp"] - claims["iat"])
    except (KeyError, TypeError, jwt.InvalidTokenError):
        return None


class Session(canonical.Record, frozen=True):
    """What an issuer gave a person, and where to renew it. Its times are by this machine's clock."""

    issuer: str
    client_id: str
    token_url: str
    id_token: str = ""
    refresh_token: str = ""
    renew_at: float = 0
    expires_at: float = 0
    format: int = 1

    @property
    def is_from_the_future(self) -> bool:
        """Whether it seems to have longer left than its whole life. Then the clock was, or is, wrong."""
        lifetime = _lifetime_of(self.id_token)
        return lifetime is not None and self.expires_at - lifetime > time.time() + clock.SLACK_SECONDS

    @property
    def is_due(self) -> bool:
        """Whether it is time to renew it."""
        return time.time() >= self.renew_at or self.is_from_the_future

    @property
    def is_expired(self) -> bool:
        return time.time() >= self.expires_at

    def with_tokens(self, id_token: str, refresh_token: str) -> Self:
        """Return the session with tokens that were issued just now."""
        lifetime = _lifetime_of(id_token)
        if lifetime is None:
            raise Unauthenticated(f"the issuer {self.issuer} gave no token: its reply has no ID token")
        expires_at = time.time() + lifetime
        return msgspec.structs.replace(
            self,
            id_token=checked(id_token),
            refresh_token=refresh_token or self.refresh_token,
            renew_at=expires_at - min(_RENEW_AHEAD_SECONDS, lifetime / 2),
            expires_at=expires_at,
        )


@dataclass(frozen=True, slots=True)
class _UnsavedRenewal:
    """A renewal that could not be written to the file, and the session that the file still has."""

    renewed: Session
    in_file: Session


class SignIn:
    """A person's session with one registry, kept in a file of the home. Calling it gives a live ID token.

    A refresh token may work only once. So threads renew the session in turn under a lock, processes do under
    a file lock, and a renewal that could not be saved is kept in memory.
    """

    def __init__(self, home: Home, address: str) -> None:
        self.path = home.path / "sessions" / f"{Digest.of(address.encode()).hex[:32]}.json"
        self._remedy = f"run `kvgraft login {address} --oidc`"
        self._renewing = threading.Lock()
        self._session: Session | None = None
        self._unsaved: _UnsavedRenewal | None = None
        self._next_renewal_at = 0.0

    def save(self, session: Session) -> None:
        files.write(self.path, canonical.encode(session))

    def forget(self) -> None:
        with files.as_storage_error(f"remove {self.path}"):
            self.path.unlink(missing_ok=True)

    def __call__(self) -> str:
        if self._session is None:
            self._session = self._latest()
        if self._session.is_due:
            self._try_to_renew(self._session)
        session = self._session
        if session.is_expired:
            raise SignInLapsed(f"this machine's sign-in has expired: {self._remedy}")
        return session.id_token

    def _read_file(self) -> Session:
        try:
            return canonical.decode_versioned(files.read(self.path) or b"", Session, str(self.path))
        except InvalidInput:
            raise SignInLapsed(f"this machine's sign-in is gone or damaged: {self._remedy}") from None

    def _latest(self) -> Session:
        """Return the file's session, unless this process has renewed that one and could not save it."""
        in_file = self._read_file()
        unsaved = self._unsaved
        if unsaved and unsaved.in_file == in_file:
            return unsaved.renewed
        return in_file

    def _try_to_renew(self, session: Session) -> None:
        """Renew a session that is due. A failure is raised only if it leaves no token to use."""
        is_expired = session.is_expired
        if not is_expired and time.monotonic() < self._next_renewal_at:
            return
        # While its token is good, a call does not wait for another thread's renewal.
        if not self._renewing.acquire(blocking=is_expired or session.is_from_the_future):
            return
        try:
            self._renew()
        except (Unreachable, Unauthenticated, StorageError) as error:
            has_newer_token = self._session is not session
            if has_newer_token or not is_expired:
                return
            if isinstance(error, Unauthenticated) and not isinstance(error, SignInLapsed):
                raise Unauthenticated(f"{error}: {self._remedy}") from None
            raise
        finally:
            self._next_renewal_at = time.monotonic() + _BETWEEN_RENEWALS_SECONDS
            self._renewing.release()

    def _renew(self) -> None:
        """Take the session that another process has renewed meanwhile, or else renew it and save it."""
        from kvgraft.base import openid

        with files.holding(FileLock(Path(f"{self.path}.lock"), mode=0o600), _LOCK_WAIT_SECONDS):
            session = self._latest()
            if not session.is_due or not session.refresh_token:
                self._session = session
                return
            issuer = openid.IssuerClient(session.issuer, session.client_id)
            try:
                tokens = issuer.refresh(session.token_url, session.refresh_token)
            except openid.Refused as refusal:
                raise Unauthenticated(f"the issuer {issuer.url} gave no token: {refusal}") from None
            renewed = session.with_tokens(tokens.id_token, tokens.refresh_token)
            self._session = renewed
            self._unsaved = _UnsavedRenewal(renewed, in_file=self._read_file())
            self.save(renewed)
            self._unsaved = None
