"""What an operator can tune. Limits that belong to the format are in `kvgraft.limits`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Settings:
    lease_seconds: float = 600
    """An upload session that is silent for this long loses its hold on its chunks."""
    url_seconds: int = 300
    """How long a presigned URL lasts."""
    connections: int = 10
    """To the database, from one replica. Further calls wait for one."""
    threads: int = 48
    """Calls that one replica works on at once. Further calls wait."""
    calls_per_second: float = 5000
    """For one token, or one address without a token, on one replica."""
    reads_seconds: float = 90 * 86_400
    """How long it is remembered who pulled or grafted an artifact."""
    authenticate: bool = True
    drain_seconds: float = 0
    """How long a stopping replica still takes calls, while load balancers learn that it is not ready."""
    stop_seconds: float = 25
    """How long a stopping replica lets calls finish."""
