"""kvgraft's client: connect to a registry, and move, check and manage artifacts without a model.

Only the names in `__all__` are public. To deposit and graft, see `kvgraft_worker.Worker`.
"""

from kvgraft.connection.lookup import MissReason
from kvgraft.errors import (
    Conflict,
    Denied,
    FingerprintMismatch,
    IntegrityError,
    InvalidInput,
    KvgraftError,
    KvgraftWarning,
    LimitExceeded,
    NotFound,
    QuotaExceeded,
    StorageError,
    TrustError,
    Unreachable,
    UnsupportedModel,
)
from kvgraft.formats.artifact import Artifact
from kvgraft.formats.fingerprint import Fingerprint
from kvgraft.operations.audit import AuditReport, Finding
from kvgraft.registry import ArtifactSummary, Collected, Registry, connect

__all__ = [
    "Artifact",
    "ArtifactSummary",
    "AuditReport",
    "Collected",
    "Conflict",
    "Denied",
    "Finding",
    "Fingerprint",
    "FingerprintMismatch",
    "IntegrityError",
    "InvalidInput",
    "KvgraftError",
    "KvgraftWarning",
    "LimitExceeded",
    "MissReason",
    "NotFound",
    "QuotaExceeded",
    "Registry",
    "StorageError",
    "TrustError",
    "Unreachable",
    "UnsupportedModel",
    "connect",
]
