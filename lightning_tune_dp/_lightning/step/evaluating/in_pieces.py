"""An evaluation batch in pieces. They all run on the batch's rank, which needs no other if they must be smaller."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_tune_dp._lightning.data.batch import Batch
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.step.calls.calls import Calls
from lightning_tune_dp._lightning.step.candidate import Candidate
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._lightning.step.step import Step
from lightning_tune_dp._lightning.step.team import Team
from lightning_tune_dp._upstream import Seam


def in_one_piece(run_batch: Callable[..., None], fetched: Any, *args: Any) -> None:
    run_batch(Batch(fetched).whole(), *args)


class InPieces:
    """For one pass over a loader, in the place of Lightning's function that runs a batch."""

    def __init__(self, parts: Parts, reach: Reach, run_batch: Callable[..., None]) -> None:
        self._parts, self._reach, self._run_batch = parts, reach, run_batch
        self._candidate = Candidate(parts, reach)
        self._calls = Calls(parts, reach, Team(parts.call, alone=True))

    def __call__(self, fetched: Any, position: int, index: int, iterator: Any) -> None:
        parts, stage = self._parts, self._reach.stage
        parts.steps_so_far[stage] += 1
        step = Step(parts, self._candidate, self._calls, Batch(fetched), parts.steps_so_far[stage])

        def run(users_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
            step.take(lambda part: users_step(part, *args), batch, index, position)
            return step.run()

        with ExitStack() as stack:
            stack.enter_context(Seam(parts.trainer.strategy, f"{stage}_step").wrapped(run))
            self._run_batch(step.open(stack), position, index, iterator)
