"""The trust policy: the file `trust.toml`, as a value. See docs/security.md."""

from datetime import timedelta
from typing import Annotated, Self

from msgspec import Meta

from kvgraft.base import canonical, limits, units
from kvgraft.base.canonical import Record
from kvgraft.base.text import parse_toml
from kvgraft.errors import InvalidInput
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import check_name

FORMAT = 1
EVERY_NAMESPACE = "*"

TEMPLATE = f"""\
# Whose state this machine grafts. A running process picks up changes to this file.
format = {FORMAT}

# How many keys other than the depositor's must have replayed an artifact.
# To ask more in one namespace, add a table such as [namespaces.prod] with its own `replays`.
replays = 0

# Refuse to graft after this long without reading the registry's log, where revocations are.
# max_checkpoint_age = "7d"

# Each key counts in its `namespaces`. With `deposit = false`, it may only replay and dispute.
"""

_Replays = Annotated[int, Meta(ge=0, le=limits.ATTESTATIONS)]


class PolicyKey(Record, frozen=True):
    """A listed key, and where it counts. Without `deposit`, it may only replay and dispute."""

    key: KeyId
    namespaces: tuple[str, ...] = (EVERY_NAMESPACE,)
    deposit: bool = True


class Root(Record, frozen=True):
    """A key whose delegations count, and where."""

    key: KeyId
    namespaces: tuple[str, ...] = (EVERY_NAMESPACE,)


def _applies_in(entry: PolicyKey | Root, namespace: str) -> bool:
    return namespace in entry.namespaces or EVERY_NAMESPACE in entry.namespaces


class NamespaceRules(Record, frozen=True):
    """What one namespace asks, in place of the policy's default."""

    replays: _Replays


class Policy(Record, frozen=True):
    """The keys that a machine trusts, by the names that its user gave them, and what it asks of them."""

    format: int = FORMAT
    replays: _Replays = 0
    max_checkpoint_age: str | None = None
    namespaces: dict[str, NamespaceRules] = {}  # noqa: RUF012
    keys: dict[str, PolicyKey] = {}  # noqa: RUF012
    roots: dict[str, Root] = {}  # noqa: RUF012
    """Keys whose delegations count. Their own deposits do not, unless they are in `keys` too."""

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        """Read and check a policy. Errors call it `source`."""
        table = parse_toml(text, source)
        if type(table.get("format")) is int:
            canonical.require_format(table["format"], FORMAT, source)
        if isinstance(table.get("keys"), dict):
            for name, entry in table["keys"].items():  # One by one, so that an error names the key.
                canonical.convert(entry, PolicyKey, f"in {source}, the key {name}")
        policy = canonical.convert(table, cls, source)
        limits.require_at_most(limits.TRUSTED_KEYS, len(policy.keys), f"keys in {source}")
        try:
            _check(policy)
        except InvalidInput as error:
            raise InvalidInput(f"in {source}, {error}") from None
        return policy

    def longest_offline(self) -> timedelta | None:
        """Return `max_checkpoint_age`, parsed."""
        age = self.max_checkpoint_age
        return None if age is None else units.duration(age, "max_checkpoint_age")

    def replays_in(self, namespace: str) -> int:
        return self.namespaces[namespace].replays if namespace in self.namespaces else self.replays

    def name_of(self, key: KeyId) -> str | None:
        return next((name for name, entry in self.keys.items() if entry.key == key), None)

    def describe(self, key: KeyId) -> str:
        """Name a key for a message."""
        name = self.name_of(key)
        return f"{name} ({key.short})" if name and name != key.short else key.short

    def _entries(self, namespace: str) -> list[PolicyKey]:
        return [entry for entry in self.keys.values() if _applies_in(entry, namespace)]

    def roots_in(self, namespace: str) -> set[KeyId]:
        return {root.key for root in self.roots.values() if _applies_in(root, namespace)}

    def depositors(self, namespace: str) -> set[KeyId]:
        """Return the keys whose deposits and tags count."""
        return {entry.key for entry in self._entries(namespace) if entry.deposit}

    def witnesses(self, namespace: str) -> set[KeyId]:
        """Return the keys whose replays and disputes count."""
        return {entry.key for entry in self._entries(namespace)}


def _check(policy: Policy) -> None:
    """Raise if a well-formed policy would not do what its author meant."""
    entries: list[PolicyKey | Root] = [*policy.keys.values(), *policy.roots.values()]
    scopes = {name for entry in entries for name in entry.namespaces} - {EVERY_NAMESPACE}
    # A rule for a namespace that cannot exist would silently never apply.
    for namespace in (*policy.namespaces, *scopes):
        check_name(namespace, "namespace")
    policy.longest_offline()
    for name, entry in policy.keys.items():
        if policy.name_of(entry.key) != name:
            raise InvalidInput(f"{name} and {policy.name_of(entry.key)} are the same key: keep one")
