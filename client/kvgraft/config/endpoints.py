"""Which registry to use, and with what token: from arguments, the environment or `kvgraft login`."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path

from kvgraft.base import canonical, files, text, units
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput, KvgraftError
from kvgraft.formats.reference import DEFAULT_NAMESPACE, check_name
from kvgraft.rpc.service import Service

DEFAULT_PORT = 7443

_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)(?::([0-9]{1,5}))?")
_TOKEN = re.compile(r"[!-~]{0,500}")


def split_host(given: str) -> tuple[str, int]:
    found = _HOST.fullmatch(given)
    if not found or int(found[2] or 0) > 65_535:
        # Not quoted: what is wrong with it may be a password.
        raise InvalidInput("an address must be host:port, with no user, password or path")
    return found[1].lower(), int(found[2] or DEFAULT_PORT)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def normalise(address: str | os.PathLike[str]) -> str:
    """One spelling for each registry: an absolute folder, or a URL with its ports."""
    scheme, separator, hosts = str(address).strip().partition("://")
    if not separator:
        if isinstance(address, str) and (found := _HOST.fullmatch(address)) and found[2]:
            raise InvalidInput(
                f"the registry {address} needs a scheme: grpcs://{address}, or grpc:// without TLS"
            )
        return str(files.expanded(address).resolve())
    if scheme not in ("grpc", "grpcs"):
        raise InvalidInput(
            f"a registry is a folder, grpc://host:port or grpcs://host:port, not {scheme:.20}://"
        )
    replicas = map(split_host, hosts.removesuffix("/").split(","))
    return f"{scheme}://" + ",".join(f"{host}:{port}" for host, port in replicas)


class Login(canonical.Record, frozen=True):
    token: str = ""
    namespace: str = ""
    ca_cert: str = ""
    """PEM text."""


class Logins(canonical.Record, frozen=True):
    format: int = 1
    current: str = ""
    registries: dict[str, Login] = {}  # noqa: RUF012


def logins(home: Home) -> Logins:
    path = home.path / "logins.json"
    data = files.read(path)
    return canonical.decode_versioned(data, Logins, str(path)) if data else Logins()


def remember(home: Home, address: str, login: Login | None) -> None:
    """Make a registry the current one or, with no login, forget it."""
    with home.locked():
        known = logins(home)
        registries = {other: kept for other, kept in known.registries.items() if other != address}
        if login:
            updated = Logins(1, address, registries | {address: login})
        else:
            updated = Logins(1, "" if known.current == address else known.current, registries)
        files.write(home.path / "logins.json", canonical.encode(updated))


@dataclass(frozen=True, slots=True)
class Endpoint:
    address: str
    namespace: str
    token: str = field(repr=False)
    ca_cert: str = field(repr=False)

    def open(self) -> Service:
        if "://" in self.address:
            from kvgraft.rpc.grpc_service import GrpcService

            patience = units.duration(os.environ.get("KVGRAFT_RETRY_FOR") or "30s", "KVGRAFT_RETRY_FOR")
            return GrpcService(self.address, self.token, self.ca_cert, patience.total_seconds())
        for entry in entry_points(group="kvgraft.services", name="embedded"):
            service: Service = entry.load()(Path(self.address))
            return service
        raise KvgraftError(
            "the embedded registry is missing: install kvgraft, rather than copying its folders"
        )


def default_address(home: Home) -> str:
    return normalise(os.environ.get("KVGRAFT_REGISTRY") or logins(home).current or home.path / "registry")


def choose(
    home: Home,
    address: str | os.PathLike[str] | None,
    token: str | None,
    namespace: str | None,
    ca_cert: str | os.PathLike[str] | None,
) -> Endpoint:
    """A `token` of "" passes over the environment's, which may be meant for another registry."""
    address = normalise(address) if address else default_address(home)
    login = logins(home).registries.get(address, Login())
    token = (os.environ.get("KVGRAFT_TOKEN", "") if token is None else token).strip() or login.token
    if not _TOKEN.fullmatch(token):
        raise InvalidInput("the token has characters that no token has: copy it again")
    namespace = namespace or os.environ.get("KVGRAFT_NAMESPACE") or login.namespace or DEFAULT_NAMESPACE
    ca_cert = ca_cert or os.environ.get("KVGRAFT_CA_CERT")
    authority = text.decode(text.read_file(Path(ca_cert)), str(ca_cert)) if ca_cert else login.ca_cert
    if ca_cert and "-----BEGIN CERTIFICATE-----" not in authority:
        raise InvalidInput(f"{ca_cert} is not a PEM certificate")
    return Endpoint(address, check_name(namespace, "namespace"), token, authority)
