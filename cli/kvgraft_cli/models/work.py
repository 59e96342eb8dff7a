"""The command `work`."""

import json
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

import kvgraft
from kvgraft.base import units
from kvgraft_cli.common import following, model_options, options, output

if TYPE_CHECKING:
    from kvgraft_worker import Depositor

_IDLE_SECONDS = 1
_OUTAGE_SECONDS = 5


def _deposit_one(worker: "Depositor", as_json: bool) -> bool:
    """Deposit the next wanted prefix. Returns False if there was none."""
    started = time.perf_counter()
    if (artifact := worker.deposit_wanted()) is None:
        return False
    seconds = round(time.perf_counter() - started, 3)
    facts = {"digest": artifact.digest, "tokens": artifact.tokens, "size": artifact.size, "seconds": seconds}
    said = f"{artifact.tokens:,} tokens, {units.spell_size(artifact.size)} of state, in {seconds:.1f} s"
    output.say(json.dumps(facts) if as_json else f"Deposited {artifact.digest:.19}: {said}")
    return True


@options.grouped
def work(
    choice: model_options.EngineChoice,
    once: Annotated[bool, Option("--once", help="Stop as soon as nothing is waiting.")] = False,
    namespace: options.Namespace = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each deposit.")] = False,
) -> None:
    """Deposit the prefixes that servers with this fingerprint want. Any number of workers can run at once."""
    with kvgraft.connect(namespace=namespace) as registry:
        registry.require_write()
        if not registry.namespaces.learning().enabled:
            name = registry.namespace
            output.warn(f"learning is off until an admin runs `kvgraft namespace learn {name}`")
        worker = choice.load_depositor(registry)
        output.note(f"Working in {registry.namespace} for the fingerprint {worker.fingerprint.digest:.19}")

        def empty_the_queue() -> float:
            while _deposit_one(worker, as_json):
                pass
            return _IDLE_SECONDS

        with following.exiting_on_sigterm():  # The prefix in hand goes back to the queue.
            if once:
                empty_the_queue()
            else:
                following.forever(empty_the_queue, outage_pause=_OUTAGE_SECONDS)
