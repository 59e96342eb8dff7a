import secrets

import pytest

import kvgraft
from tests.support import servers


@pytest.fixture(scope="session")
def grpc_sqlite(tmp_path_factory):
    with servers.Replica(tmp_path_factory.mktemp("replica")) as replica:
        yield replica


@pytest.fixture(scope="session")
def grpc_postgres(tmp_path_factory, postgres, minio):
    flags = ["--database", postgres.new_database(), *servers.on_s3(minio), "--connections", "3"]
    with servers.Replica(tmp_path_factory.mktemp("replica"), *flags) as replica:
        yield replica


@pytest.fixture
def calls():
    """How many calls a replica has answered, of all methods or of one."""
    return lambda replica, method="": sum(
        count for name, count in servers.scrape(replica).items() if name.startswith(f"calls_total {method}")
    )


@pytest.fixture(params=["embedded", "grpc_sqlite", "grpc_postgres"])
def any_registry(request):
    """Each deployment. The shared ones outlive a test, so it is admin of two namespaces of its own."""
    namespace, address, token = f"test-{secrets.token_hex(4)}", None, None
    if request.param != "embedded":
        replica = request.getfixturevalue(request.param)
        address, token = replica.address, replica.token({namespace: "admin", f"{namespace}-other": "admin"})
    with kvgraft.connect(address, token=token, namespace=namespace) as registry:
        yield registry
