"""The keys that may sign in a namespace, their delegations, and the end of a key."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvgraft.catalog.group import CallGroup
from kvgraft.v1 import registry_pb2 as pb


@dataclass(frozen=True, slots=True)
class RegisteredSigner:
    """A key that a namespace's admin has let sign there."""

    key: str
    name: str
    status: str
    """`active`, `retired` or `revoked`."""


@dataclass(frozen=True, slots=True)
class Roster:
    """Who may sign in a namespace."""

    signers: Sequence[RegisteredSigner]
    delegates: Sequence[str]
    is_restricted: bool
    """False until the first signer is registered. Until then, any key may sign."""


class SignerCalls(CallGroup):
    """`catalog.signers`."""

    def roster(self, namespace: str, *, fail_fast: bool = False) -> Roster:
        request = pb.ListSignersRequest(namespace=namespace)
        reply = self._service.call(request, pb.ListSignersResponse, fail_fast=fail_fast)
        signers = [RegisteredSigner(each.key, each.name, each.status) for each in reply.signers]
        return Roster(signers, tuple(reply.delegates), reply.restricted)

    def register(self, namespace: str, key: str, name: str) -> None:
        self._service.call(pb.SetSignerRequest(namespace=namespace, key=key, name=name), pb.SetSignerResponse)

    def unregister(self, namespace: str, key: str, *, mirrored_name: str | None = None) -> None:
        """Stop a key from signing. With a `mirrored_name`, the key need not have been a signer here."""
        request = pb.SetSignerRequest(
            namespace=namespace, key=key, name=mirrored_name, remove=True, mirrored=mirrored_name is not None
        )
        self._service.call(request, pb.SetSignerResponse)

    def end_key(self, key: str, *, revoke: bool, proof: bytes = b"") -> str:
        """Retire or revoke a key, and return its status. A `proof` by the key itself needs no admin."""
        request = pb.EndKeyRequest(key=key, revoke=revoke, proof=proof)
        return self._service.call(request, pb.EndKeyResponse).status

    def delegations(self, namespace: str, *, fail_fast: bool = False) -> Sequence[bytes]:
        """Return the envelopes of a namespace's delegations."""
        request = pb.ListDelegationsRequest(namespace=namespace)
        return self._service.call(request, pb.ListDelegationsResponse, fail_fast=fail_fast).attestations[:]

    def add_delegation(self, namespace: str, envelope: bytes) -> None:
        request = pb.AddDelegationRequest(namespace=namespace, attestation=envelope)
        self._service.call(request, pb.AddDelegationResponse)

    def revoke_delegations(self, namespace: str, key: str) -> None:
        request = pb.RevokeDelegationRequest(namespace=namespace, key=key)
        self._service.call(request, pb.RevokeDelegationResponse)
