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
        found, learning = registry.wanted.list(), registry.namespaces.learning()
    rows = [
        ("KEY", "TOKENS", "FINGERPRINT", "STATE", "POSTS", "SINCE", "FAILURE"),
        *(
            (
                w.key[:19],
                f"{w.tokens:,}",
                w.fingerprint[:19],
                w.state,
                w.posts,
                output.when(w.created_at),
                w.failure or "",
            )
            for w in found
        ),
    ]
    empty = (
        f"Nothing is wanted in {learning.namespace}, where learning is {'on' if learning.enabled else 'off'}."
    )
    output.report(as_json, [asdict(entry) for entry in found], output.table(rows) if found else empty)
