"""The commands `inspect` and `verify`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import kvgraft
from kvgraft.base import units
from kvgraft.types import Provenance
from kvgraft_cli.artifacts.manage import brief, several
from kvgraft_cli.common import options, output

_MOST_SOURCES = 20


_VERBS = {"deposit": "deposited", "replay": "replayed", "verification": "verified", "dispute": "disputed"}


def _signed(found: Provenance) -> list[dict[str, Any]]:
    return [{"kind": s.kind, "key": s.key, "key_name": s.key_name, **s.claim} for s in found.signatures]


def _history(found: Provenance) -> Iterator[tuple[str, str]]:
    for kind, verb in _VERBS.items():
        for signed in (s for s in found.signatures if s.kind == kind):
            claim, detail = signed.claim, ""
            if kind == "verification":
                detail = f", program {claim['program']:.19}"
            elif kind == "dispute":
                detail = f", at step {claim['step']}, in {claim['tensor']}"
            yield verb, f"{claim['time']} by {output.key_label(signed.key, signed.key_name)}{detail}"
            if (chat := claim.get("chat")) and "date" in chat:
                yield "  chat's date", chat["date"] + ", pinned" * chat.get("date_is_pinned", False)
            sources = claim.get("sources", ())
            yield from (("  from", f"{s['name']}  {s['digest']}") for s in sources[:_MOST_SOURCES])
            if len(sources) > _MOST_SOURCES:
                yield "", f"and {len(sources) - _MOST_SOURCES:,} more files: see --json"


def _inspected(found: Provenance) -> tuple[dict[str, Any], str]:
    artifact, refusal = found.artifact, found.refusal
    facts = brief(artifact) | {"kind": artifact.kind, "chunks": found.chunks, "trusted": refusal is None}
    facts |= {"refusal": refusal, "attestations": _signed(found)}
    rows: list[tuple[str, object]] = [("digest", artifact.digest)]
    size = f"{units.spell_size(artifact.size)} in {output.counted(found.chunks, 'chunk')}"
    if artifact.kind == "state":
        facts |= {"fields": dict(artifact.fingerprint), "framing": found.framing, "to_match": found.to_match}
        segments = output.counted(len(found.segments), "segment")
        rows += [("prompt", f"{output.counted(artifact.tokens, 'token')} in {segments}, {found.framing}")]
        rows += [("state", size), ("to match", found.to_match), ("fingerprint", artifact.fingerprint.digest)]
        rows += [
            (f"  {n}", value) for n, value in artifact.fingerprint.items() if not n.startswith("config.")
        ]
    else:
        rows.append(("data", size))
    rows += [*_history(found), ("trusted", f"no: {refusal}" if refusal else "yes")]
    return facts, output.table(rows)


def inspect(
    target: options.RefOrArchive, fingerprint: options.OneFingerprint = "", as_json: options.Json = False
) -> None:
    """Show what an artifact is, and what a machine needs to match it. No state is downloaded."""
    with kvgraft.connect() as registry:
        shown = [_inspected(found) for found in registry.provenance(target, fingerprint=fingerprint)]
    output.report(as_json, several([facts for facts, _ in shown]), "\n\n".join(text for _, text in shown))


def _verified(found: Provenance) -> tuple[dict[str, Any], str]:
    artifact, log = found.artifact, found.log
    facts = brief(artifact) | {"verified": True, "attestations": _signed(found), "log": None}
    logged = "not shown: the archive has no log proofs"
    if log:
        facts["log"] = {name: value for name, value in asdict(log).items() if name != "time"}
        key = f"whose key {log.key[:12]} this machine has {'' if log.pinned else 'NOT '}pinned"
        places = f"entries {', '.join(map(str, log.entries))} of {log.size}"
        logged = f"{output.when(log.time)}, {places} in {log.origin}, {key}"
    size = f"{output.counted(found.chunks, 'chunk')}, {units.spell_size(artifact.size)}"
    return facts, f"Verified {artifact.digest}: {size}\n" + output.table(
        [*_history(found), ("logged", logged)], "  "
    )


def verify(
    target: options.RefOrArchive, fingerprint: options.OneFingerprint = "", as_json: options.Json = False
) -> None:
    """Check an artifact's signatures, trust, log inclusion and every chunk, without a model."""
    with kvgraft.connect() as registry, output.progress("Verifying") as progress:
        found = registry.provenance(target, fingerprint=fingerprint, verify=True, progress=progress)
    shown = [_verified(each) for each in found]
    output.report(as_json, several([facts for facts, _ in shown]), "\n".join(text for _, text in shown))
