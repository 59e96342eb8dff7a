"""The command `web`."""

import json
from typing import Annotated

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput
from kvgraft_cli.common import options, output


def web(
    folder: Annotated[
        str | None, Argument(metavar="FOLDER", help="A registry's folder. Default: the current registry.")
    ] = None,
    listen: Annotated[str, Option(help="A loopback host:port. Port 0 picks a free one.")] = "127.0.0.1:7480",
    as_json: options.Json = False,
) -> None:
    """Open a console on the embedded registry, for this machine's browser. It only reads."""
    from kvgraft_registry import startup

    address = folder or kvgraft.default_address()
    if "://" in address:
        raise InvalidInput(
            f"{address} is a server: name a folder, or have its operator run `kvgraft serve --web`"
        )
    if not folder:
        kvgraft.connect().close()  # The first use makes it.

    def announce(facts: dict[str, str]) -> None:
        output.say(json.dumps(facts) if as_json else "Serving {database} at {web}".format(**facts))

    startup.web(address, listen, announce)
