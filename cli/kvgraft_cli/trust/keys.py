"""The `key` commands."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import kvgraft
from kvgraft.base import canonical, text
from kvgraft.config.home import Home
from kvgraft.errors import InvalidInput, NotFound
from kvgraft.formats.keys import KeyId
from kvgraft.operations import team
from kvgraft_cli.common import options, output

app = Typer(help="This machine's signing key, and the keys that it trusts.", no_args_is_help=True)

Name = Annotated[str | None, Option(help="What to call the key.")]
Key = Annotated[
    str, Argument(metavar="KEY", help="A key's name, its id, or the first 8 or more digits of that.")
]


def read_public_key(file: str) -> KeyId:
    with suppress(InvalidInput):
        return KeyId(file)
    source = "standard input" if file == "-" else file
    data = text.read_stream(sys.stdin.buffer, source) if file == "-" else text.read_file(Path(file))
    return KeyId.from_pem(text.decode(data, source), source)


def choose(wanted: str, known: list[tuple[str, KeyId]]) -> KeyId:
    found = {key for name, key in known if wanted == name or (len(wanted) >= 8 and key.startswith(wanted))}
    if len(found) > 1:
        raise InvalidInput(f"several keys match {wanted}: give one of {', '.join(k.short for k in found)}")
    if not found:
        raise NotFound(f"there is no key {wanted}: see `kvgraft key list`")
    return found.pop()


def find(registry: kvgraft.Registry, wanted: str) -> KeyId:
    """A key by its id or PEM file, or by its name or first digits here or among the namespace's signers."""
    with suppress(InvalidInput):
        return KeyId(wanted)
    connection = registry._connection
    if wanted == "-" or (os.path.isfile(wanted) and wanted not in connection.home.policy().keys):  # noqa: PTH113
        return read_public_key(wanted)
    connection.home.signing_key()
    known = [(name, entry.key) for name, entry in connection.home.policy().keys.items()]
    known += [(signer.name, KeyId(signer.key)) for signer in team.signers(connection).signers]
    return choose(wanted, known + [("", key) for key in connection.home.notices().revoked])


@app.command()
def generate(
    name: Name = None,
    rotate: Annotated[bool, Option("--rotate", help="Replace the key. The old one stays trusted.")] = False,
    as_json: options.Json = False,
) -> None:
    """Create this machine's signing key, and trust it."""
    home = Home()
    with home.locked():
        created = rotate or not home.key_path.exists()
        key = (home.new_key(name) if created else home.signing_key()).id
        if name and not created:
            home.trust(key, name)
    said = "Created the key" if created else "This machine has a key already (--rotate replaces it):"
    facts = {"key": key, "name": home.policy().name_of(key), "created": created, "path": home.key_path}
    output.report(as_json, facts, f"{said} {home.policy().describe(key)} in {home.key_path}")


@app.command()
def export(as_json: options.Json = False) -> None:
    """Print this machine's public key as PEM."""
    key = Home().signing_key().id
    output.report(as_json, {"key": key, "pem": key.pem()}, key.pem().rstrip())


@app.command()
def trust(
    file: Annotated[
        str, Argument(metavar="FILE", help="From `kvgraft key export`, or a key's id. - is standard input.")
    ],
    name: Name = None,
    namespace: Annotated[
        list[str] | None, Option("--namespace", "-n", help="Only in this namespace. Can be repeated.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Graft what a colleague's key deposits."""
    home, key = Home(), read_public_key(file)
    name = home.trust(key, name, namespace or ())
    output.report(as_json, {"key": key, "name": name}, f"Trusting {home.policy().describe(key)}")


@app.command()
def distrust(key: Key, as_json: options.Json = False) -> None:
    """Take a key off this machine's trust list."""
    home = Home()
    chosen = choose(key, [(name, entry.key) for name, entry in home.policy().keys.items()])
    home.distrust(chosen)
    output.report(as_json, {"key": chosen}, f"No longer trusting {chosen.short}")


@app.command("list")
def list_keys(as_json: options.Json = False) -> None:
    """List the keys that this machine trusts."""
    home = Home()
    own = home.signing_key().id
    notices = home.notices()
    facts: list[dict[str, Any]] = [
        {"name": name, **canonical.plain(entry), "status": notices.status(entry.key), "own": entry.key == own}
        for name, entry in home.policy().keys.items()
    ]
    rows = [("NAME", "KEY", "STATUS", "NAMESPACES", "")]
    for row in facts:
        notes = ["this machine"] * row["own"] + ["replays only"] * (not row["deposit"])
        rows.append((row["name"], row["key"], row["status"], " ".join(row["namespaces"]), ", ".join(notes)))
    output.report(as_json, facts, output.table(rows))
