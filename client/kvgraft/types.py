"""What the SDK's operations return, for type annotations."""

from kvgraft.operations.doctor import Check
from kvgraft.operations.history import Log, LogCheckpoint, LogEntry, Read
from kvgraft.operations.keys import OwnKey, TrustedKey
from kvgraft.operations.namespaces import Namespaces, Quotas, Usage
from kvgraft.operations.provenance import LogProof, Provenance, Signature
from kvgraft.operations.signers import Signer, SignerList, Signers
from kvgraft.operations.tokens import Token

__all__ = [
    "Check",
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
]
