"""The `namespace` commands."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option, Typer

import kvgraft
from kvgraft import InvalidInput
from kvgraft.base import units
from kvgraft.types import ConversationSettings, Encryption
from kvgraft_cli.common import options, output

app = Typer(help="List namespaces, and change their settings.", no_args_is_help=True)


Name = Annotated[str, Argument(metavar="NAME", help="The namespace.")]


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List the namespaces that you can read, with what each stores and may store."""
    with kvgraft.connect() as registry:
        found = [registry.quotas.get(name) for name in registry.namespaces.list()]
    rows = [("NAMESPACE", "STORED", "QUOTA", "FULL")]
    for usage in found:
        stored = units.spell_size(usage.stored_bytes)
        if usage.quota_bytes is None:
            rows.append((usage.namespace, stored, "-", "-"))
        else:
            share = usage.stored_bytes / usage.quota_bytes if usage.quota_bytes else 1
            rows.append((usage.namespace, stored, units.spell_size(usage.quota_bytes), f"{share:.0%}"))
    output.report(as_json, [asdict(usage) for usage in found], output.table(rows))


def _state(now: Encryption) -> str:
    if not now.enabled:
        return "not encrypted"
    left = f", with {output.counted(now.chunks_left, 'chunk')} to convert" if now.converting else ""
    return f"encrypted under key {now.key_version}{left}"


def _conversation_facts(now: ConversationSettings) -> dict[str, object]:
    return {"enabled": now.enabled, "keep_seconds": now.keep.total_seconds(), "one_user": now.one_user}


def _conversation_state(now: ConversationSettings) -> str:
    if not now.enabled:
        return f"Conversations are off in {now.namespace}, and none is stored."
    time = str(now.keep).removesuffix(", 0:00:00")
    unnamed = "are stored as one user's" if now.one_user else "are not stored"
    return (
        f"Conversations are on in {now.namespace}. Each is kept for {time} after its last turn. "
        f"Requests that name nobody {unnamed}."
    )


@app.command()
def show(name: Name, as_json: options.Json = False) -> None:
    """Say whether a namespace is encrypted or being converted, and whether it stores conversations."""
    with kvgraft.connect(namespace=name) as registry:
        now = registry.namespaces.encryption()
        storing = registry.namespaces.conversations()
    lines = [f"{name} is {_state(now)}"]
    if storing.enabled:
        lines.append(_conversation_state(storing))
    output.report(as_json, asdict(now) | {"conversations": _conversation_facts(storing)}, "\n".join(lines))


@app.command()
def encrypt(
    name: Name,
    rotate: Annotated[bool, Option("--rotate", help="Replace its data key.")] = False,
    wait: Annotated[
        bool, Option(help="Stay until what it holds is converted. A server goes on anyway.")
    ] = True,
    as_json: options.Json = False,
) -> None:
    """Encrypt a namespace for good, with a key of its own. It stays in use meanwhile."""
    with kvgraft.connect(namespace=name) as registry, output.progress("Converting") as progress:
        if not (rotate or registry.quotas.get().stored_bytes or as_json):
            output.note(f"{name} holds nothing yet. If you meant another namespace, that one is still plain.")
        now = registry.namespaces.encrypt(rotate=rotate, wait=wait, progress=progress)
    output.report(as_json, asdict(now), f"{name} is {_state(now)}")


@app.command()
def destroy(
    name: Name,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be lost.")] = False,
    as_json: options.Json = False,
) -> None:
    """Drop an encrypted namespace's key, and lose all that it holds. This cannot be undone."""
    with kvgraft.connect(namespace=name) as registry:
        lost = registry.namespaces.destroy(name, dry_run=True)
        what = output.counted(lost.artifacts, "artifact")
        if registry.namespaces.conversations(name).enabled:
            what += " and all its conversations"
        what += f" ({units.spell_size(lost.stored_bytes)})"
        some = f": {output.first_few(lost.tags, 10)}" if lost.tags else ""
        said = f"{name} would lose {what} and {output.counted(len(lost.tags), 'tag')}{some}"
        if not dry_run:
            output.note(said)
            if not (yes or output.consents(f"Destroy the key of {name} for good?")):
                raise InvalidInput("nothing was destroyed: confirm on a terminal, or pass --yes")
            with output.progress("Destroying") as progress:
                lost = registry.namespaces.destroy(name, progress=progress)
            said = f"Destroyed the key of {name}. The namespace is empty, and has a new one."
    output.report(as_json, asdict(lost) | {"dry_run": dry_run}, said)


@app.command()
def learn(
    name: Name,
    off: Annotated[bool, Option("--off", help="Stop learning, and drop what is wanted.")] = False,
    keep: Annotated[
        str | None,
        Option(metavar="TIME", help="How long `gc` keeps a learned artifact unused. At first, 7d."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Let servers ask for the prefixes that their requests share, for `kvgraft work` to deposit."""
    with kvgraft.connect(namespace=name) as registry:
        now = registry.namespaces.set_learning(
            not off, keep=None if keep is None else units.duration(keep, "--keep")
        )
    facts = {"namespace": now.namespace, "enabled": now.enabled, "keep_seconds": now.keep.total_seconds()}
    time = str(now.keep).removesuffix(", 0:00:00")
    kept = f"`kvgraft gc` removes a learned artifact once it is unused for {time}"
    output.report(as_json, facts, f"Learning is {'on' if now.enabled else 'off'} in {now.namespace}. {kept}.")


@app.command()
def conversations(
    name: Name,
    off: Annotated[bool, Option("--off", help="Stop storing conversations, and remove them all.")] = False,
    keep: Annotated[
        str | None, Option(metavar="TIME", help="How long each is kept after its last turn. At first, 1h.")
    ] = None,
    one_user: Annotated[
        bool | None,
        Option(
            "--one-user/--many-users", help="Whether requests that name nobody are one person's, and stored."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Let `serve-model --conversations` store each caller's conversations, so that any replica can go on."""
    with kvgraft.connect(namespace=name) as registry:
        now = registry.namespaces.set_conversations(
            not off, keep=None if keep is None else units.duration(keep, "--keep"), one_user=one_user
        )
    output.report(as_json, {"namespace": name} | _conversation_facts(now), _conversation_state(now))
