"""Letting builders sign for everybody who trusts one root key."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from kvgraft.base.digest import Digest
from kvgraft.connection.connection import Connection
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import attestation
from kvgraft.formats.attestation import Attestation, delegation_id
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import check_name
from kvgraft.operations.access.keys import PublicKey
from kvgraft.operations.access.signers import Signers

_LONGEST = timedelta(days=3650)
_MOST_AHEAD = timedelta(minutes=15)


@dataclass(frozen=True, slots=True)
class Delegation:
    """A root key's word that another key may sign in a namespace, for a time."""

    name: str
    key: str
    namespace: str
    root: str
    expires_at: datetime
    status: str
    """`active`, `expired` or `revoked`."""
    trusted: bool
    """Whether this machine trusts its root here."""


class Delegations:
    """`registry.delegations`: the builders that root keys vouch for in the namespace."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._home, self._namespace = connection, connection.home, connection.namespace

    def _described(self, found: Attestation[attestation.Delegation]) -> Delegation:
        claim, notices = found.claim, self._home.notices()
        ended = {delegation_id(found), claim.key} & notices.revoked or notices.status(
            found.signer
        ) != "active"
        status = "active" if self._connection.verifier.now(self._namespace) < claim.expires else "expired"
        if ended:
            status = "revoked"
        trusted = found.signer in self._home.policy().roots_in(self._namespace)
        expires_at = datetime.fromtimestamp(claim.expires, UTC)
        return Delegation(claim.name, claim.key, claim.namespace, found.signer, expires_at, status, trusted)

    def _require_clock_not_ahead(self) -> None:
        """A delegation that is signed by such a clock would last longer than was asked."""
        log = self._connection.verifier.log
        theirs = log.registry_now(self._namespace)
        if theirs and (ahead := timedelta(seconds=round(time.time() - theirs))) > _MOST_AHEAD:
            raise InvalidInput(
                f"this machine's clock is {ahead} ahead of the registry's: set the one that is wrong"
            )

    def add(
        self, key: PublicKey, /, name: str | None = None, *, lifetime: timedelta = timedelta(days=90)
    ) -> Delegation:
        """Sign one with this machine's key, and store it, as an admin. Do it again to renew or shorten it."""
        if not (isinstance(lifetime, timedelta) and timedelta(seconds=1) <= lifetime <= _LONGEST):
            raise InvalidInput("a delegation must last from a second to ten years")
        root, builder = self._home.signing_key(), KeyId(Signers(self._connection).find(key))
        self._connection.verifier.log.sync(self._namespace)
        if builder == root.id:
            raise InvalidInput(
                "a key cannot delegate to itself: sign with the root's, through KVGRAFT_SIGNING_KEY"
            )
        self._require_clock_not_ahead()
        earlier = [
            self._described(each)
            for each in self._connection.verifier.delegations.listed(self._namespace)
            if each.claim.key == builder
        ]
        claim = attestation.Delegation(
            key=builder,
            name=check_name(name or (earlier[0].name if earlier else builder.short), "key name"),
            namespace=self._namespace,
            expires=round(time.time() + lifetime.total_seconds()),
            nonce=secrets.token_hex(16),
        )
        signed = attestation.sign(root, Digest.of(bytes.fromhex(builder)), claim)
        made = self._described(signed)
        self._end_longer(made, [each for each in earlier if each.status == "active"])
        self._connection.catalog.signers.add_delegation(self._namespace, signed.envelope)
        return made

    def _end_longer(self, made: Delegation, active: Sequence[Delegation]) -> None:
        """Readers count the delegation that lasts longest, so a shorter one needs that one revoked."""
        if not any(each.root == made.root and each.expires_at > made.expires_at for each in active):
            return
        if any(each.root != made.root for each in active):
            raise InvalidInput(
                f"shortening the delegation to {made.name} would end another root's too: "
                f"run `kvgraft key undelegate {made.name}` first"
            )
        self.revoke(made.key)

    def revoke(self, key: PublicKey, /) -> list[Delegation]:
        """End a key's delegations here, as an admin. What it signed stops counting until it gets another."""
        connection, builder = self._connection, Signers(self._connection).find(key)
        held = [
            each
            for each in connection.verifier.delegations.listed(self._namespace)
            if each.claim.key == builder
        ]
        connection.catalog.signers.revoke_delegations(self._namespace, builder)
        connection.verifier.log.sync(self._namespace)
        if not {*map(delegation_id, held)} <= self._home.notices().revoked:
            raise IntegrityError(
                "the registry says that it is revoked, but its log does not: run `kvgraft audit`"
            )
        return list(map(self._described, held))

    def list(self) -> list[Delegation]:
        """For each root and key, the one that lasts longest."""
        self._connection.verifier.log.sync(self._namespace)
        found = map(self._described, self._connection.verifier.delegations.listed(self._namespace))
        return sorted(found, key=lambda each: each.name)
