"""The `key` commands with which a root key vouches for builders."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

import kvgraft
from kvgraft.base import units
from kvgraft.types import Delegation
from kvgraft_cli.common import key_arguments, options, output

Namespaces = Annotated[
    list[str] | None,
    Option("--namespace", "-n", help="Can be repeated. Default: KVGRAFT_NAMESPACE, or default."),
]


def _connect_to_each(namespaces: list[str] | None) -> Iterator[kvgraft.Registry]:
    """Yield a connection to each of these namespaces, or else to the default one."""
    for namespace in dict.fromkeys(namespaces or [""]):
        with kvgraft.connect(namespace=namespace or None) as registry:
            yield registry


def _show(found: Sequence[Delegation], as_json: bool) -> None:
    rows = [
        (
            delegation.name,
            delegation.key[:12],
            delegation.namespace,
            delegation.status,
            output.when(delegation.expires_at),
            f"{delegation.root[:12]} (trusted here)" if delegation.trusted else delegation.root[:12],
        )
        for delegation in found
    ]
    header = ("NAME", "KEY", "NAMESPACE", "STATUS", "EXPIRES", "ROOT")
    output.report(as_json, [asdict(each) for each in found], output.table([header, *rows]))


def delegate(
    key: Annotated[str, Argument(metavar="KEY_OR_FILE", help="The builder's key: its id, name or PEM file.")],
    name: Annotated[str | None, Option(help="What the team calls it.")] = None,
    namespaces: Namespaces = None,
    expires: Annotated[
        str, Option(metavar="TIME", help="How long it lasts. Run this again to renew it.")
    ] = "90d",
    as_json: options.Json = False,
) -> None:
    """Vouch for a builder's key with this machine's. Readers who trust that as a root graft its work."""
    lifetime = units.duration(expires, "--expires")
    made: list[Delegation] = []
    for registry in _connect_to_each(namespaces):
        builder = made[0].key if made else key_arguments.find(registry, key)
        made.append(registry.delegations.add(builder, name, lifetime=lifetime))
    _show(made, as_json)


def undelegate(key: key_arguments.Key, namespaces: Namespaces = None, as_json: options.Json = False) -> None:
    """Revoke a key's delegations. What it has signed stops counting."""
    revoked: list[Delegation] = []
    for registry in _connect_to_each(namespaces):
        revoked.extend(registry.delegations.revoke(key_arguments.find(registry, key)))
    _show(revoked, as_json)


def delegations(namespaces: Namespaces = None, as_json: options.Json = False) -> None:
    """List the builders that root keys vouch for."""
    _show(
        [each for registry in _connect_to_each(namespaces) for each in registry.delegations.list()], as_json
    )
