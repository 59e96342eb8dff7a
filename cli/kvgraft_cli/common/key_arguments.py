"""Keys, as people give them on a command line."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

import kvgraft
from kvgraft.base import text

Key = Annotated[
    str, Argument(metavar="KEY", help="A key's name, its id, or the first 8 or more digits of that.")
]


def from_standard_input() -> str:
    return text.decode(text.read_stream(sys.stdin.buffer, "standard input"), "standard input").strip()


def find(registry: kvgraft.Registry, given: str) -> str:
    """Return the id of the key that an argument stands for. A known name comes before a file of that name."""
    if given == "-":
        return registry.signers.find(from_standard_input())
    is_file = os.path.isfile(given) and given not in [key.name for key in registry.keys.list()]  # noqa: PTH113
    return registry.signers.find(Path(given) if is_file else given)
