"""Every environment variable that the commands read or set, apart from those that stand for a flag."""

import os
import sys
from typing import Literal

from kvgraft.base import units


def is_on(name: str) -> bool:
    return units.switch_in(os.environ, name, default=False)


def debug() -> bool:
    return is_on("KVGRAFT_DEBUG")


def copy_token(side: Literal["from", "to"]) -> str | None:
    return os.environ.get("KVGRAFT_FROM_TOKEN" if side == "from" else "KVGRAFT_TO_TOKEN")


def with_only_this_home(home: str) -> dict[str, str]:
    """Return the environment for a child process that must not touch the user's registry."""
    others = {name: value for name, value in os.environ.items() if not name.startswith("KVGRAFT_")}
    return others | {"KVGRAFT_HOME": home}


def quieten_grpc() -> None:
    """Turn off gRPC's own log, which would repeat our errors."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def quieten_model_libraries() -> None:
    """Turn off the model libraries' bars and advice, which would bury our one line."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
