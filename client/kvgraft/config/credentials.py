"""Tokens that change while a program runs: one in a file that rotates, and a person's sign-in."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
from filelock import FileLock

from kvgraft.base import canonical, files, limits, openid, text
from kvgraft.base.digest import Digest
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput, KvgraftError, StorageError, Unauthenticated, Unreachable

_TOKEN = re.compile(r"[!-~]*")
_READ_SECONDS, _RENEW_SECONDS, _RETRY_SECONDS, _LOCK_SECONDS = 0.2, 60, 5, 8


def checked(token: str, what: str = "the token") -> str:
    limits.require_at_most(limits.TOKEN_LENGTH, len(token), f"characters in {what}")
    if not _TOKEN.fullmatch(token):
        raise InvalidInput(f"{what} has characters that no token has: copy it again")
    return token


class TokenFile:
    def __init__(self, path: str) -> None:
        if path.startswith(("eyJ", "kvg1_")) and "/" not in path:  # Not quoted: it is a secret.
            raise InvalidInput("KVGRAFT_TOKEN_FILE must name a file: put a token itself in KVGRAFT_TOKEN")
        self._path = files.expanded(path).absolute()
        self._token, self._read_at = self._read(), time.monotonic()

    def _read(self) -> str:
        if token := text.decode(text.read_file(self._path), str(self._path)).strip():
            return checked(token, f"the token in {self._path}")
        raise InvalidInput(f"{self._path} has no token")

    def __call__(self) -> str:
        if (now := time.monotonic()) > self._read_at + _READ_SECONDS:
            self._read_at = now
            with suppress(KvgraftError):  # It is being replaced.
                self._token = self._read()
        return self._token


class Session(canonical.Record, frozen=True):
    """What an issuer gave a person, and where to renew it."""

    issuer: str
    client_id: str
    token_url: str
    id_token: str = ""
    refresh_token: str = ""
    renew_at: float = 0
    expires_at: float = 0
    format: int = 1

    def after(self, answer: dict[str, Any]) -> Self:
        """With the tokens of a reply. Only the registry verifies them: here their lifetime is read."""
        import jwt

        try:
            claims = jwt.decode(answer["id_token"], options={"verify_signature": False})
            life = float(claims["exp"] - claims["iat"])
        except (KeyError, TypeError, jwt.InvalidTokenError):
            raise Unauthenticated(
                f"the issuer {self.issuer} gave no token: {openid.refusal(answer)}"
            ) from None
        return msgspec.structs.replace(
            self,
            id_token=checked(answer["id_token"]),
            refresh_token=str(answer.get("refresh_token") or self.refresh_token),
            renew_at=time.time() + life - min(_RENEW_SECONDS, life / 2),
            expires_at=time.time() + life,
        )


class SignIn:
    """A session in the home. Processes renew it in turn, since a refresh token may work only once."""

    def __init__(self, home: Home, address: str) -> None:
        self.path = home.path / "sessions" / f"{Digest.of(address.encode()).hex[:32]}.json"
        self._again = f"run `kvgraft login {address} --oidc`"
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._retry_at = 0.0

    def save(self, session: Session) -> None:
        files.write(self.path, canonical.encode(session))

    def forget(self) -> None:
        with files.as_storage_error(f"remove {self.path}"):
            self.path.unlink(missing_ok=True)

    def _load(self) -> Session:
        try:
            saved = canonical.decode_versioned(files.read(self.path) or b"", Session, str(self.path))
        except InvalidInput:
            raise Unauthenticated(f"this machine's sign-in is gone or damaged: {self._again}") from None
        return max(saved, self._session or saved, key=lambda session: session.expires_at)

    def _renewed(self) -> Session:
        with files.holding(FileLock(Path(f"{self.path}.lock"), mode=0o600), _LOCK_SECONDS):
            if time.time() < (session := self._load()).renew_at or not session.refresh_token:
                return session
            form = {"grant_type": "refresh_token", "refresh_token": session.refresh_token}
            answer = openid.Issuer(session.issuer).call(
                session.token_url, form | {"client_id": session.client_id}
            )
            self._session = session = session.after(answer)
            self.save(session)
            return session

    def __call__(self) -> str:
        session = self._session = self._session or self._load()
        is_expired = time.time() >= session.expires_at
        is_due = time.time() >= session.renew_at and (is_expired or time.monotonic() >= self._retry_at)
        # While its token is good, a call does not wait for another thread's renewal.
        if is_due and self._lock.acquire(blocking=is_expired):
            try:
                session = self._session = self._renewed()
            except (Unreachable, Unauthenticated, StorageError) as error:
                if is_expired and self._session is session:
                    raise (
                        Unauthenticated(f"{error}: {self._again}")
                        if isinstance(error, Unauthenticated)
                        else error
                    ) from None
            finally:
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                self._lock.release()
        if time.time() >= self._session.expires_at:
            raise Unauthenticated(f"this machine's sign-in has expired: {self._again}")
        return self._session.id_token
