"""The commands `inspect` and `verify`."""

from collections.abc import Iterator
from typing import Any

import kvgraft
from kvgraft import canonical, fingerprint
from kvgraft.attestation import Deposit
from kvgraft.errors import TrustError
from kvgraft.policy import Policy
from kvgraft.source import Located
from kvgraft_cli import options, output
from kvgraft_cli.artifacts import brief, several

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


def _how_to_match(artifact: kvgraft.Artifact) -> str:
    deposits = artifact.claims(Deposit)
    claim = deposits[0].claim if deposits else Deposit()
    named = {"model": claim.model, "revision": claim.revision}
    settings = {name: value for name, value in named.items() if value}
    return fingerprint.flags(settings | claim.settings | artifact.fingerprint.settings())


def _inspected(registry: kvgraft.Registry, located: Located) -> tuple[dict[str, Any], str]:
    artifact, policy = located.artifact, registry._connection.policy(located.namespace)
    try:
        registry._connection.check(located)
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
    size = f"{output.size(artifact.size)} in {output.counted(len(artifact.chunks), 'chunk')}"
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
        shown = [_inspected(registry, located) for located in found]
    output.report(as_json, several([facts for facts, _ in shown]), "\n\n".join(text for _, text in shown))


def verify(
    target: options.RefOrArchive, fingerprint: options.OneFingerprint = "", as_json: options.Json = False
) -> None:
    """Check an artifact's signatures, trust, step keys and every chunk, without a model."""
    with kvgraft.connect() as registry, output.progress("Verifying") as progress:
        artifacts = registry.verify(target, fingerprint=fingerprint, progress=progress)
        policy = registry._connection.home.policy()
    facts = [brief(a) | {"verified": True, "attestations": _signed(a, policy)} for a in artifacts]
    texts = [
        f"Verified {a.digest}: {output.counted(len(a.chunks), 'chunk')}, {output.size(a.size)}\n"
        + output.table(_history(a, policy), "  ")
        for a in artifacts
    ]
    output.report(as_json, several(facts), "\n".join(texts))
