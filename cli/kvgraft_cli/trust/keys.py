"""The `key` commands."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import kvgraft
from kvgraft_cli.common import key_arguments, options, output
from kvgraft_cli.trust import delegations, signers

app = Typer(help="This machine's signing key, and the keys that it trusts.", no_args_is_help=True)

Name = Annotated[str | None, Option(help="What to call the key.")]
_KEY_ID = re.compile("[0-9a-f]{64}")


@app.command()
def generate(
    name: Name = None,
    rotate: Annotated[bool, Option("--rotate", help="Replace the key. The old one stays trusted.")] = False,
    as_json: options.Json = False,
) -> None:
    """Create this machine's signing key, and trust it."""
    own = kvgraft.Keys().generate(name, rotate=rotate)
    said = "Created the key" if own.created else "This machine has a key already (--rotate replaces it):"
    facts = {"key": own.key, "name": own.name, "created": own.created, "path": own.path}
    output.report(as_json, facts, f"{said} {output.key_label(own.key, own.name)} in {own.path}")


@app.command()
def export(as_json: options.Json = False) -> None:
    """Print this machine's public key as PEM."""
    own = kvgraft.Keys().own()
    output.report(as_json, {"key": own.key, "pem": own.pem}, own.pem.rstrip())


@app.command()
def trust(
    file: Annotated[
        str, Argument(metavar="FILE", help="From `kvgraft key export`, or a key's id. - is standard input.")
    ],
    name: Name = None,
    namespace: Annotated[
        list[str] | None, Option("--namespace", "-n", help="Only in this namespace. Can be repeated.")
    ] = None,
    root: Annotated[
        bool, Option("--root", help="Trust the builders that it delegates to, and not itself.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Graft what a colleague's key deposits."""
    given: str | Path
    if file == "-":
        given = key_arguments.from_standard_input()
    elif _KEY_ID.fullmatch(file):
        given = file
    else:
        given = Path(file)
    keys = kvgraft.Keys()
    key = keys.trust(given, name=name, namespaces=namespace or (), root=root)
    name = next(each.name for each in keys.list() if (each.key, each.root) == (key, root))
    role = " as a root" if root else ""
    output.report(as_json, {"key": key, "name": name}, f"Trusting {output.key_label(key, name)}{role}")


@app.command()
def distrust(key: key_arguments.Key, as_json: options.Json = False) -> None:
    """Take a key off this machine's trust list."""
    chosen = kvgraft.Keys().distrust(key)
    output.report(as_json, {"key": chosen}, f"No longer trusting {chosen[:12]}")


@app.command("list")
def list_keys(as_json: options.Json = False) -> None:
    """List the keys that this machine trusts."""
    keys = kvgraft.Keys().list()
    rows = [("NAME", "KEY", "STATUS", "NAMESPACES", "")]
    for key in keys:
        notes = []
        if key.own:
            notes.append("this machine")
        if not key.deposit:
            notes.append("root" if key.root else "replays only")
        rows.append((key.name, key.key, key.status, " ".join(key.namespaces), ", ".join(notes)))
    output.report(as_json, [asdict(key) for key in keys], output.table(rows))


app.command()(signers.sync)
app.command()(signers.register)
app.command()(signers.unregister)
app.command()(signers.retire)
app.command()(signers.revoke)
app.command()(delegations.delegate)
app.command()(delegations.undelegate)
app.command()(delegations.delegations)
