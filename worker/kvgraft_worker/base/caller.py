"""On whose behalf a prompt runs. What one caller has sent must not show in what another is told."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from kvgraft.base.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.formats import turn

FIELDS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")
"""The fields of a request that say who sent it."""

# One person may use many cache keys, such as one for each chat.
_NAMING_A_PERSON = ("user", "safety_identifier")


def _digest(value: object) -> Digest:
    return Digest.of(json.dumps(value, sort_keys=True, default=str).encode())


@dataclass(frozen=True, slots=True)
class HashedCaller:
    """The sender of a request, as hashes. Requests that name nobody are all one caller, `NOBODY`."""

    identity: Digest | None = None
    """A hash of all the identifying fields that the request has, together."""
    person: frozenset[Digest] = frozenset()
    """A hash of each name that it gives a person. Callers that share one may be the same person."""
    is_salted: bool = False
    """Whether it has a `cache_salt`, which asks that nothing of it is shared."""
    names: frozenset[Digest] = frozenset()
    """A hash of each field's value. An admin can erase its conversations by any of them."""

    @classmethod
    def of_request(cls, fields: Mapping[str, object]) -> Self:
        """The caller that an OpenAI request's fields name. One that is null or empty names nobody."""
        given = {name: fields[name] for name in FIELDS if fields.get(name) not in (None, "")}
        return cls(
            identity=_digest(given) if given else None,
            person=frozenset(_digest(str(given[name])) for name in _NAMING_A_PERSON if name in given),
            is_salted="cache_salt" in given,
            names=frozenset(turn.name_digest(str(value)) for value in given.values()),
        )

    @classmethod
    def named(cls, name: str) -> Self:
        """The caller of a request whose `user` is `name`."""
        if not isinstance(name, str) or not name:
            raise InvalidInput(
                f"caller must be a name that is not empty, such as a user's id, not {name!r:.60}"
            )
        return cls.of_request({"user": name})


NOBODY = HashedCaller()
