"""The trust policy: whose state this machine accepts. Pure logic; `home` reads the file."""

import tomllib
from typing import Self

from kvgraft import canonical, limits
from kvgraft.artifact import Artifact
from kvgraft.attestation import Attestation, Deposit, Tag
from kvgraft.canonical import Record
from kvgraft.errors import InvalidInput, TrustError
from kvgraft.keys import KeyId

FORMAT = 1
EVERY_NAMESPACE = "*"

TEMPLATE = f"""\
# Whose state this machine grafts. A running process picks up changes to this file.
format = {FORMAT}
"""


class TrustedKey(Record, frozen=True):
    key: KeyId
    namespaces: tuple[str, ...] = (EVERY_NAMESPACE,)
    """Where its deposits and tags count."""


class Policy(Record, frozen=True):
    format: int = FORMAT
    keys: dict[str, TrustedKey] = {}  # noqa: RUF012

    @classmethod
    def parse(cls, text: str, source: str) -> Self:
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise InvalidInput(f"{source} is not valid TOML: {error}") from None
        canonical.require_format(table.get("format", FORMAT), FORMAT, source)
        policy = canonical.convert(table, cls, source)
        limits.require_at_most(limits.TRUSTED_KEYS, len(policy.keys), f"keys in {source}")
        return policy

    def name_of(self, key: KeyId) -> str | None:
        return next((name for name, entry in self.keys.items() if entry.key == key), None)

    def describe(self, key: KeyId) -> str:
        name = self.name_of(key)
        return f"{name} ({key.short})" if name else key.short

    def depositors(self, namespace: str) -> set[KeyId]:
        return {e.key for e in self.keys.values() if {namespace, EVERY_NAMESPACE} & {*e.namespaces}}

    def check(self, artifact: Artifact, namespace: str) -> Attestation[Deposit]:
        """Return the deposit on which the artifact is trusted, or raise."""
        deposits = artifact.claims(Deposit)
        allowed = self.depositors(namespace)
        for deposit in deposits:
            if deposit.signer in allowed:
                return deposit
        if not deposits:
            raise TrustError(f"{artifact.digest.short} has no deposit attestation")
        raise TrustError(
            f"{artifact.digest.short} was deposited by {self.refusal(deposits[0].signer, namespace)}"
        )

    def check_vouched(self, artifact: Artifact, key: KeyId) -> None:
        """Raise unless `key` computed this artifact itself, and so may sign an extension of it."""
        if key not in {deposit.signer for deposit in artifact.claims(Deposit)}:
            raise TrustError(f"{artifact.digest.short} was not computed by key {self.describe(key)}")

    def accepts_tag(self, tag: Attestation[Tag]) -> bool:
        return tag.signer in self.depositors(tag.claim.namespace)

    def check_tag(self, tag: Attestation[Tag]) -> None:
        claim = tag.claim
        if not self.accepts_tag(tag):
            raise TrustError(
                f"{claim.name}:{claim.tag} was tagged by {self.refusal(tag.signer, claim.namespace)}"
            )

    def refusal(self, key: KeyId, namespace: str) -> str:
        """Names a key whose deposits do not count, and says why."""
        if self.name_of(key):
            return f"key {self.describe(key)}, which is not trusted in the namespace {namespace}"
        return (
            f"key {key.short}, which is not trusted here: "
            "get its owner's `kvgraft key export`, and run `kvgraft key trust FILE`"
        )
