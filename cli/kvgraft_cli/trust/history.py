"""The commands `log` and `audit`."""

import re
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

import kvgraft
from kvgraft import IntegrityError, InvalidInput
from kvgraft_cli.common import key_arguments, options, output

AllNamespaces = Annotated[bool, Option("--all-namespaces", help="Every namespace that you can read.")]


def _print_checkpoint(registry: kvgraft.Registry, as_json: bool) -> None:
    head = registry.log.checkpoint()
    facts = {"checkpoint": head.note, "size": head.size, "verifier_key": head.verifier_key}
    output.report(as_json, facts, head.note.removesuffix("\n"))


def _table(events: list[dict[str, Any]], keys: kvgraft.Keys, *, are_reads: bool) -> str:
    """Lay out the log's entries, or reads, which have no index, key or detail."""
    columns = ["TIME", "EVENT", "NAMESPACE", "BY", "ARTIFACT"]
    if not are_reads:
        columns = ["INDEX", *columns, "KEY", "DETAIL"]
    rows = [columns]
    for event in events:
        cells = {
            "INDEX": event.get("index"),
            "TIME": output.when(event["time"]),
            "EVENT": event["event"],
            "NAMESPACE": event["namespace"],
            "BY": event["actor"],
            "ARTIFACT": event.get("artifact", "")[:19],
            "KEY": output.key_label(event["key"], keys.name_of(event["key"])) if "key" in event else "",
            "DETAIL": event.get("tag") or event.get("detail", ""),
        }
        rows.append([str(cells[column]) for column in columns])
    return output.table(rows)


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
    wanted: dict[str, Any] = {
        "artifact": artifact,
        "since": options.moment(since, "--since") if since else None,
        "until": options.moment(until, "--until") if until else None,
        "all_namespaces": all_namespaces,
    }
    with kvgraft.connect(namespace=namespace) as registry:
        if head:
            return _print_checkpoint(registry, as_json)
        signer = key_arguments.find(registry, key) if key else None
        found = registry.log.reads(**wanted) if reads else registry.log.entries(key=signer, **wanted)
    facts = [{name: value for name, value in asdict(each).items() if value is not None} for each in found]
    # Busy servers add several entries a second, which would bury the rest.
    shown = [fact for fact in facts if fact.get("event") != "turns"]
    output.report(as_json, facts, _table(shown, registry.keys, are_reads=reads))
    if len(shown) < len(facts) and not as_json:
        output.note(f"Entries for batches of turns are left out ({len(facts) - len(shown):,}): see --json.")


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
    share = 1.0 if read_data else 0.0
    if read_data_subset is not None:
        if read_data or not re.fullmatch(r"[0-9]{1,3}(\.[0-9]+)? ?%", read_data_subset):
            raise InvalidInput(
                "--read-data-subset takes a share such as 5%, and does not go with --read-data"
            )
        share = float(read_data_subset[:-1]) / 100
    with kvgraft.connect(namespace=namespace) as registry:
        if reset:
            registry.log.reset()
            # Said now, since the audit fails if the registry is gone.
            output.note(
                f"Forgot the log key, checkpoint and tag counters seen from {registry.address}. "
                "Its revocations, retirements and disputes are kept."
            )
        with output.progress("Auditing") as progress:
            report = registry.audit(
                must_exist=True, all_namespaces=namespace is None, read_data=share, progress=progress
            )
    if namespace and not report.artifacts:
        output.warn(f"the namespace {namespace} has no artifacts")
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
