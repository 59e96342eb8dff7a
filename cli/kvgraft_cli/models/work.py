"""The command `work`."""

import json
import signal
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

import kvgraft
from kvgraft.base import units
from kvgraft_cli.common import model_options, options, output

if TYPE_CHECKING:
    from kvgraft_worker import Worker

_IDLE_SECONDS, _OUTAGE_SECONDS = 1, 5


def _stop(*_: object) -> None:
    raise SystemExit(0)


def _deposit_one(worker: "Worker", as_json: bool) -> bool:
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
            output.note(f"warning: learning is off until an admin runs `kvgraft namespace learn {name}`")
        worker = choice.load(registry)
        output.note(f"Working in {registry.namespace} for the fingerprint {worker.fingerprint.digest:.19}")
        before = signal.signal(signal.SIGTERM, _stop)  # The prefix in hand goes back to the queue.
        try:
            while True:
                try:
                    if not _deposit_one(worker, as_json):
                        if once:
                            return
                        time.sleep(_IDLE_SECONDS)
                except kvgraft.Unreachable as error:
                    if once:
                        raise
                    output.note(f"warning: {error}")
                    time.sleep(_OUTAGE_SECONDS)
        finally:
            signal.signal(signal.SIGTERM, before)
