"""Choosing what a request grafts, of all that is on offer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvgraft_worker.engines.vllm.grafting.offer import StateOffer
from kvgraft_worker.engines.vllm.grafting.rates import Rates
from kvgraft_worker.engines.vllm.grafting.self_check import Clearance, SelfCheck


@dataclass(frozen=True, slots=True)
class Choice:
    """What a request will do if vLLM schedules it now."""

    offer: StateOffer | None = None
    clearance: Clearance = field(default_factory=Clearance)
    bypass: str | None = None


@dataclass(frozen=True, slots=True)
class Chooser:
    """Has no `standing` if the self-check is off, and no `rates` if slow loads are not declined."""

    step: int
    standing: SelfCheck | None
    rates: Rates | None

    def choose(self, offers: Sequence[StateOffer], most: int, held: int) -> Choice:
        """Take the offer that reaches furthest, up to `most` steps. If that is refused, take the next."""
        reaches = sorted(((offer.nearest(most), offer) for offer in offers), key=lambda reach: -reach[0])
        refused = Choice()
        for count, offer in reaches:
            if count * self.step <= held:
                break
            clearance = self.standing.clear(offer, count, held) if self.standing else Clearance(count)
            if clearance.refusal:
                refused = Choice(offer, clearance)
            elif clearance.steps * self.step <= held:
                return Choice(offer, clearance, "self_check")
            elif not self._is_worth_loading(offer, clearance.steps, held):
                return Choice(offer, bypass="slow_link")
            else:
                return Choice(offer, clearance)
        return refused

    def _is_worth_loading(self, offer: StateOffer, count: int, held: int) -> bool:
        if self.rates is None:
            return True
        seconds = max(map(self.rates.seconds_to_load, offer.needed(count, held // self.step)))
        return self.rates.is_worth_loading(seconds, count * self.step - held)
