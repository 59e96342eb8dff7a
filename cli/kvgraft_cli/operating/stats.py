"""The command `stats`."""

from dataclasses import asdict
from datetime import timedelta
from enum import StrEnum
from typing import Annotated

from typer import Option

import kvgraft
from kvgraft.base import units
from kvgraft.types import Stats
from kvgraft_cli.common import options, output


class By(StrEnum):
    """The values of --by."""

    NAMESPACE = "namespace"
    ARTIFACT = "artifact"
    FINGERPRINT = "fingerprint"
    DAY = "day"


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _not_computed(row: Stats) -> int:
    return row.tokens_from_memory + row.tokens_from_registry


def _headline(row: Stats) -> list[tuple[str, str]]:
    def share(tokens: int) -> str:
        return f"{units.spell_share(tokens, row.prompt_tokens)} ({tokens:,})"

    if not row.prompt_tokens:
        return [("Not computed", "no prompt was reported")]
    return [
        (
            "Not computed",
            f"{share(_not_computed(row))} of {output.counted(row.prompt_tokens, 'prompt token')}",
        ),
        ("  from the registry", share(row.tokens_from_registry)),
        ("  from workers' memory", share(row.tokens_from_memory)),
    ]


def _summary(row: Stats) -> str:
    missed = sum(row.misses.values())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in row.misses.items())
    unique = row.unique_size or 0
    shared = f", so sharing saves {1 - unique / row.size:.0%}" if row.size else ""
    tokens = output.counted(row.tokens_grafted, "token")
    lines = [
        *_headline(row),
        ("Hits", f"{row.hits:,}"),
        ("Misses", f"{missed:,}: {reasons}" if missed else "0"),
        ("Grafted", f"{tokens}, which took {_time(row.seconds_saved)} to deposit"),
        ("Artifacts", f"{row.artifacts:,}, of {units.spell_size(row.size)}"),
        ("Distinct", f"{units.spell_size(unique)}{shared}"),
        ("Stored", f"{units.spell_size(row.stored_bytes or 0)}, after compression"),
    ]
    if row.unneeded_bytes:
        lines.append(("Awaiting gc", units.spell_size(row.unneeded_bytes)))
    lines.append(("Never read", f"{row.unread_artifacts:,}, of {units.spell_size(row.unread_size)}"))
    return f"{row.namespace}\n{output.table(lines, '  ')}"


def _row(row: Stats) -> tuple[str, ...]:
    return (
        row.namespace,
        " ".join([row.key[:19], *row.tags]),
        units.spell_share(_not_computed(row), row.prompt_tokens),
        units.spell_share(row.tokens_from_registry, row.prompt_tokens),
        f"{row.hits:,}",
        f"{sum(row.misses.values()):,}",
        f"{row.tokens_grafted:,}",
        _time(row.seconds_saved),
        f"{row.artifacts:,}",
        units.spell_size(row.size),
        f"{row.unread_artifacts:,}",
    )


def stats(
    by: Annotated[By, Option(help="What each row is.")] = By.NAMESPACE,
    since: Annotated[
        str | None, Option(metavar="TIME", help="Count use from this day on, such as 2026-01-31 or 30d.")
    ] = None,
    unread: Annotated[bool, Option("--unread", help="List the artifacts that were never read.")] = False,
    namespace: options.Namespace = None,
    all_namespaces: Annotated[bool, Option("--all-namespaces", help="Each that you can read.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the share of prompt tokens that were not computed, and what is stored for it."""
    if unread:
        by = By.ARTIFACT
    start = options.moment(since, "--since") if since else None
    with kvgraft.connect(namespace=namespace) as registry:
        found = registry.stats(by.value, since=start, all_namespaces=all_namespaces)
    rows = [row for row in found if row.unread_artifacts or not unread]
    header = (
        "NAMESPACE",
        by.upper(),
        "NOT COMPUTED",
        "FROM REGISTRY",
        "HITS",
        "MISSES",
        "GRAFTED",
        "SAVED",
        "ARTIFACTS",
        "SIZE",
        "NEVER READ",
    )
    text = "\n".join(map(_summary, rows)) if by is By.NAMESPACE else output.table([header, *map(_row, rows)])
    output.report(as_json, [asdict(row) for row in rows], text)
