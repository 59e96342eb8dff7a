"""The keys that may sign in a namespace, and the end of a key."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvgraft.connection.connection import Connection
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats.keys import KeyId, end_request
from kvgraft.operations.access import keys
from kvgraft.operations.access.keys import PublicKey


@dataclass(frozen=True, slots=True)
class Signer:
    """A key that is registered in a namespace."""

    name: str
    key: str
    status: str
    """`active`, `retired` or `revoked`."""
    trusted: bool
    """Whether this machine's policy lists it for the namespace."""
    distrusted: bool = False
    """Whether this machine has taken it off its list. Only `keys.trust` puts it back."""


@dataclass(frozen=True, slots=True)
class SignerList:
    """A namespace's keys, on the registry's word. Compare them with an admin's before you trust them."""

    signers: Sequence[Signer]
    log_key: str
    approval: str | None
    """If this machine may not deposit here: the command with which an admin allows it."""

    @property
    def new(self) -> Sequence[Signer]:
        """The signers that `trust` would add."""
        return [s for s in self.signers if not (s.trusted or s.distrusted or s.status == "revoked")]


class Signers:
    """`registry.signers`: the keys that may sign in the namespace. A `key` is anything that `find` takes."""

    def __init__(self, connection: Connection) -> None:
        self._calls = connection.catalog.signers
        self._log = connection.verifier.log
        self._delegations = connection.verifier.delegations
        self._home = connection.home
        self._namespace = connection.namespace

    def find(self, key: PublicKey, /) -> str:
        """Find a key's id by its name here or in the namespace, its first 8 digits, PEM text or `Path`."""
        if not isinstance(key, str) or "-----BEGIN" in key:
            return keys.parse(key)
        with suppress(InvalidInput):
            return KeyId(key)
        self._home.signing_key()  # So that `me` is a name.
        known = [(name, entry.key) for name, entry in self._home.policy().keys.items()]
        known += [(signer.name, KeyId(signer.key)) for signer in self._calls.roster(self._namespace).signers]
        delegations = self._delegations.listed(self._namespace)
        known += [(each.claim.name, each.claim.key) for each in delegations]
        return keys.choose(key, known + [("", revoked) for revoked in self._home.notices().revoked])

    def list(self) -> SignerList:
        """Return the namespace's signers, and the log's key."""
        roster = self._calls.roster(self._namespace)
        log_key = self._log.reader.offered(self._namespace).log_key
        own = self._home.signing_key().id
        trusted = self._home.policy().witnesses(self._namespace)
        approval = None
        allowed = {*roster.delegates, *(signer.key for signer in roster.signers)}
        if roster.is_restricted and own not in allowed:
            approval = f"kvgraft key register {own} --name NAME -n {self._namespace}"
        signers = [
            Signer(s.name, s.key, s.status, s.key in trusted, self._home.is_distrusted(KeyId(s.key)))
            for s in roster.signers
        ]
        return SignerList(signers, log_key, approval)

    def trust(self, shown: SignerList, /) -> None:
        """Trust the new signers of a list that you have checked, and pin its log key."""
        if not isinstance(shown, SignerList):
            raise InvalidInput("trust takes the whole result of `signers.list()`")
        if self._log.sync(self._namespace)[0] != shown.log_key:
            self._log.reset()
            raise IntegrityError("the registry changed its log key after showing it")
        for signer in shown.new:
            if not self._home.is_distrusted(KeyId(signer.key)):  # The list may be older than that.
                self._home.trust_also(KeyId(signer.key), signer.name, self._namespace)

    def register(self, key: PublicKey, /, name: str) -> str:
        """Let a key sign here, and return its id. From the first signer on, other keys are refused."""
        key_id = self.find(key)
        self._calls.register(self._namespace, key_id, name)
        return key_id

    def unregister(self, key: PublicKey, /) -> str:
        """Stop a key from signing here, and return its id. What it has signed stays trusted."""
        key_id = self.find(key)
        self._calls.unregister(self._namespace, key_id)
        return key_id

    def retire(self, key: PublicKey, /) -> str:
        """End an unused key in every namespace, and return its status. What it has signed stays good."""
        return self._end(KeyId(self.find(key)), revoke=False)

    def revoke(self, key: PublicKey, /) -> str:
        """End a leaked key for good, and return its status. Its deposits, tags and replays stop counting."""
        return self._end(KeyId(self.find(key)), revoke=True)

    def _end(self, key: KeyId, *, revoke: bool) -> str:
        """Ask the registry to end a key, and check that its log then says so."""
        proof = b""
        if held := self._home.private_key(key):
            origin = self._log.reader.offered(self._namespace).head.origin
            proof = held.sign(end_request(origin, revoke=revoke))
        status = self._calls.end_key(key, revoke=revoke, proof=proof)
        self._log.sync(self._namespace)
        if self._home.notices().status(key) not in (status, "revoked"):
            # This machine stops trusting a revoked key, whatever the log says.
            self._home.record_notices(revoked=[key] if revoke else [])
            raise IntegrityError(
                f"the registry says that {key.short} is {status}, but its log does not: run `kvgraft audit`"
            )
        return status
