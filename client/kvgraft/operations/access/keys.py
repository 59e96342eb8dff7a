"""This machine's signing key, and the keys that it trusts. None of this needs a registry."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from kvgraft.base import text
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import one_or_more

PublicKey: TypeAlias = str | os.PathLike[str]
"""A key's id, its PEM text, or the `Path` of its PEM file."""


@dataclass(frozen=True, slots=True)
class OwnKey:
    """The key that this machine signs with."""

    key: str
    """Its id, which is the public key in hex."""
    name: str | None
    pem: str
    """The public key, for a colleague to trust."""
    path: Path
    """The file of the private key."""
    created: bool
    """Whether `generate` has just made it."""


@dataclass(frozen=True, slots=True)
class TrustedKey:
    """An entry of this machine's trust policy."""

    name: str
    key: str
    namespaces: tuple[str, ...]
    deposit: bool
    """False if only its replays and disputes count."""
    status: str
    """`active`, `retired` or `revoked`."""
    own: bool
    root: bool = False
    """Whether it is trusted to delegate, and not to deposit."""


def parse(key: PublicKey) -> KeyId:
    """Read a key's id from any form of `PublicKey`."""
    if not isinstance(key, str | os.PathLike):
        raise InvalidInput(
            f"a key is its id, its PEM text or the Path of its file, not a {type(key).__name__}"
        )
    if not isinstance(key, str):
        return KeyId.from_pem(text.decode(text.read_file(Path(key)), str(key)), str(key))
    with suppress(InvalidInput):
        return KeyId(key)
    if "-----" not in key:
        raise InvalidInput(f"{key!r:.80} is neither a key's id nor PEM text: give a file as a pathlib.Path")
    return KeyId.from_pem(key)


def choose(wanted: str, known: Iterable[tuple[str, KeyId]]) -> KeyId:
    """Pick the one known key that has this name, or whose id starts with these digits."""
    found = {key for name, key in known if wanted == name or (len(wanted) >= 8 and key.startswith(wanted))}
    if len(found) > 1:
        raise InvalidInput(f"several keys match {wanted}: give one of {', '.join(k.short for k in found)}")
    if not found:
        raise NotFound(f"there is no key {wanted:.130}: see `kvgraft key list`")
    return found.pop()


class Keys:
    """`registry.keys`: this machine's key, and those that it trusts. `kvgraft.Keys()` needs no registry."""

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self._home = Home(home)

    def own(self) -> OwnKey:
        """Return this machine's key. The first use creates it."""
        return self._own(created=False)

    def _own(self, *, created: bool) -> OwnKey:
        key = self._home.signing_key().id
        return OwnKey(key, self._home.policy().name_of(key), key.pem(), self._home.key_path, created)

    def generate(self, name: str | None = None, *, rotate: bool = False) -> OwnKey:
        """Create this machine's key, if it has none or with `rotate`. An earlier key stays trusted."""
        home = self._home
        with home.locked():
            created = rotate or not home.key_path.exists()
            if created:
                home.new_key(name)
            elif name:
                home.trust(home.signing_key().id, name)
            return self._own(created=created)

    def trust(
        self,
        key: PublicKey,
        /,
        *,
        name: str | None = None,
        namespaces: Iterable[str] = (),
        root: bool = False,
    ) -> str:
        """Accept a key's deposits and tags, in these namespaces or in all. Returns its id.

        Of a `root`, accept instead those of the keys that it has delegated to.
        """
        parsed = parse(key)
        if root:
            self._home.trust_root(parsed, name, one_or_more(namespaces))
        else:
            self._home.trust(parsed, name, one_or_more(namespaces))
        return parsed

    def distrust(self, key: str, /) -> str:
        """Take a key off the list, by its name or the first 8 or more digits of its id. Returns its id."""
        policy = self._home.policy()
        known = [(name, entry.key) for table in (policy.keys, policy.roots) for name, entry in table.items()]
        # A delegate is on no list, and is named by its whole id.
        chosen = KeyId(key) if policy.roots and re.fullmatch("[0-9a-f]{64}", key) else choose(key, known)
        self._home.distrust(chosen)
        return chosen

    def name_of(self, key: str, /) -> str | None:
        """Return what this machine calls the key with this id."""
        return self._home.policy().name_of(KeyId(key))

    def list(self) -> list[TrustedKey]:
        """List the keys that this machine trusts."""
        own = self._home.signing_key().id
        notices = self._home.notices()
        return [
            TrustedKey(name, e.key, e.namespaces, e.deposit, notices.status(e.key), e.key == own)
            for name, e in self._home.policy().keys.items()
        ] + [
            TrustedKey(name, e.key, e.namespaces, False, notices.status(e.key), e.key == own, root=True)
            for name, e in self._home.policy().roots.items()
        ]
