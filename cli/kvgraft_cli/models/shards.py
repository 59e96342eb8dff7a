"""Work that is shared out: `deposit --shard`, and the command `rebuild`."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import kvgraft
from kvgraft import InvalidInput, NotFound
from kvgraft_cli.common import model_options, options, output

if TYPE_CHECKING:
    from kvgraft_worker import CorpusOutcome


def parse(given: str) -> tuple[int, int]:
    """Parse --shard into the share's number and the number of shares."""
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", given)
    if not found or int(found[1]) >= int(found[2]):
        raise InvalidInput(f"--shard is I/N with I from 0 to N-1, such as 0/4, not {given!r:.40}")
    return int(found[1]), int(found[2])


def _print_outcome(outcome: "CorpusOutcome") -> None:
    detail = outcome.reason or outcome.digest or outcome.tag
    output.note(f"{outcome.file or outcome.tag}: {outcome.status}: {detail}")


def run(work: Callable[..., list["CorpusOutcome"]], noun: str, as_json: bool) -> None:
    """Do a share of the work, and print its outcomes. A failure fails the command only at the end."""
    with output.progress("Depositing") as progress:
        outcomes = work(on_outcome=_print_outcome, progress=progress)
    rows = [
        {name: value for name, value in asdict(each).items() if value or (name == "tag" and each.digest)}
        for each in outcomes
    ]
    counts = Counter(outcome.status for outcome in outcomes)
    said = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "none in this shard"
    output.report(as_json, {"counts": counts, f"{noun}s": rows}, f"{noun.capitalize()}s: {said}")
    if failed := counts["failed"]:
        raise InvalidInput(f"{output.counted(failed, noun)} could not be deposited")


@options.grouped
def rebuild(
    choice: model_options.EngineChoice,
    pattern: Annotated[
        str | None,
        Argument(metavar="PATTERN", help="A name, or name:tag with wildcards, such as 'docs:hr--*'."),
    ] = None,
    learned: Annotated[
        bool, Option("--learned", help="Make the prefixes that were learned for other fingerprints.")
    ] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Only share I, from 0, of N shares.")] = "0/1",
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Make every matching tag, or every learned prefix, for this machine. What is made already is skipped."""
    from kvgraft_worker import rebuild_learned, rebuild_tags

    share = parse(shard)
    if learned == (pattern is not None):
        raise InvalidInput("give either a PATTERN of tags, or --learned")
    with kvgraft.connect(namespace=namespace) as registry:
        if pattern is None:
            registry.require_write()
            return run(
                partial(rebuild_learned, choice.load_depositor(registry), shard=share), "artifact", as_json
            )
        if not any(row.tags for row in registry.artifacts(pattern)):
            raise NotFound(f"no tag matches {pattern}: see `kvgraft ls`")
        # A pattern is no valid tag, so any name in its namespace stands for it.
        registry.require_write(f"{pattern.partition('/')[0]}/any" if "/" in pattern else None)
        run(partial(rebuild_tags, choice.load_depositor(registry), pattern, shard=share), "tag", as_json)
