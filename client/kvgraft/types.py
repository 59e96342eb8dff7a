"""What the SDK's operations return, for type annotations."""

from kvgraft.operations.doctor import Check
from kvgraft.operations.history import Log, LogCheckpoint, LogEntry, Read
from kvgraft.operations.keys import OwnKey, TrustedKey
from kvgraft.operations.managing import Removal
from kvgraft.operations.mirroring import Mirrored
from kvgraft.operations.namespaces import Learning, Namespaces, Quotas, Usage
from kvgraft.operations.provenance import LogProof, Provenance, Signature
from kvgraft.operations.signers import Signer, SignerList, Signers
from kvgraft.operations.stats import Stats
from kvgraft.operations.tokens import Token
from kvgraft.operations.wanted import WantedPrefix, WantedPrefixes

__all__ = [
    "Check",
    "Learning",
    "Log",
    "LogCheckpoint",
    "LogEntry",
    "LogProof",
    "Mirrored",
    "Namespaces",
    "OwnKey",
    "Provenance",
    "Quotas",
    "Read",
    "Removal",
    "Signature",
    "Signer",
    "SignerList",
    "Signers",
    "Stats",
    "Token",
    "TrustedKey",
    "Usage",
    "WantedPrefix",
    "WantedPrefixes",
]
