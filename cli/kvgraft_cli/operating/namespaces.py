"""The `namespace` commands."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option, Typer

import kvgraft
from kvgraft.base import units
from kvgraft_cli.common import options, output

app = Typer(help="List namespaces, and change their settings.", no_args_is_help=True)


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List the namespaces that you can read, with what each stores and may store."""
    with kvgraft.connect() as registry:
        found = [registry.quotas.get(name) for name in registry.namespaces.list()]
    rows = [("NAMESPACE", "STORED", "QUOTA", "FULL")]
    for usage in found:
        stored, quota = usage.stored_bytes, usage.quota_bytes
        limit = (
            ("-", "-")
            if quota is None
            else (units.spell_size(quota), f"{stored / quota if quota else 1:.0%}")
        )
        rows.append((usage.namespace, units.spell_size(stored), *limit))
    output.report(as_json, [asdict(usage) for usage in found], output.table(rows))


@app.command()
def learn(
    name: Annotated[str, Argument(metavar="NAME", help="The namespace.")],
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
