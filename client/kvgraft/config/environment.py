"""Every environment variable that the client reads. Each is read when it is needed, and empty means unset."""

import os
from datetime import timedelta

from kvgraft.base import units
from kvgraft.errors import InvalidInput


def home() -> str:
    return os.environ.get("KVGRAFT_HOME") or "~/.kvgraft"


def names_home() -> bool:
    return bool(os.environ.get("KVGRAFT_HOME"))


def signing_key() -> str:
    return os.environ.get("KVGRAFT_SIGNING_KEY", "")


def registry() -> str:
    return os.environ.get("KVGRAFT_REGISTRY", "")


def token() -> str:
    return os.environ.get("KVGRAFT_TOKEN", "")


def token_file() -> str:
    return os.environ.get("KVGRAFT_TOKEN_FILE", "")


def namespace() -> str:
    return os.environ.get("KVGRAFT_NAMESPACE", "")


def ca_cert() -> str:
    return os.environ.get("KVGRAFT_CA_CERT", "")


def bucket_ca_cert() -> str | None:
    return os.environ.get("AWS_CA_BUNDLE") or None


def temporary_folder() -> str:
    return os.environ.get("TMPDIR") or "/tmp"


def retry_for() -> timedelta:
    return units.duration(os.environ.get("KVGRAFT_RETRY_FOR") or "30s", "KVGRAFT_RETRY_FOR")


def _is_on(name: str) -> bool:
    given = os.environ.get(name) or "on"
    if given not in ("on", "off"):
        raise InvalidInput(f"{name} is on or off, not {given!r:.40}")
    return given == "on"


def watches() -> bool:
    return _is_on("KVGRAFT_WATCH")


def reports_stats() -> bool:
    return _is_on("KVGRAFT_STATS")


def cache_size() -> int | None:
    return units.size_in(os.environ, "KVGRAFT_CACHE_SIZE")
