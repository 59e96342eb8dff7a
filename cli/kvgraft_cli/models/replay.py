"""The command `replay`."""

import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kvgraft
from kvgraft import (
    FingerprintMismatch,
    IntegrityError,
    InvalidInput,
    KvgraftError,
    NotFound,
    Unreachable,
)
from kvgraft_cli.common import key_arguments, model_options, options, output

if TYPE_CHECKING:
    from kvgraft_worker import Replayed

FOLLOW_SECONDS = 10
_POLLS_BEFORE_A_RETRY = 30


def _line(result: "Replayed") -> str:
    if not result.matches:
        return f"DISPUTED {result.digest}: it first differs at step {result.step}, in {result.tensor}"
    notes = ["signed anew"] * result.adopted + [f"signed the tag {tag} anew" for tag in result.tags]
    if result.own_deposit and not notes:
        notes.append("this key deposited it, so its own replay does not count for a policy")
    return f"Replayed {result.digest}: every chunk is equal" + "".join(f"; {note}" for note in notes)


def _due(
    registry: kvgraft.Registry, namespaces: list[str], mine: kvgraft.Fingerprint, signer: str | None
) -> Iterator[str]:
    """The registry knows what each key has signed, so a restart goes on where it stopped."""
    pending: dict[str, Any] = {"fingerprint": mine.digest, "not_replayed_by": registry.keys.own().key}
    for namespace in namespaces:
        rows = registry.artifacts(f"{namespace}/", signed_by=signer, **({} if signer else pending))
        yield from (f"{namespace}/{row.digest}" for row in rows if row.kind == "state")


@options.grouped
def replay(
    choice: model_options.EngineChoice,
    reference: Annotated[
        str | None, Argument(metavar="REF", help="A tag or a digest.", autocompletion=options.tags)
    ] = None,
    pending: Annotated[
        bool, Option("--pending", help="All of this fingerprint that this key has not replayed.")
    ] = False,
    follow: Annotated[bool, Option("--follow", help="With --pending: keep waiting for more.")] = False,
    signed_by: Annotated[
        str | None, Option(metavar="KEY", help="All that this key signed, in every namespace unless -n.")
    ] = None,
    adopt: Annotated[
        bool, Option("--adopt", help="With --signed-by: sign what is right, and its tags, anew.")
    ] = False,
    before: Annotated[
        str | None, Option(metavar="TIME", help="With --adopt: only what was logged before this.")
    ] = None,
    namespace: options.Namespace = None,
    as_json: options.Json = False,
) -> None:
    """Compute artifacts again, and sign that they are right or dispute them."""
    if (reference is not None) + pending + (signed_by is not None) != 1:
        raise InvalidInput("give one of: a reference, --pending, or --signed-by KEY")
    if (follow and not pending) or (adopt and not signed_by) or (before and not adopt):
        raise InvalidInput(
            "--follow goes with --pending, --adopt with --signed-by, and --before with --adopt"
        )
    cutoff = options.moment(before, "--before") if before else None
    results: list[Replayed] = []
    failed: dict[str, KvgraftError] = {}
    with kvgraft.connect(namespace=namespace) as registry:
        signer = key_arguments.find(registry, signed_by) if signed_by else None
        if reference is not None:
            registry.inspect(reference)
        worker = choice.load(registry)

        def run(target: str) -> None:
            with output.progress("Replaying") as progress:
                result = worker.replay(
                    target, adopt=signer if adopt else None, before=cutoff, progress=progress
                )
            if not follow:
                results.append(result)
            if follow or not as_json:
                output.say(json.dumps(asdict(result)) if as_json else _line(result))

        def run_all() -> None:
            # A key's end reaches every namespace, so its recovery does too.
            names = registry.namespaces.list() if signer and not namespace else [registry.namespace]
            for target in _due(registry, names, worker.fingerprint, signer):
                try:
                    if target not in failed:
                        run(target)
                except NotFound:
                    pass  # It was removed meanwhile.
                except (IntegrityError, InvalidInput, FingerprintMismatch) as error:
                    failed[target] = error  # One artifact must not hold up the rest.
                    output.note(f"warning: cannot replay {target}: {str(error).splitlines()[0]}")

        for poll in itertools.count(1) if follow else ():
            try:
                run_all()
            except Unreachable as error:
                output.note(f"warning: {error}")
            if poll % _POLLS_BEFORE_A_RETRY == 0:
                failed.clear()
            time.sleep(FOLLOW_SECONDS)
        run_all() if reference is None else run(reference)

    if as_json:
        facts = [asdict(result) for result in results]
        output.emit_json(
            facts[0] if reference else {"replayed": facts, "failed": {d: str(e) for d, e in failed.items()}}
        )
    elif not results and not failed:
        output.say("Nothing to replay.")
    if wrong := [result for result in results if not result.matches]:
        more = f", and so do {len(wrong) - 1} more" if len(wrong) > 1 else ""
        raise IntegrityError(
            f"{wrong[0].digest:.19} differs from this machine's computation at step {wrong[0].step}, in "
            f"{wrong[0].tensor}{more}; the dispute is recorded"
        )
    if failed:
        raise next(iter(failed.values()))
