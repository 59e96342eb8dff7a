"""The `namespace` commands."""

from typing import Annotated

from typer import Argument, Option, Typer

import kvgraft
from kvgraft.base import units
from kvgraft_cli.common import options, output

app = Typer(help="A namespace's settings.", no_args_is_help=True)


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
