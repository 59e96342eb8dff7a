"""The commands `gc` and `quota`."""

from collections.abc import Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option

import kvgraft
from kvgraft.base import units
from kvgraft.types import Removal
from kvgraft_cli.common import options, output


def _age(time: datetime) -> str:
    return f"{output.counted(max((datetime.now(UTC) - time).days, 0), 'day')} ago"


def _row(removal: Removal, rule_texts: Mapping[str, str]) -> tuple[str, ...]:
    return (
        f"{removal.namespace}/{removal.digest}",
        ", ".join(removal.tags or (f"(once {name})" for name in removal.names)) or "-",
        _age(removal.created_at),
        _age(removal.used_at),
        units.spell_size(removal.size),
        " and ".join(rule_texts.get(rule, "learned, and unused") for rule in removal.rules),
    )


def gc(
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    keep_last: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Keep only the newest N of each name, or each file of a corpus."),
    ] = None,
    unused_for: Annotated[
        str | None,
        Option(metavar="TIME", help="Remove artifacts that nobody has used for this long, such as 30d."),
    ] = None,
    namespace: options.Namespace = None,
    all_namespaces: Annotated[
        bool, Option("--all-namespaces", help="Apply retention to every namespace.")
    ] = False,
    sweep: Annotated[
        bool, Option("--sweep", help="Also remove objects that the catalog does not know.")
    ] = False,
    grace: Annotated[str, Option(metavar="TIME", help="The sweep spares objects younger than this.")] = "1d",
    adopt_store: Annotated[
        bool, Option("--adopt-store", help="Sweep a store that is another catalog's, or newer than this one.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Free the chunks that nothing needs, in every namespace that you administer.

    Retention applies to one namespace. With both of its rules, what either keeps is kept.
    """
    with kvgraft.connect(namespace=namespace) as registry:
        done = registry.collect(
            dry_run=dry_run,
            keep_last=keep_last,
            unused_for=None if unused_for is None else units.duration(unused_for, "--unused-for"),
            all_namespaces=all_namespaces,
            sweep=sweep,
            grace=units.duration(grace, "--grace"),
            adopt_store=adopt_store,
        )
    verb = "Would remove" if dry_run else "Removed"
    counts = [output.counted(done.artifacts, "artifact"), output.counted(done.chunks, "chunk")]
    if sweep:
        counts.append(output.counted(done.orphans, "orphan"))
    lines = []
    if done.removals:
        rule_texts = {
            "keep-last": f"not among the last {keep_last}",
            "unused-for": f"unused for {unused_for}",
        }
        header = ("ARTIFACT", "TAGS", "CREATED", "LAST USED", "SIZE", "RULE")
        lines.append(output.table([header, *(_row(removal, rule_texts) for removal in done.removals)]))
    freed = units.spell_size(done.chunk_bytes + done.orphan_bytes)
    lines.append(f"{verb} {', '.join(counts)}: {freed} of {registry.address}")
    output.report(as_json, asdict(done) | {"dry_run": dry_run}, "\n".join(lines))


def quota(
    size: Annotated[str | None, Argument(help="A new quota such as 500GB, or none.")] = None,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Show what a namespace stores, or set its quota."""
    with kvgraft.connect(namespace=namespace) as registry:
        if size is not None:
            registry.quotas.set(None if size == "none" else units.size(size, "the quota"))
        usage = registry.quotas.get()
    stored = units.spell_size(usage.stored_bytes)
    against = "with no quota" if usage.quota_bytes is None else f"of {units.spell_size(usage.quota_bytes)}"
    output.report(
        as_json, asdict(usage), f"{usage.namespace} stores {stored} {against} in {registry.address}"
    )
