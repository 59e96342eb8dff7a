"""The `key` commands that involve a registry: a team's signers, and the end of a key."""

from typing import Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft_cli.common import key_arguments, options, output

Yes = Annotated[bool, Option("--yes", "-y", help="Pin the keys without asking.")]


def offer_keys(registry: kvgraft.Registry, yes: bool) -> dict[str, Any]:
    """Show the namespace's signers and the log's key, and pin them on consent."""
    listed = registry.signers.list()
    rows = []
    for signer in listed.signers:
        if signer in listed.new:
            standing = "new"
        elif signer.distrusted:
            standing = "distrusted"
        else:
            standing = "trusted" if signer.trusted else ""
        rows.append((signer.name, signer.key, signer.status, standing))
    table = output.table([*rows, ("the log", listed.log_key, "", "")], "  ")
    output.note(f"Keys of {registry.namespace}:\n{table}")
    pinned = yes or output.consents("Compare these with an admin's `kvgraft key sync`. Trust them?")
    if pinned:
        registry.signers.trust(listed)
    else:
        output.note("No signer was trusted. Once you have checked these keys, run `kvgraft key sync --yes`.")
    if listed.approval:
        output.note(f"To let this machine deposit, an admin runs:\n  {listed.approval}")
    return {
        "signers": [{"name": s.name, "key": s.key, "status": s.status} for s in listed.signers],
        "log_key": listed.log_key,
        "pinned": pinned,
        "added": [signer.name for signer in listed.new] if pinned else [],
        "approval": listed.approval,
    }


def sync(namespace: options.Namespace = None, yes: Yes = False, as_json: options.Json = False) -> None:
    """Show the namespace's signers, and trust those that are new."""
    with kvgraft.connect(namespace=namespace) as registry:
        facts = offer_keys(registry, yes)
    output.report(as_json, facts, f"Trusting {output.counted(len(facts['added']), 'more key')}")


def register(
    key: Annotated[str, Argument(metavar="KEY_OR_FILE", help="A key's id or local name, or its PEM file.")],
    name: Annotated[str, Option(help="What the team calls it.")],
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Let a key sign in a namespace. From its first signer on, the registry refuses other keys."""
    with kvgraft.connect(namespace=namespace) as registry:
        found = registry.signers.register(key_arguments.find(registry, key), name)
    facts = {"key": found, "name": name, "namespace": registry.namespace}
    output.report(
        as_json,
        facts,
        f"{name} ({found[:12]}) signs in {registry.namespace}. Other machines trust it from their next "
        "`kvgraft login` or `kvgraft key sync`.",
    )


def unregister(
    key: key_arguments.Key, namespace: options.Namespace = None, as_json: options.Json = False
) -> None:
    """Stop a key from signing in a namespace. What it has signed stays trusted."""
    with kvgraft.connect(namespace=namespace) as registry:
        found = registry.signers.unregister(key_arguments.find(registry, key))
    output.report(as_json, {"key": found}, f"{found[:12]} no longer signs in {registry.namespace}")


def retire(key: key_arguments.Key, as_json: options.Json = False) -> None:
    """End a key that is no longer used. What it has signed stays good."""
    with kvgraft.connect() as registry:
        found = key_arguments.find(registry, key)
        status = registry.signers.retire(found)
    output.report(as_json, {"key": found, "status": status}, f"The key {found[:12]} is {status}")


def revoke(
    key: key_arguments.Key,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what it has signed.")] = False,
    as_json: options.Json = False,
) -> None:
    """End a key that has leaked. Nothing that it signed counts any more. This cannot be undone."""
    with kvgraft.connect() as registry:
        found = key_arguments.find(registry, key)
        if not dry_run:
            registry.signers.revoke(found)
        signed = [
            (name, row)
            for name in registry.namespaces.list()
            for row in registry.artifacts(f"{name}/", signed_by=found)
        ]
    rows = [
        (f"{name}/{row.digest}", ", ".join(row.tags), output.when(row.created_at)) for name, row in signed
    ]
    affected = [{"namespace": name, "digest": row.digest, "tags": list(row.tags)} for name, row in signed]
    verb = "Would revoke" if dry_run else "Revoked"
    count = output.counted(len(rows), "artifact")
    said = f"{verb} {found[:12]}, which signed or tagged {count}"
    if rows:
        said += f":\n{output.table(rows, '  ')}\nRemove any that a thief made, and then run "
        said += f"`kvgraft replay --signed-by {found[:12]} --adopt --before TIME_OF_THE_LEAK`."
    output.report(as_json, {"key": found, "dry_run": dry_run, "affected": affected}, said)
