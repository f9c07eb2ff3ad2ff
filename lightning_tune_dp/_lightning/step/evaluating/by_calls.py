"""An evaluation batch that every rank runs. As in training's second way, they still divide the calls of its layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.walk import elements_in
from lightning_tune_dp._lightning.step.calls.calls import Calls
from lightning_tune_dp._lightning.step.calls.cuts import Cut, LayerCall
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.team import Team
from lightning_tune_dp._ranks.internals.autograd_internals import parameters_in
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport import group
from lightning_tune_dp._ranks.transport.digests import digest

_LEAST_WORK = 2**26
"""Weights times samples. Dividing a call costs some milliseconds, which is more than a smaller one takes."""


def is_worth_dividing(layer: nn.Module, samples: int) -> bool:
    return sum(map(elements_in, parameters_in(layer))) * samples >= _LEAST_WORK


class ByCalls(Calls):
    """For one pass over a loader. Every rank makes one."""

    def __init__(self, parts: Parts, reach: Reach) -> None:
        super().__init__(parts, reach, Team(parts.call, alone=False))
        strategy: Any = parts.trainer.strategy
        if parts.trainer.state.fn != "fit":
            group.connect(parts.call.device, strategy.timeout or group.DEFAULT_TIMEOUT)

    @contextmanager
    def of_batch(self, samples: int) -> Iterator[None]:
        parts, stage = self._parts, self._reach.stage
        parts.steps_so_far[stage] += 1
        with self.divided(samples, None, parts.steps_so_far[stage]):
            yield
        parts.boundary.meet()  # or a call that one rank has made alone could be matched with one of the next batch

    def _meet(self, place: object, own: Any) -> list[Any] | None:
        """A rank that has drawn by itself, as for a picture, has other noise in its inputs from then on."""
        return super()._meet((place, digest(RandomState.capture(self.team.device).states)), own)

    def _cut_for(self, call: LayerCall, key: tuple[Any, ...], place: object) -> Cut | None:
        """Dropout in a divided call would draw other numbers than on one device."""
        cut = super()._cut_for(call, key, place) if is_worth_dividing(call.layer, self._samples) else None
        return None if cut is None or cut.has_dropout else cut
