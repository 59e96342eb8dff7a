"""The commands `log` and `audit`."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Option

import kvgraft
from kvgraft.base import canonical
from kvgraft.errors import IntegrityError, InvalidInput
from kvgraft.formats import checkpoint
from kvgraft.formats.keys import KeyId
from kvgraft.formats.reference import Reference
from kvgraft.rpc.service import pages
from kvgraft.v1 import registry_pb2 as pb
from kvgraft_cli.common import options, output
from kvgraft_cli.trust import keys

AllNamespaces = Annotated[bool, Option("--all-namespaces", help="Every namespace that you can read.")]


def _entries(registry: kvgraft.Registry, namespace: str) -> list[dict[str, Any]]:
    """All that the caller may see. The whole tree is checked, so nothing is forged or left out."""
    watch = registry._connection.log
    entries = [entry for entry in watch.walk(namespace, watch.sync(namespace)[1], 0, []) if entry.body]
    hidden = ("salt", "envelope")
    return [
        {"index": e.index, "event": e.leaf.event}
        | {k: v for k, v in canonical.plain(e.body).items() if k not in hidden}
        for e in entries
    ]


def _reads(registry: kvgraft.Registry, request: pb.ListReadsRequest) -> Iterator[dict[str, Any]]:
    for page in pages(registry._connection.service, request, pb.ListReadsResponse):
        for read in page.reads:
            facts = {name: getattr(read, name) for name in ("time", "actor", "artifact")}
            yield {"event": read.purpose, "namespace": request.namespace, **facts}


def _artifacts(registry: kvgraft.Registry, wanted: str | None) -> list[str]:
    """A digest need not exist any more. A tag stands for what it holds now."""
    if wanted is None:
        return [""]
    return (
        [digest]
        if (digest := Reference.parse(wanted, registry.namespace).digest)
        else [a.digest for a in registry.inspect(wanted)]
    )


def _print_checkpoint(registry: kvgraft.Registry, as_json: bool) -> None:
    key, head = registry._connection.log.sync(registry.namespace)
    facts = {
        "checkpoint": head.note,
        "size": head.size,
        "verifier_key": checkpoint.verifier_key(head.origin, key),
    }
    output.report(as_json, facts, head.note.removesuffix("\n"))


def log(
    artifact: Annotated[
        str | None, Option(metavar="REF", help="Only this artifact, even if deleted.")
    ] = None,
    key: Annotated[str | None, Option(help="Only what this key signed, or what befell it.")] = None,
    since: Annotated[
        str | None, Option(metavar="TIME", help="A date such as 2026-01-31, or an age such as 7d.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="As --since.")] = None,
    namespace: options.Namespace = None,
    all_namespaces: AllNamespaces = False,
    reads: Annotated[bool, Option("--reads", help="Show who pulled or grafted, instead of changes.")] = False,
    head: Annotated[bool, Option("--checkpoint", help="Print the signed checkpoint instead.")] = False,
    as_json: options.Json = False,
) -> None:
    """List the registry's history."""
    if reads and key:
        raise InvalidInput("reads are made with tokens, not keys: leave out --key")
    start = options.moment(since, "--since").timestamp() if since else 0
    end = options.moment(until, "--until").timestamp() if until else math.inf
    found: list[dict[str, Any]] = []
    with kvgraft.connect(namespace=namespace) as registry:
        if head:
            return _print_checkpoint(registry, as_json)
        signer, policy = keys.find(registry, key) if key else None, registry._connection.home.policy()
        own = Reference.parse(artifact, registry.namespace).namespace if artifact else registry.namespace
        digests = tuple(_artifacts(registry, artifact))
        for name in registry._connection.namespaces() if all_namespaces else [own]:
            if not reads:
                found += _entries(registry, name)
            for digest in digests if reads else ():
                found += _reads(
                    registry, pb.ListReadsRequest(namespace=name, artifact=digest, since=start, until=end)
                )
    # Key events are seen from every namespace.
    found = found if reads else [row for _, row in sorted({row["index"]: row for row in found}.items())]
    found = [
        row
        for row in found
        if start <= row["time"] < end
        and row.get("artifact", "").startswith(digests)
        and signer in (None, row.get("key"))
    ]
    rows = [("INDEX", "TIME", "EVENT", "NAMESPACE", "BY", "ARTIFACT", "KEY", "DETAIL")]
    for row in found:
        row["time"] = datetime.fromtimestamp(row["time"], UTC)
        named = policy.describe(KeyId(row["key"])) if "key" in row else ""
        what = row.get("artifact", "")[:19], named, row.get("tag") or row.get("detail", "")
        rows.append(
            (
                row.get("index", ""),
                output.when(row["time"]),
                row["event"],
                row["namespace"],
                row["actor"],
                *what,
            )
        )
    output.report(as_json, found, output.table(row[1:6] if reads else row for row in rows))


def audit(
    read_data: Annotated[bool, Option("--read-data", help="Also download and hash every chunk.")] = False,
    read_data_subset: Annotated[str | None, Option(metavar="N%", help="Hash a random share of them.")] = None,
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Default: all that you can read.")
    ] = None,
    reset: Annotated[
        bool,
        Option(
            "--reset", help="First forget the log key, checkpoint and tag counters seen from this registry."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check the log, and the catalog, tags, signatures and chunks against it."""
    share = float(read_data)
    if read_data_subset is not None:
        if read_data or not re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)? ?%", read_data_subset):
            raise InvalidInput(
                "--read-data-subset takes a share such as 5%, and does not go with --read-data"
            )
        share = float(read_data_subset[:-1]) / 100
    with kvgraft.connect(namespace=namespace) as registry, output.progress("Auditing") as progress:
        if reset:
            registry._connection.log.reset()
        report = registry.audit(all_namespaces=namespace is None, read_data=share, progress=progress)
    if namespace and not report.artifacts:
        output.note(f"warning: the namespace {namespace} has no artifacts")
    facts = asdict(report) | {"findings": [asdict(f) | {"remedy": f.remedy} for f in report.findings]}
    lines = [f"{f.kind}: {f.subject}: {f.problem}\n  {f.remedy}" for f in report.findings]
    lines.append(
        f"Checked {report.log_entries:,} log entries, {output.counted(report.artifacts, 'artifact')} and "
        f"{output.counted(report.chunks, 'chunk')}, of which {report.chunks_read:,} were hashed."
        + ("" if report.findings else " Nothing is wrong.")
    )
    output.report(as_json, facts, "\n".join(lines))
    if report.findings:
        raise IntegrityError(f"the audit has {output.counted(len(report.findings), 'finding')}")
