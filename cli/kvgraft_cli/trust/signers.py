"""The `key` commands that involve a registry: a team's signers, and the end of a key."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft.connection.connection import Connection
from kvgraft.operations import team
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_cli.common import options, output
from kvgraft_cli.trust import keys

Yes = Annotated[bool, Option("--yes", "-y", help="Pin the keys without asking.")]


def _consents(question: str) -> bool:
    """Asked on the terminal itself, since standard input may have carried a token."""
    if not sys.stderr.isatty():
        return False
    try:
        with open("/dev/tty") as terminal:  # noqa: PTH123
            print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
            return terminal.readline().strip().lower() in ("y", "yes")
    except OSError:
        return False


def offer_keys(connection: Connection, yes: bool) -> dict[str, Any]:
    """Show the namespace's signers and the log's key, and pin them on consent."""
    home, namespace = connection.home, connection.namespace
    reply = team.signers(connection)
    log_key, own, known = (
        connection.log.offered(namespace)[0],
        home.signing_key().id,
        home.policy().witnesses(namespace),
    )
    new = [signer for signer in reply.signers if signer.key not in known and signer.status != "revoked"]
    rows = [
        (s.name, s.key, s.status, "new" if s in new else "trusted" * (s.key in known)) for s in reply.signers
    ]
    output.note(f"Keys of {namespace}:\n" + output.table([*rows, ("the log", log_key, "", "")], "  "))
    pinned = yes or _consents("Compare these with an admin's `kvgraft key sync`. Trust them?")
    if pinned:
        team.pin(connection, log_key, new)
    else:
        output.note("No signer was trusted. Once you have checked these keys, run `kvgraft key sync --yes`.")
    approval = None
    if reply.restricted and own not in [signer.key for signer in reply.signers]:
        approval = f"kvgraft key register {own} --name NAME -n {namespace}"
        output.note(f"To let this machine deposit, an admin runs:\n  {approval}")
    signers = [{"name": s.name, "key": s.key, "status": s.status} for s in reply.signers]
    added = [signer.name for signer in new] if pinned else []
    return {"signers": signers, "log_key": log_key, "pinned": pinned, "added": added, "approval": approval}


def sync(namespace: options.Namespace = None, yes: Yes = False, as_json: options.Json = False) -> None:
    """Show the namespace's signers, and trust those that are new."""
    with kvgraft.connect(namespace=namespace) as registry:
        facts = offer_keys(registry._connection, yes)
    output.report(as_json, facts, f"Trusting {output.counted(len(facts['added']), 'more key')}")


def register(
    key: Annotated[str, Argument(metavar="KEY_OR_FILE", help="A key's id or local name, or its PEM file.")],
    name: Annotated[str, Option(help="What the team calls it.")],
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Let a key sign in a namespace. From its first signer on, the registry refuses other keys."""
    with kvgraft.connect(namespace=namespace) as registry:
        found = keys.find(registry, key)
        request = pb.SetSignerRequest(namespace=registry.namespace, key=found, name=name)
        registry._connection.service.call(request, pb.SetSignerResponse)
    facts = {"key": found, "name": name, "namespace": registry.namespace}
    output.report(
        as_json, facts, f"{name} ({found.short}) signs in {registry.namespace}. `kvgraft key sync` trusts it."
    )


def unregister(key: keys.Key, namespace: options.Namespace = None, as_json: options.Json = False) -> None:
    """Stop a key from signing in a namespace. What it has signed stays trusted."""
    with kvgraft.connect(namespace=namespace) as registry:
        found = keys.find(registry, key)
        request = pb.SetSignerRequest(namespace=registry.namespace, key=found, remove=True)
        registry._connection.service.call(request, pb.SetSignerResponse)
    output.report(as_json, {"key": found}, f"{found.short} no longer signs in {registry.namespace}")


def retire(key: keys.Key, as_json: options.Json = False) -> None:
    """End a key that is no longer used. What it has signed stays good."""
    with kvgraft.connect() as registry:
        found = keys.find(registry, key)
        status = team.end(registry._connection, found, revoke=False)
    output.report(as_json, {"key": found, "status": status}, f"The key {found.short} is {status}")


def revoke(
    key: keys.Key,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what it has signed.")] = False,
    as_json: options.Json = False,
) -> None:
    """End a key that has leaked. Its deposits, tags and replays no longer count. This cannot be undone."""
    with kvgraft.connect() as registry:
        connection, found = registry._connection, keys.find(registry, key)
        if not dry_run:
            team.end(connection, found, revoke=True)
        signed = [
            (name, row)
            for name in connection.namespaces()
            for row in connection.listing(name, signed_by=found)
        ]
    rows = [
        (f"{name}/{row.digest}", ", ".join(row.tags), output.when(row.created_at)) for name, row in signed
    ]
    affected = [{"namespace": name, "digest": row.digest, "tags": list(row.tags)} for name, row in signed]
    verb, count = "Would revoke" if dry_run else "Revoked", output.counted(len(rows), "artifact")
    said = f"{verb} {found.short}, which signed or tagged {count}"
    if rows:
        said += f":\n{output.table(rows, '  ')}\nRemove any that a thief made, and then run "
        said += f"`kvgraft replay --signed-by {found.short} --adopt --before TIME_OF_THE_LEAK`."
    output.report(as_json, {"key": found, "dry_run": dry_run, "affected": affected}, said)
