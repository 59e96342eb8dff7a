"""Where a registry is: a folder, or hosts and ports."""

import ipaddress
import os
import re
import socket

from kvgraft.base import files
from kvgraft.errors import InvalidInput, KvgraftError

DEFAULT_PORT = 7443
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)(?::([0-9]{1,5}))?")


def split_host(given: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    found = _HOST.fullmatch(given)
    if not found or int(found[2] or 0) > 65_535:
        # Not quoted: what is wrong with it may be a password.
        raise InvalidInput("an address must be host:port, with no user, password or path")
    return found[1].lower(), int(found[2] or default_port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def bind(host: str, port: int) -> socket.socket:
    """Nobody can connect yet."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host.strip("[]"), port))
    except OSError as error:
        bound.close()
        raise KvgraftError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return bound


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
