"""Choosing the registry that this machine uses from now on."""

import os
import warnings

from kvgraft.base import addresses
from kvgraft.config import endpoints, environment
from kvgraft.config.endpoints import Endpoint, Login
from kvgraft.config.home import Home
from kvgraft.connection.connection import Connection
from kvgraft.errors import InvalidInput, KvgraftWarning, NotFound
from kvgraft.operations.access.tokens import Tokens
from kvgraft.rpc.opening import open_service


def log_in(home: Home, endpoint: Endpoint, *, keep_namespace: bool) -> Connection:
    if "://" not in endpoint.address:
        raise InvalidInput("login takes a registry's URL, such as grpcs://host:port")
    service = open_service(endpoint)
    try:
        grants = Tokens(service).current().grants
        usable = keep_namespace or {"*", endpoint.namespace} & {*grants}
        connection = Connection(service, home, endpoint.namespace if usable else min(grants))
        endpoints.remember(
            home, endpoint.address, Login(endpoint.token, connection.namespace, endpoint.ca_cert)
        )
    except BaseException:
        service.close()
        raise
    for variable, theirs, ours in (
        ("KVGRAFT_REGISTRY", environment.registry(), endpoint.address),
        ("KVGRAFT_TOKEN", environment.token(), endpoint.token),
    ):
        if theirs not in ("", ours):
            warnings.warn(f"{variable} is set, and comes before this login", KvgraftWarning, stacklevel=3)
    return connection


def logout(address: str | None = None, *, home: str | os.PathLike[str] | None = None) -> str:
    """Forget the token of a registry, by default the current one. Returns its address."""
    own = Home(home)
    known = endpoints.logins(own)
    address = addresses.normalise(address) if address else known.current
    if address not in known.registries:
        raise NotFound(f"this machine is not logged in to {address or 'a registry'}")
    endpoints.remember(own, address, None)
    return address


def default_address(*, home: str | os.PathLike[str] | None = None) -> str:
    """The registry that `connect()` would open."""
    return endpoints.default_address(Home(home))
