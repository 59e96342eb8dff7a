"""The commands `inspect` and `verify`."""

from collections.abc import Iterator
from typing import Any

import kvgraft
from kvgraft.base import canonical, units
from kvgraft.config.home import Home
from kvgraft.connection import log_follower
from kvgraft.errors import TrustError
from kvgraft.formats import fingerprint
from kvgraft.formats.attestation import Deposit, Dispute, Replay, Verification
from kvgraft.operations import verification
from kvgraft.transfer.source import ArtifactWithSource
from kvgraft.trust.policy import Policy
from kvgraft_cli.artifacts.manage import brief, several
from kvgraft_cli.common import options, output

_MOST_SOURCES = 20


def _signed(artifact: kvgraft.Artifact, policy: Policy) -> list[dict[str, Any]]:
    return [
        {
            "kind": a.claim.kind,
            "key": a.signer,
            "key_name": policy.name_of(a.signer),
            **canonical.plain(a.claim),
        }
        for a in artifact.attestations
    ]


def _history(artifact: kvgraft.Artifact, policy: Policy) -> Iterator[tuple[str, str]]:
    for deposit in artifact.claims(Deposit):
        yield "deposited", f"{deposit.claim.time} by {policy.describe(deposit.signer)}"
        for source in deposit.claim.sources[:_MOST_SOURCES]:
            yield "  from", f"{source.name}  {source.digest}"
        if len(deposit.claim.sources) > _MOST_SOURCES:
            yield "", f"and {len(deposit.claim.sources) - _MOST_SOURCES:,} more files: see --json"
    for replay in artifact.claims(Replay):
        yield "replayed", f"{replay.claim.time} by {policy.describe(replay.signer)}"
    for passed in artifact.claims(Verification):
        yield (
            "verified",
            f"{passed.claim.time} by {policy.describe(passed.signer)}, program {passed.claim.program.short}",
        )
    for dispute in artifact.claims(Dispute):
        where = f"at step {dispute.claim.step}, in {dispute.claim.tensor}"
        yield "disputed", f"{dispute.claim.time} by {policy.describe(dispute.signer)}, {where}"


def _how_to_match(artifact: kvgraft.Artifact) -> str:
    deposits = artifact.claims(Deposit)
    claim = deposits[0].claim if deposits else Deposit()
    named = {"model": claim.model, "revision": claim.revision}
    settings = {name: value for name, value in named.items() if value}
    return fingerprint.flags(settings | claim.settings | artifact.fingerprint.settings())


def _inspected(registry: kvgraft.Registry, resolved: ArtifactWithSource) -> tuple[dict[str, Any], str]:
    artifact, policy = resolved.artifact, registry._connection.home.policy()
    try:
        registry._connection.check(resolved)
        refusal = None
    except TrustError as error:
        refusal = str(error)
    facts = brief(artifact) | {
        "kind": artifact.kind,
        "chunks": len(artifact.chunks),
        "trusted": refusal is None,
        "refusal": refusal,
        "attestations": _signed(artifact, policy),
    }
    rows: list[tuple[str, object]] = [("digest", artifact.digest)]
    size = f"{units.spell_size(artifact.size)} in {output.counted(len(artifact.chunks), 'chunk')}"
    if artifact.kind == "state":
        tokens, match = artifact.state.tokens, _how_to_match(artifact)
        facts |= {"fields": dict(artifact.fingerprint), "framing": tokens.framing, "to_match": match}
        segments = output.counted(len(tokens.segments), "segment")
        rows += [("prompt", f"{output.counted(artifact.tokens, 'token')} in {segments}, {tokens.framing}")]
        rows += [("state", size), ("to match", match), ("fingerprint", artifact.fingerprint.digest)]
        rows += [
            (f"  {n}", value) for n, value in artifact.fingerprint.items() if not n.startswith("config.")
        ]
    else:
        rows.append(("data", size))
    rows += [*_history(artifact, policy), ("trusted", f"no: {refusal}" if refusal else "yes")]
    return facts, output.table(rows)


def inspect(
    target: options.RefOrArchive, fingerprint: options.OneFingerprint = "", as_json: options.Json = False
) -> None:
    """Show what an artifact is, and what a machine needs to match it. No state is downloaded."""
    with kvgraft.connect() as registry:
        found = registry._connection.resolve(target, only=fingerprint, check_tags=False)
        shown = [_inspected(registry, resolved) for resolved in found]
    output.report(as_json, several([facts for facts, _ in shown]), "\n\n".join(text for _, text in shown))


def _verified(home: Home, resolved: ArtifactWithSource) -> tuple[dict[str, Any], str]:
    artifact, inclusion, policy = resolved.artifact, resolved.inclusion, home.policy()
    facts = brief(artifact) | {"verified": True, "attestations": _signed(artifact, policy), "log": None}
    logged = "not shown: the archive has no log proofs"
    if inclusion:
        head, pinned = inclusion.checkpoint, log_follower.is_pinned(home, inclusion)
        indexes = sorted(inclusion.entries[found.digest].index for found in artifact.attestations)
        facts["log"] = {
            "origin": head.origin,
            "key": inclusion.log_key,
            "size": head.size,
            "entries": indexes,
            "pinned": pinned,
        }
        key = f"whose key {inclusion.log_key.short} this machine has {'' if pinned else 'NOT '}pinned"
        # A signer can claim any time. This one is the registry's.
        first = min(entry.body.time for entry in inclusion.entries.values() if entry.body)
        places = f"entries {', '.join(map(str, indexes))} of {head.size}"
        logged = f"{output.when(first)}, {places} in {head.origin}, {key}"
    size = f"{output.counted(len(artifact.chunks), 'chunk')}, {units.spell_size(artifact.size)}"
    return facts, f"Verified {artifact.digest}: {size}\n" + output.table(
        [*_history(artifact, policy), ("logged", logged)], "  "
    )


def verify(
    target: options.RefOrArchive, fingerprint: options.OneFingerprint = "", as_json: options.Json = False
) -> None:
    """Check an artifact's signatures, trust, log inclusion and every chunk, without a model."""
    with kvgraft.connect() as registry, output.progress("Verifying") as progress:
        found = verification.verify(registry._connection, target, fingerprint, progress)
    shown = [_verified(registry._connection.home, resolved) for resolved in found]
    output.report(as_json, several([facts for facts, _ in shown]), "\n".join(text for _, text in shown))
