"""The commands that move and manage artifacts. None needs a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import addresses, units
from kvgraft_cli.common import environment, options, output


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
    lines = [f"{verb} {artifact.digest} ({units.spell_size(artifact.size)}){where}" for artifact in artifacts]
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
    name: Annotated[
        str | None, Argument(help="Only artifacts with this name, name:tag or namespace/.")
    ] = None,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """List artifacts."""
    with kvgraft.connect(namespace=namespace) as registry:
        found = list(registry.artifacts(name))
    if as_json:
        output.emit_json([asdict(row) for row in found])
    elif not found:
        output.note(f"No artifacts in {name or f'the namespace {registry.namespace}'}.")
    else:
        header = ("TAGS", "DIGEST", "FINGERPRINT", "MODEL", "TOKENS", "STORED", "RECLAIMABLE", "CREATED", "")
        output.say(output.table([header, *map(_row, found)]))


def _row(row: kvgraft.ArtifactSummary) -> tuple[str, ...]:
    return (
        ", ".join(tag + " (immutable)" * (tag in row.immutable_tags) for tag in row.tags) or "-",
        row.digest[:19],
        row.fingerprint[7:19],
        row.model or row.kind,
        f"{row.tokens:,}",
        units.spell_size(row.stored_bytes),
        units.spell_size(row.reclaimable_bytes),
        output.when(row.created_at),
        "DAMAGED: deposit it again" if row.damaged_chunks else "",
    )


def tag(
    reference: options.Ref,
    name: Annotated[str | None, Argument(metavar="NEW", help="name:tag")] = None,
    immutable: Annotated[
        bool | None,
        Option(
            "--immutable/--mutable",
            help="Forbid, or allow again, moving or removing the tag.",
            show_default=False,
        ),
    ] = None,
    fingerprint: options.OneFingerprint = "",
    as_json: options.Json = False,
) -> None:
    """Give an artifact another name, signed with this machine's key, or make a tag immutable."""
    if name is None and immutable is None:
        raise InvalidInput("give a new name, or --immutable or --mutable")
    with kvgraft.connect() as registry:
        if name is None:
            tagged = registry.inspect(reference)
            registry.set_immutable(reference, bool(immutable))
        else:
            tagged = registry.tag(reference, name, fingerprint=fingerprint, immutable=immutable)
    state = "" if immutable is None else f", {'immutable' if immutable else 'mutable'}"
    report(as_json, "Tagged", tagged, f" as {name or reference}{state}")


def _other_registry(address: str | None, token: str | None) -> kvgraft.Registry:
    """KVGRAFT_TOKEN is for the current registry, and is not sent to any other."""
    if address and not {*"/:"} & {*address} and not Path(address).is_dir():
        raise InvalidInput(f"for a registry, write grpcs://{address}; for a new folder, ./{address}")
    current = address is None or addresses.normalise(address) == kvgraft.default_address()
    return kvgraft.connect(address, token=token or (None if current else ""))


def copy(
    reference: options.Ref,
    source: Annotated[
        str | None, Option("--from", metavar="REGISTRY", help="Default: the current one.")
    ] = None,
    target: Annotated[
        str | None, Option("--to", metavar="REGISTRY", help="Default: the current one.")
    ] = None,
    tag: options.NewTag = None,
    fingerprint: options.OneFingerprint = "",
    as_json: options.Json = False,
) -> None:
    """Copy an artifact between registries, with its attestations.

    Tokens come from `kvgraft login`, or from KVGRAFT_FROM_TOKEN and KVGRAFT_TO_TOKEN.
    """
    if source is None and target is None:
        raise InvalidInput("name the other registry with --to or --from")
    with (
        _other_registry(source, environment.copy_token("from")) as here,
        _other_registry(target, environment.copy_token("to")) as there,
        output.progress("Copying") as progress,
    ):
        copied = here.copy(reference, there, tag, fingerprint=fingerprint, progress=progress)
    report(as_json, "Copied", copied, f" to {there.address}")


def rm(
    references: Annotated[
        list[str], Argument(metavar="REF…", help="Tags or digests.", autocompletion=options.tags)
    ],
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
    elif deleted:
        output.note("`kvgraft gc` frees the space.")
