"""The commands `inspect` and `verify`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import kvgraft
from kvgraft.base import units
from kvgraft.types import Provenance
from kvgraft_cli.artifacts import conversations
from kvgraft_cli.artifacts.manage import brief, several
from kvgraft_cli.common import options, output

_MOST_SOURCES = 20
_VERBS = {"deposit": "deposited", "replay": "replayed", "verification": "verified", "dispute": "disputed"}


def _attestations(found: Provenance) -> list[dict[str, Any]]:
    return [{"kind": s.kind, "key": s.key, "key_name": s.key_name, **s.claim} for s in found.signatures]


def _detail(kind: str, claim: Mapping[str, Any]) -> str:
    if kind == "verification":
        return f", program {claim['program']:.19}"
    if kind == "dispute":
        return f", at step {claim['step']}, in {claim['tensor']}"
    return ""


def _origins(claim: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a row for the date that a chat was given, and for each file that the prompt came from."""
    chat = claim.get("chat") or {}
    if "date" in chat:
        yield "  chat's date", f"{chat['date']}, pinned" if chat.get("date_is_pinned") else chat["date"]
    sources = claim.get("sources", ())
    for source in sources[:_MOST_SOURCES]:
        yield "  from", f"{source['name']}  {source['digest']}"
    if len(sources) > _MOST_SOURCES:
        yield "", f"and {len(sources) - _MOST_SOURCES:,} more files: see --json"


def _history(found: Provenance) -> Iterator[tuple[str, str]]:
    """Yield the rows that say who signed what, with deposits first."""
    for kind, verb in _VERBS.items():
        for signed in found.signatures:
            if signed.kind == kind:
                signer = output.key_label(signed.key, signed.key_name)
                yield verb, f"{signed.claim['time']} by {signer}{_detail(kind, signed.claim)}"
                yield from _origins(signed.claim)


def _inspected(found: Provenance) -> tuple[dict[str, Any], str]:
    """Return what `inspect` prints of one artifact, as JSON and as text."""
    artifact = found.artifact
    facts = brief(artifact) | {
        "kind": artifact.kind,
        "chunks": found.chunks,
        "trusted": found.refusal is None,
        "refusal": found.refusal,
        "attestations": _attestations(found),
    }
    rows: list[tuple[str, object]] = [("digest", artifact.digest)]
    size = f"{units.spell_size(artifact.size)} in {output.counted(found.chunks, 'chunk')}"
    if artifact.kind == "state":
        facts |= {"fields": dict(artifact.fingerprint), "framing": found.framing, "to_match": found.to_match}
        segments = output.counted(len(found.segments), "segment")
        rows += [
            ("prompt", f"{output.counted(artifact.tokens, 'token')} in {segments}, {found.framing}"),
            ("state", f"exact; {size}"),
            ("to match", found.to_match),
            ("fingerprint", artifact.fingerprint.digest),
        ]
        for name, value in artifact.fingerprint.items():
            if not name.startswith("config."):
                rows.append((f"  {name}", value))
    else:
        rows.append(("data", size))
    rows.extend(_history(found))
    rows.append(("trusted", f"no: {found.refusal}" if found.refusal else "yes"))
    return facts, output.table(rows)


def inspect(
    target: options.RefOrArchive, fingerprint: options.OneFingerprint = "", as_json: options.Json = False
) -> None:
    """Show what an artifact is, and what a machine needs to match it. No state is downloaded."""
    with kvgraft.connect() as registry:
        if registry.conversations.has_turn(target):
            return conversations.describe(registry, target, verify=False, as_json=as_json)
        shown = [_inspected(found) for found in registry.provenance(target, fingerprint=fingerprint)]
    output.report(as_json, several([facts for facts, _ in shown]), "\n\n".join(text for _, text in shown))


def _verified(found: Provenance) -> tuple[dict[str, Any], str]:
    """Return what `verify` prints of one artifact, as JSON and as text."""
    artifact = found.artifact
    log = found.log
    facts = brief(artifact) | {"verified": True, "attestations": _attestations(found), "log": None}
    logged = "not shown: the archive has no log proofs"
    if log:
        facts["log"] = {name: value for name, value in asdict(log).items() if name != "time"}
        key = f"whose key {log.key[:12]} this machine has {'' if log.pinned else 'NOT '}pinned"
        places = f"entries {', '.join(map(str, log.entries))} of {log.size}"
        logged = f"{output.when(log.time)}, {places} in {log.origin}, {key}"
    size = f"{output.counted(found.chunks, 'chunk')}, {units.spell_size(artifact.size)}"
    history = output.table([*_history(found), ("logged", logged)], "  ")
    return facts, f"Verified {artifact.digest}: {size}\n{history}"


def verify(
    target: options.RefOrArchive, fingerprint: options.OneFingerprint = "", as_json: options.Json = False
) -> None:
    """Check an artifact's signatures, trust, log inclusion and every chunk, without a model."""
    with kvgraft.connect() as registry:
        if registry.conversations.has_turn(target):
            return conversations.describe(registry, target, verify=True, as_json=as_json)
        with output.progress("Verifying") as progress:
            found = registry.provenance(target, fingerprint=fingerprint, verify=True, progress=progress)
    shown = [_verified(each) for each in found]
    output.report(as_json, several([facts for facts, _ in shown]), "\n".join(text for _, text in shown))
