"""Opening the service at an address. Only the transport that is needed is imported."""

from importlib import metadata
from pathlib import Path

from kvgraft.config import environment
from kvgraft.config.endpoints import Endpoint
from kvgraft.errors import KvgraftError
from kvgraft.rpc.service import Service


def open_service(endpoint: Endpoint) -> Service:
    if "://" not in endpoint.address:
        return open_embedded(Path(endpoint.address))
    from kvgraft.rpc.grpc_service import GrpcService

    patience = environment.retry_for().total_seconds()
    token = endpoint.changing_token or (lambda: endpoint.token)
    return GrpcService(endpoint.address, token, endpoint.ca_cert, patience)


def open_embedded(folder: Path, database: str | None = None) -> Service:
    """Through an entry point, since the client does not import the registry."""
    try:
        [entry] = metadata.distribution("kvgraft").entry_points.select(group="kvgraft.services")
    except metadata.PackageNotFoundError:
        raise KvgraftError(
            "the embedded registry is missing: install kvgraft, rather than copying its folders"
        ) from None
    service: Service = entry.load()(folder, database=database)
    return service
