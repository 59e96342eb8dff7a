"""Checks of the arguments that a worker's public methods share."""

import kvgraft
from kvgraft.errors import InvalidInput


def require_functions(**given: object) -> None:
    """Refuse any of these arguments that is neither a function nor None."""
    for name, value in given.items():
        if value is not None and not callable(value):
            raise InvalidInput(f"{name} must be a function, not a {type(value).__name__}")


def connected(registry: kvgraft.Registry | None) -> kvgraft.Registry:
    """The given registry, or else the default one."""
    if registry is not None and not isinstance(registry, kvgraft.Registry):
        raise InvalidInput(f"registry must come from kvgraft.connect(), and is a {type(registry).__name__}")
    return registry or kvgraft.connect()
