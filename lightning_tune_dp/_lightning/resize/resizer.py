"""Ends a call before a step when rank 0 wants other ranks, and goes on from that step in the next call."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from lightning_tune_dp._lightning.internals import reentry
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.internals.training import Fetcher
from lightning_tune_dp._lightning.resize.handover import Handover
from lightning_tune_dp._lightning.resize.running_fit import RunningFit
from lightning_tune_dp._lightning.step.rank_run import RankRun
from lightning_tune_dp._tune.growth.borrower import Borrower

borrower: ContextVar[Borrower | None] = ContextVar("borrower", default=None)
"""On rank 0, during a fit that may grow."""


class _Leaving(BaseException):
    """It passes through Lightning's loops, and is caught before Lightning would clean up."""


class Resizer:
    """On one rank, in one call."""

    def __init__(self, run: RankRun) -> None:
        self.handover: Handover | None = None
        self._run, self._parts, self._fit = run, run.parts, RunningFit(run)
        self._borrower = borrower.get()
        self._depth = 0
        """2 in the fit's own loop, as against one that a hook has started."""

    @contextmanager
    def awaited(self) -> Iterator[None]:
        trainer = self._parts.trainer
        with ExitStack() as stack:
            stack.enter_context(reentry.stage_seam(trainer).wrapped(self._go_deeper))
            stack.enter_context(Position(trainer).training.wrapped(self._go_deeper))
            stack.enter_context(self._parts.loop.batch.wrapped(self._step))
            try:
                yield
            except _Leaving:
                self._run.is_left_unfinished = True

    def go_on(self, handover: Handover) -> None:
        self._parts.trainer.strategy.join_in_mid_fit()  # type: ignore[attr-defined]
        handover.take_up(self._run)
        if self._borrower is not None:
            self._borrower.has_changed(self._fit)
        self._go_deeper(handover.loops.train_on)
        handover.loops.end_fit()

    def _go_deeper(self, run: Callable[[], Any]) -> Any:
        self._depth += 1
        try:
            return run()
        finally:
            self._depth -= 1

    def _step(self, advance: Callable[[Fetcher], None], fetcher: Fetcher) -> None:
        call, boundary = self._parts.call, self._parts.boundary
        if self._depth != 2:
            return advance(fetcher)
        if boundary.regroups or (boundary.wants_to_regroup and call.world_size == 1):
            self.handover = Handover(self._run)
            raise _Leaving
        if self._borrower is None or boundary.wants_to_regroup:
            return advance(fetcher)
        with self._fit.looking_for_draws() if self._borrower.is_measuring else nullcontext():
            start = time.perf_counter()
            advance(fetcher)
            if self._borrower.is_measuring and call.device.type == "cuda":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        boundary.wants_to_regroup = self._borrower.wants_a_change(self._fit, seconds)
        return None
