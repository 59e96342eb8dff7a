"""The `cache` commands."""

from dataclasses import asdict

from typer import Typer

import kvgraft
from kvgraft.base import units
from kvgraft_cli.common import options, output

app = Typer(help="This machine's cache of what it has pulled and grafted.", no_args_is_help=True)


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List the cached artifacts, last used first."""
    cache = kvgraft.Cache()
    found = cache.list()
    usage = cache.usage()
    rows = [
        (
            each.digest[:19],
            each.model or "-",
            output.first_few(each.sources, 2) or "-",
            f"{each.tokens:,}",
            f"{units.spell_size(each.cached_size)} of {units.spell_size(each.size)}",
            output.when(each.used_at),
        )
        for each in found
    ]
    lines = []
    if rows:
        lines.append(output.table([("DIGEST", "MODEL", "FILES", "TOKENS", "CACHED", "LAST USED"), *rows]))
    lines.append(f"{usage.folder} holds {units.spell_size(usage.size)} of {units.spell_size(usage.limit)}")
    output.report(as_json, asdict(usage) | {"artifacts": [asdict(each) for each in found]}, "\n".join(lines))


@app.command()
def clear(as_json: options.Json = False) -> None:
    """Empty the cache. No registry is touched, not even the embedded one."""
    freed = kvgraft.Cache().clear()
    output.report(as_json, {"freed_bytes": freed}, f"Freed {units.spell_size(freed)}")
