"""The commands that move and manage artifacts. None needs a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft_cli import options, output


def brief(artifact: kvgraft.Artifact) -> dict[str, Any]:
    return {
        "digest": artifact.digest,
        "fingerprint": artifact.fingerprint.digest,
        "tokens": artifact.tokens,
        "size": artifact.size,
    }


def several(facts: list[dict[str, Any]]) -> dict[str, Any]:
    """JSON for a reference: the newest artifact's facts, and under `artifacts` those of each."""
    return facts[0] | {"artifacts": facts}


def report(as_json: bool, verb: str, artifacts: list[kvgraft.Artifact], where: str = "") -> None:
    lines = [f"{verb} {artifact.digest} ({output.size(artifact.size)}){where}" for artifact in artifacts]
    output.report(as_json, several([brief(artifact) for artifact in artifacts]), "\n".join(lines))


def pull(
    reference: options.Ref,
    file: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE.kvg", help="Write an archive.")
    ] = None,
    fingerprint: options.OneFingerprint = "",
    as_json: options.Json = False,
) -> None:
    """Fetch and verify an artifact."""
    with kvgraft.connect() as registry, output.progress("Pulling") as progress:
        pulled = registry.pull(reference, file, fingerprint=fingerprint, progress=progress)
    report(as_json, "Pulled", pulled, f" to {file}" if file else "")


def publish(
    file: Annotated[Path, Argument(metavar="FILE.kvg", help="An archive from `kvgraft pull -o`.")],
    tag: options.NewTag = None,
    as_json: options.Json = False,
) -> None:
    """Store an archive's artifact, with its signatures."""
    with kvgraft.connect() as registry, output.progress("Publishing") as progress:
        artifact = registry.publish(file, tag, progress=progress)
    report(as_json, "Published", [artifact], f" as {tag}" if tag else "")


def ls(
    name: Annotated[str | None, Argument(help="Only artifacts with this name, or name:tag.")] = None,
    as_json: options.Json = False,
) -> None:
    """List artifacts."""
    with kvgraft.connect() as registry:
        found = list(registry.artifacts(name))
    if as_json:
        output.emit_json([asdict(row) for row in found])
    elif not found:
        output.note(f"No artifacts{f' named {name}' if name else ''} in the namespace {registry.namespace}.")
    else:
        header = ("TAGS", "DIGEST", "FINGERPRINT", "MODEL", "TOKENS", "STORED", "RECLAIMABLE", "CREATED", "")
        output.say(output.table([header, *map(_row, found)]))


def _row(row: kvgraft.ArtifactSummary) -> tuple[str, ...]:
    return (
        ", ".join(row.tags) or "-",
        row.digest[:19],
        row.fingerprint[7:19],
        row.model or row.kind,
        f"{row.tokens:,}",
        output.size(row.stored_bytes),
        output.size(row.reclaimable_bytes),
        output.when(row.created_at),
        "DAMAGED: deposit it again" if row.damaged_chunks else "",
    )


def tag(
    reference: options.Ref,
    name: Annotated[str, Argument(metavar="NEW", help="name:tag")],
    fingerprint: options.OneFingerprint = "",
    as_json: options.Json = False,
) -> None:
    """Give an artifact another name, signed with this machine's key."""
    with kvgraft.connect() as registry:
        report(as_json, "Tagged", registry.tag(reference, name, fingerprint=fingerprint), f" as {name}")


def rm(
    references: Annotated[list[str], Argument(metavar="REF…", help="Tags or digests.")],
    fingerprint: options.OneFingerprint = "",
    as_json: options.Json = False,
) -> None:
    """Remove a tag and what only it holds, or an artifact and its tags."""
    deleted: list[str] = []
    with kvgraft.connect() as registry:
        for reference in references:
            gone = registry.remove(reference, fingerprint=fingerprint)
            deleted += gone
            if not as_json:
                output.say(
                    f"Removed {reference}" + ("" if gone else "; another tag still holds its artifact")
                )
    if as_json:
        output.emit_json({"removed": references, "deleted": deleted})
