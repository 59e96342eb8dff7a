"""An engine on a schedule, with a fingerprint that is kept true."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kvgraft import schedule
from kvgraft.digest import Digest
from kvgraft.errors import InvalidInput
from kvgraft.fingerprint import CANARY, Fingerprint
from kvgraft.schedule import Step
from kvgraft_worker.base.engine import Context, Engine
from kvgraft_worker.base.prompt import Prompt
from kvgraft_worker.core import canary
from kvgraft_worker.core.tiers import MemoryTier

MOST_STEP = 65_536


def check_step(step: int) -> int:
    if type(step) is not int or not 1 <= step <= MOST_STEP:
        raise InvalidInput(f"the step must be a whole number from 1 to {MOST_STEP:,}, not {step!r}")
    return step


class Machine:
    grafts = True
    """Whether its contexts can be restored."""
    attested_canary: Digest | None = None
    """The canary, where it cannot be a field of the fingerprint."""

    def __init__(self, engine: Engine, step: int) -> None:
        self.engine = engine
        self.memory = MemoryTier()
        self._step = check_step(step)
        self._lock = threading.RLock()
        self._current = False
        self.refresh()

    def refresh(self) -> None:
        with self._lock, self.engine.working():
            self._measure(thorough=True)

    def _measure(self, *, thorough: bool) -> None:
        # If this fails half way, the old fingerprint must not serve the next call.
        self._current = False
        fields = self.engine.describe(thorough=thorough)
        verdict = canary.run(self.engine, self._step)
        self.fingerprint = Fingerprint({**fields, "step": self._step, CANARY: str(verdict.canary)})
        self._stock, self._current = verdict.stock, True

    @contextmanager
    def working(self, *, signing: bool = False) -> Iterator[None]:
        """Surrounds a call. If the model has changed under us, it gets its new fingerprint first."""
        with self._lock, self.engine.working():
            if self.engine.changed(careful=signing) or not self._current:
                self._measure(thorough=False)
            yield

    def plan(self, prompt: Prompt) -> list[Step]:
        return schedule.plan(self.fingerprint.digest, prompt, self._step)

    def open(self, capacity: int) -> Context:
        return self.engine.open(min(capacity, self.engine.context_length), stock=self._stock)

    def settings(self) -> dict[str, str]:
        """The flags with which a colleague gets this fingerprint."""
        return {**self.fingerprint.settings(), **self.engine.origin.settings}
