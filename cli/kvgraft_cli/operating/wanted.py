"""The command `wanted`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import kvgraft
from kvgraft_cli.common import options, output


def wanted(
    drop: Annotated[
        list[str] | None, Option(metavar="KEY", help="Drop this one from the queue. Can be repeated.")
    ] = None,
    drop_all: Annotated[bool, Option("--drop-all", help="Empty the queue.")] = False,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """List the prefixes that servers want computed, or drop them."""
    with kvgraft.connect(namespace=namespace) as registry:
        if drop or drop_all:
            keys = registry.wanted.clear() if drop_all else [registry.wanted.drop(key) for key in drop or ()]
            return output.report(as_json, {"dropped": keys}, f"Dropped {len(keys):,} from the queue")
        found = registry.wanted.list()
        learning = registry.namespaces.learning()
    if found:
        rows = [
            (
                prefix.key[:19],
                f"{prefix.tokens:,}",
                prefix.fingerprint[:19],
                prefix.state,
                prefix.posts,
                output.when(prefix.created_at),
                prefix.failure or "",
            )
            for prefix in found
        ]
        text = output.table([("KEY", "TOKENS", "FINGERPRINT", "STATE", "POSTS", "SINCE", "FAILURE"), *rows])
    else:
        state = "on" if learning.enabled else "off"
        text = f"Nothing is wanted in {learning.namespace}, where learning is {state}."
    output.report(as_json, [asdict(prefix) for prefix in found], text)
