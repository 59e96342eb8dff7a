"""Tokens, which say who may call a shared registry."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

from kvgraft.catalog import Catalog
from kvgraft.catalog.tokens import Token
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput
from kvgraft.formats.reference import DEFAULT_NAMESPACE, one_or_more
from kvgraft.rpc.opening import open_embedded


class Tokens:
    """`registry.tokens`: who may call a shared registry."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @staticmethod
    @contextmanager
    def in_database(database: str | os.PathLike[str]) -> Iterator["Tokens"]:
        """Open a registry's database itself, in a `with` block. That is how its first token is made."""
        with closing(open_embedded(Home().path, os.fspath(database))) as service:
            yield Tokens(Catalog(service))

    @property
    def address(self) -> str:
        """The registry or database that holds the tokens."""
        return self._catalog.address

    def current(self) -> Token:
        """Return the caller's own token."""
        return self._catalog.tokens.current()

    def create(
        self,
        owner: str,
        *,
        read: Iterable[str] = (),
        learn: Iterable[str] = (),
        converse: Iterable[str] = (),
        write: Iterable[str] = (),
        admin: Iterable[str] = (),
        lifetime: timedelta | None = timedelta(days=90),
    ) -> Token:
        """Make a token with rights in these namespaces. With a `lifetime` of None, it never expires."""
        if lifetime is not None and not (isinstance(lifetime, timedelta) and lifetime > timedelta(0)):
            raise InvalidInput("a token's lifetime must be a timedelta above zero, or None")
        rights = {"read": read, "learn": learn, "converse": converse, "write": write, "admin": admin}
        grants = {name: right for right, names in rights.items() for name in one_or_more(names or ())}
        return self._catalog.tokens.create(owner, grants, lifetime.total_seconds() if lifetime else 0)

    def revoke(self, token_id: str, /, *, keep_made: bool = False) -> Token:
        """End a token on every replica. Give its id or, if that owner has only one, its owner's name.

        The tokens that it made end with it, unless you `keep_made`.
        """
        if not isinstance(token_id, str):
            raise InvalidInput(f"revoke takes a token's id, not a {type(token_id).__name__}")
        if not re.fullmatch("[0-9a-f]{12}", token_id) and "kvg1_" not in token_id:
            token_id = self._only_one_of(token_id)
        return self._catalog.tokens.revoke(token_id, keep_made=keep_made)

    def _registry_time(self) -> datetime:
        """Read the registry's clock, by which tokens expire. By ours, a live token could seem expired."""
        granted = min(self.current().grants)
        checkpoint = self._catalog.log.checkpoint(DEFAULT_NAMESPACE if granted == "*" else granted)
        return datetime.fromtimestamp(checkpoint.registry_time, UTC)

    def _only_one_of(self, owner: str) -> str:
        """Return the id of an owner's only live token or, if none is live, of the last one."""
        theirs = [token for token in self.list() if token.owner == owner]
        if not theirs:  # Not quoted: it may be part of a secret.
            raise InvalidInput("no token that you manage has that id or owner: see `kvgraft token list`")
        now = self._registry_time()
        live = [token.id for token in theirs if not token.revoked and (token.expires_at or now) >= now]
        if len(live) > 1:
            raise InvalidInput(f"{owner} has {len(live)} tokens: give one of the ids {', '.join(live[:20])}")
        return live[0] if live else theirs[-1].id

    def list(self) -> list[Token]:
        """List the tokens that the caller manages."""
        return self._catalog.tokens.listing()
