"""The decision to graft: a policy and the notices heard, applied to an artifact. It does no I/O."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, Protocol, TypeAlias, TypeVar

from kvgraft.base.digest import Digest
from kvgraft.errors import TrustError
from kvgraft.formats.attestation import (
    Attestation,
    Claim,
    Delegation,
    Deposit,
    Dispute,
    Replay,
    Tag,
    Verification,
    delegation_id,
)
from kvgraft.formats.keys import KeyId
from kvgraft.formats.manifest import StateManifest
from kvgraft.trust.notices import Disputed, Notices
from kvgraft.trust.policy import Policy

Logged: TypeAlias = Callable[[Attestation[Claim]], Iterable[tuple[KeyId, int]]]
"""The logs, by key, that are proven to hold an attestation, and at what index. Asked only of retired keys."""

C = TypeVar("C", bound=Claim)


class Signed(Protocol):
    """What a decision reads of an artifact."""

    @property
    def digest(self) -> Digest: ...

    @property
    def kind(self) -> str: ...

    @property
    def state(self) -> StateManifest: ...

    def claims(self, kind: type[C]) -> list[Attestation[C]]: ...


@dataclass(frozen=True, slots=True)
class Standing:
    """Whether an artifact would be grafted, and why not."""

    status: Literal["trusted", "disputed", "refused", "damaged"]
    reason: str = ""
    deposit: Attestation[Deposit] | None = None
    """The deposit on which it is trusted."""


@dataclass(frozen=True, slots=True)
class DelegationEnd:
    """Why a delegation no longer counts."""

    why: str
    ended_key: KeyId | None = None
    """The key, or the delegation's id, whose notice ended it. None if it expired."""


def end_of(found: Attestation[Delegation], notices: Notices, now: float) -> DelegationEnd | None:
    if delegation_id(found) in notices.revoked:
        return DelegationEnd("was revoked", delegation_id(found))
    if found.claim.expires <= now:
        return DelegationEnd(
            f"expired at {datetime.fromtimestamp(found.claim.expires, UTC):%Y-%m-%d %H:%M} UTC"
        )
    status = notices.status(found.signer)
    return None if status == "active" else DelegationEnd(f"is from a root that is {status}", found.signer)


def disputes_of(artifact: Signed, disputes: Iterable[Disputed]) -> list[Disputed]:
    """Those that name this artifact, or bytes that it shares with the one that they name."""

    def reaches(dispute: Disputed) -> bool:
        if dispute.artifact == artifact.digest:
            return True
        steps = artifact.state.steps if artifact.kind == "state" else ()
        if dispute.step >= len(steps) or steps[dispute.step].key != dispute.key or not dispute.chunks:
            return False
        parts = steps[dispute.step].parts
        return dispute.part < len(parts) and tuple(c.digest for c in parts[dispute.part]) == dispute.chunks

    found = {*disputes, *map(Disputed.of, artifact.claims(Dispute))}
    return sorted(filter(reaches, found), key=lambda dispute: (dispute.step, dispute.signer))


@dataclass(frozen=True)
class Trust:
    policy: Policy
    notices: Notices
    namespace: str
    logged: Logged
    damage: str = ""
    """Why the notices may be incomplete. Then any key but this machine's `own` might be a revoked one."""
    own: KeyId | None = None
    delegations: Sequence[Attestation[Delegation]] = ()
    """With valid signatures, and for keys that this machine has not distrusted."""
    now: float = 0
    advises: bool = True
    """Whether a refusal ends with the commands that would mend it on this machine."""

    @cached_property
    def _from_roots(self) -> list[Attestation[Delegation]]:
        """A key that the policy lists here has just what the policy gives it."""
        roots, listed = self.policy.roots_in(self.namespace), self.policy.witnesses(self.namespace)
        return [
            found
            for found in self.delegations
            if found.signer in roots
            and found.claim.namespace == self.namespace
            and found.claim.key not in listed
        ]

    def _why_ended(self, found: Attestation[Delegation]) -> str:
        end = end_of(found, self.notices, self.now)
        return end.why if end else ""

    def _advice(self, text: str) -> str:
        return text if self.advises else ""

    @cached_property
    def _delegates(self) -> set[KeyId]:
        return {found.claim.key for found in self._from_roots if not self._why_ended(found)}

    def _counted(self, listed: set[KeyId]) -> set[KeyId]:
        listed = (listed | self._delegates) - self.notices.revoked
        return listed & {self.own} if self.damage else listed

    @property
    def depositors(self) -> set[KeyId]:
        return self._counted(self.policy.depositors(self.namespace))

    @property
    def replayers(self) -> set[KeyId]:
        return self._counted(self.policy.witnesses(self.namespace))

    @property
    def replays(self) -> int:
        return self.policy.replays_in(self.namespace)

    def _in_force(self, found: Attestation[Claim]) -> bool:
        if found.signer in self.notices.revoked:
            return False
        ends = [retirement for retirement in self.notices.retired if retirement.key == found.signer]
        return not ends or any(
            log == end.log_key and index < end.index for log, index in self.logged(found) for end in ends
        )

    def accepts(self, found: Attestation[Deposit | Tag | Verification]) -> bool:
        return found.signer in self.depositors and self._in_force(found)

    def check_undisputed(self, artifact: Signed) -> None:
        # A revoked key's disputes still count. Otherwise a registry could add trust, by revoking it.
        # So do those of a key whose delegation has ended.
        witnesses = self.policy.witnesses(self.namespace) | {found.claim.key for found in self._from_roots}
        for dispute in disputes_of(artifact, self.notices.disputes):
            if dispute.signer in witnesses:
                shared = (
                    ""
                    if dispute.artifact == artifact.digest
                    else f", which it shares with {dispute.artifact.short}"
                )
                key = self.policy.describe(dispute.signer)
                what = "other bytes" if dispute.chunks else "another result"
                stolen = ""
                if dispute.signer in self.notices.revoked:
                    stolen = f"; if a thief signed that, run `kvgraft key distrust {dispute.signer.short}`"
                raise TrustError(
                    f"{artifact.digest.short} is disputed: key {key} computed {what} at step {dispute.step}"
                    f"{shared}{self._advice(stolen)}"
                )

    def check(self, artifact: Signed) -> Attestation[Deposit]:
        """Return the deposit on which the artifact is trusted, or raise."""
        self.check_undisputed(artifact)
        deposits, name = artifact.claims(Deposit), artifact.digest.short
        if not deposits:
            raise TrustError(f"{name} has no deposit attestation")
        accepted = [deposit for deposit in deposits if self.accepts(deposit)]
        if not accepted:
            known = max(deposits, key=lambda deposit: self.policy.name_of(deposit.signer) is not None)
            raise TrustError(f"{name} was deposited by {self.refusal(known.signer)}")
        if not self.replays or artifact.kind != "state":
            return accepted[0]
        replayers = {
            r.signer for r in artifact.claims(Replay) if r.signer in self.replayers and self._in_force(r)
        }
        best = max(accepted, key=lambda deposit: len(replayers - {deposit.signer}))
        if (count := len(replayers - {best.signer})) < self.replays:
            own = " (a key's replay of its own deposit does not count)" if best.signer in replayers else ""
            advice = self._advice(": have a colleague run `kvgraft replay`")
            raise TrustError(
                f"{name} has {count} of the {self.replays} replays by other keys that the policy needs"
                f"{own}{advice}"
            )
        return best

    def standing(self, artifact: Signed) -> Standing:
        """What `check` says, as a value."""
        try:
            self.check_undisputed(artifact)
        except TrustError as error:
            return Standing("disputed", str(error))
        try:
            return Standing("trusted", deposit=self.check(artifact))
        except TrustError as error:
            return Standing("refused", str(error))

    def check_vouched(self, artifact: Signed, key: KeyId) -> None:
        """Raise unless `key` computed this artifact itself, and so may sign an extension of it."""
        self.check_undisputed(artifact)
        if key not in {found.signer for found in (*artifact.claims(Deposit), *artifact.claims(Replay))}:
            raise TrustError(f"{artifact.digest.short} was not computed by key {self.policy.describe(key)}")

    def check_tag(self, tag: Attestation[Tag]) -> None:
        if not self.accepts(tag):
            raise TrustError(f"{tag.claim.name}:{tag.claim.tag} was tagged by {self.refusal(tag.signer)}")

    def refusal(self, key: KeyId) -> str:
        """Names a key whose deposit does not count, and says why."""
        described, status = f"key {self.policy.describe(key)}", self.notices.status(key)
        if status == "revoked":
            advice = self._advice(f": see `kvgraft replay --signed-by {key.short} --adopt`")
            return f"{described}, which is revoked{advice}"
        if key not in self._delegates and (had := [d for d in self._from_roots if d.claim.key == key]):
            return f"key {had[0].claim.name} ({key.short}), whose delegation {self._why_ended(had[0])}"
        if self.policy.roots and not self.policy.name_of(key) and key not in self._delegates:
            return f"{described}, which no root that is trusted here has delegated to in {self.namespace}"
        if not self.policy.name_of(key) and key not in self._delegates:
            advice = self._advice(
                ": run `kvgraft key sync`, or `kvgraft key trust FILE` on its owner's `kvgraft key export`"
            )
            return f"{described}, which is not trusted here{advice}"
        if key not in self.policy.depositors(self.namespace) | self._delegates:
            return f"{described}, which the policy does not let deposit in the namespace {self.namespace}"
        if self.damage and key != self.own:
            return (
                f"{described}, which may be revoked: {self.damage}, and only the registry's log can mend that"
            )
        return f"{described}, which is retired, and no log shows that it signed this before then"
