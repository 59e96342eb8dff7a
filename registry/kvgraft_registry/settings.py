"""What an operator can tune. Limits that belong to the format are in `kvgraft.limits`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Settings:
    lease_seconds: float = 600
    """An upload session that is silent for this long loses its hold on its chunks."""
