"""What changes trust on a registry's word, or in it: adopting its signers, and ending a key."""

from collections.abc import Iterable

from kvgraft.connection.connection import Connection
from kvgraft.errors import IntegrityError
from kvgraft.formats.keys import KeyId, end_request
from kvgraft.v1 import registry_pb2 as pb


def signers(connection: Connection) -> pb.ListSignersResponse:
    request = pb.ListSignersRequest(namespace=connection.namespace)
    return connection.service.call(request, pb.ListSignersResponse)


def pin(connection: Connection, log_key: KeyId, new: Iterable[pb.Signer]) -> None:
    """Trust the keys that the user was shown."""
    if connection.log.sync(connection.namespace)[0] != log_key:
        connection.log.reset()
        raise IntegrityError("the registry changed its log key after showing it")
    for signer in new:
        connection.home.trust_also(KeyId(signer.key), signer.name, connection.namespace)


def end(connection: Connection, key: KeyId, *, revoke: bool) -> str:
    """Retire or revoke a key, and return its status once the log shows it."""
    request = pb.EndKeyRequest(key=key, revoke=revoke)
    if held := connection.home.private_key(key):
        origin = connection.log.offered(connection.namespace)[1].origin
        request.proof = held.sign(end_request(origin, revoke=revoke))
    status = connection.service.call(request, pb.EndKeyResponse).status
    connection.log.sync(connection.namespace)
    if connection.home.notices().status(key) not in (status, "revoked"):
        connection.home.record_notices(revoked=[key] * revoke)
        raise IntegrityError(
            f"the registry says that {key.short} is {status}, but its log does not: run `kvgraft audit`"
        )
    return status
