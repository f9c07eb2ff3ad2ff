"""What a search has found out about sharing, in plain words."""

from collections import Counter

from lightning_tune_dp._log import log
from lightning_tune_dp._tune.packing.measurements import Search
from lightning_tune_dp._tune.packing.policy import SHORTAGES, Policy

_ORDINALS = ("a second", "a third", "a fourth", "a fifth", "a sixth", "a seventh", "an eighth", "a ninth", "a tenth")


class Findings:
    """A verdict is told when it falls. If there has been none, the end of the search says how far it came."""

    def __init__(self, *, on_cards: bool) -> None:
        self._device = "card" if on_cards else "core"
        self._work = [1.0]
        self._shortages: Counter[str] = Counter()
        self._told: set[int] = set()

    def note(self, search: Search, policy: Policy) -> None:
        if len(policy.work) != len(self._work) or any(len(each.seats) > len(policy.work) for each in search.devices):
            self._shortages.clear()
        self._work = policy.work
        if (gain := policy.gain_of_one_more) is not None:
            outcome = "made them slower" if gain < 0.95 else "gained nothing" if gain < 1.02 else "gained under 10%"
            self._tell(f"{self._one_more} {outcome}")
        elif search.waiting and (fullest := max(search.devices, key=lambda each: len(each.seats), default=None)):
            obstacle = policy.obstacle(fullest, starting=0)
            self._shortages.update([obstacle] if obstacle in SHORTAGES else [])

    def conclude(self) -> None:
        if self._shortages:
            self._tell(f"{self._shortages.most_common(1)[0][0]} left no room for {self._one_more}")
        elif len(self._work) > 1:
            self._tell(f"the search ended before {self._one_more} was measured")

    @property
    def _one_more(self) -> str:
        return _ORDINALS[len(self._work) - 1] if len(self._work) <= len(_ORDINALS) else "one more"

    def _tell(self, why_no_more: str) -> None:
        if (trials := len(self._work)) in self._told:
            return
        self._told.add(trials)
        if trials == 1:
            log.info("Each trial has a %s to itself; %s.", self._device, why_no_more)
        else:
            work = self._work[-1]
            log.info("%d trials on each %s do %.1f times the work of one; %s.", trials, self._device, work, why_no_more)
