"""Why a prompt was computed."""

from typing import Literal, Self, TypeAlias

from kvgraft.errors import FingerprintMismatch, IntegrityError, KvgraftError, StorageError, TrustError
from kvgraft.transfer.source import DeadlinePassed

MissKind: TypeAlias = Literal[
    "nothing stored", "another fingerprint", "untrusted", "damaged", "no registry", "deadline", "fresh"
]


class MissReason(str):
    """Why state was computed and not grafted: a sentence that starts with its `kind`."""

    kind: MissKind

    def __new__(cls, kind: MissKind, detail: str) -> Self:
        reason = super().__new__(cls, f"{kind}: {detail}")
        reason.kind = kind
        return reason

    def __getnewargs__(self) -> tuple[MissKind, str]:  # type: ignore[override]
        return self.kind, self[len(self.kind) + 2 :]

    @classmethod
    def of(cls, error: KvgraftError) -> Self:
        if isinstance(error, DeadlinePassed):
            return cls("deadline", str(error))
        if isinstance(error, FingerprintMismatch):
            return cls("another fingerprint", str(error))
        if isinstance(error, IntegrityError | StorageError):
            return cls("untrusted" if isinstance(error, TrustError) else "damaged", str(error))
        return cls("no registry", str(error))
