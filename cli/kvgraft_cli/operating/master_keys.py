"""The `master-key` commands. Like `migrate`, they work on the catalog itself."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option, Typer

from kvgraft_cli.common import options, output

app = Typer(help="List the master keys that open a catalog, and retire one.", no_args_is_help=True)

Given = Annotated[
    list[str] | None,
    Option(
        "--master-key",
        envvar="KVGRAFT_MASTER_KEY",
        metavar="FILE",
        help="A master key that the registry uses: a file, or a KMS key's ARN.",
    ),
]


@app.command()
def ls(database: options.Database = None, given: Given = None, as_json: options.Json = False) -> None:
    """List the master keys that open a catalog."""
    from kvgraft_registry import startup

    uses = startup.list_master_keys(database, options.split_commas(given))
    rows = [(use.id, use.data_keys, "yes" if use.given else "no") for use in uses]
    table = output.table([("MASTER KEY", "DATA KEYS", "GIVEN"), *rows])
    output.report(as_json, [asdict(use) for use in uses], table)


@app.command()
def retire(
    key: Annotated[str, Argument(metavar="KEY", help="The outgoing key: its file, or its id from `ls`.")],
    database: options.Database = None,
    given: Given = None,
    as_json: options.Json = False,
) -> None:
    """Stop a master key from opening a catalog. It needs the key that stays, and checks that first."""
    from kvgraft_registry import startup

    retired = startup.retire_master_key(database, options.split_commas(given), key)
    output.report(as_json, {"retired": retired}, f"Retired the master key {retired}")
