"""What the SDK's operations return, for type annotations."""

from kvgraft.operations.doctor import Check
from kvgraft.operations.history import Log, LogCheckpoint, LogEntry, Read
from kvgraft.operations.keys import OwnKey, TrustedKey
from kvgraft.operations.namespaces import Learning, Namespaces, Quotas, Usage
from kvgraft.operations.provenance import LogProof, Provenance, Signature
from kvgraft.operations.signers import Signer, SignerList, Signers
from kvgraft.operations.tokens import Token
from kvgraft.operations.wanted import WantedPrefix, WantedPrefixes

__all__ = [
    "Check",
    "Learning",
    "Log",
    "LogCheckpoint",
    "LogEntry",
    "LogProof",
    "Namespaces",
    "OwnKey",
    "Provenance",
    "Quotas",
    "Read",
    "Signature",
    "Signer",
    "SignerList",
    "Signers",
    "Token",
    "TrustedKey",
    "Usage",
    "WantedPrefix",
    "WantedPrefixes",
]
