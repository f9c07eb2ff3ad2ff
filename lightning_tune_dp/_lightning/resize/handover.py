"""All of a running fit that a pickle of its Trainer lacks, or that lives in the parts of one call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lightning_tune_dp._lightning.callbacks.report import TuneReportCallback
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.internals.reentry import LoopState
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.resume.draw_state import DrawStates
from lightning_tune_dp._lightning.step.rank_run import RankRun
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport import module_globals


@dataclass
class _OnRankZero:
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _OnRankZero, (None,)


class Handover:
    """Every rank makes one before a step. Rank 0's then goes to the next ranks, in one pickle with the Trainer."""

    def __init__(self, run: RankRun) -> None:
        parts = run.parts
        trainer = self._trainer = parts.trainer
        if parts.divides:
            run.training.break_off()
        parts.notices.warn_of(
            run.loading.workers.outdated()[:1],
            "{} has changed since the loader's workers started. The workers restart whenever the number of ranks "
            "changes, and see the new value from this step on, so the result differs from a fixed run's.",
        )
        self.is_taken = False
        """From then on rank 0 has no way back to it."""
        self.loops = LoopState(trainer)
        self._logged = _OnRankZero(parts.logged.hand_over())
        self._rests = run.loading.rests()
        self._seed, self._plan = parts.noise.seed, parts.plans["train"]
        self._has_drawn = parts.boundary.any_has_drawn

    def pack(self) -> None:
        """Once the call has taken its seams and hooks off."""
        trainer = self._trainer
        self.loops.leave()
        reporting = (each for each in callbacks_of(trainer) if isinstance(each, TuneReportCallback))
        self._reports = [(callback, callback.leave_ranks(stays=trainer.is_global_zero)) for callback in reporting]
        optimized = (
            each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]
        )
        parameters = dict.fromkeys((*trainer.lightning_module.parameters(), *optimized))
        self._gradients = [(each, each.grad) for each in parameters if each.grad is not None]
        self._optimizers = [(each, torch_internals.attributes_of(each)) for each in _with_inner(trainer.optimizers)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_variables": module_globals.Variables()}

    def unpack(self, rank: int) -> None:
        self.loops.arrive(rank)
        if rank == 0:
            return
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        for optimizer, attributes in self._optimizers:
            vars(optimizer).update(attributes)
        vars(self)["_variables"].settle()

    def take_up(self, run: RankRun) -> None:
        """Every rank calls this, in the new call."""
        parts, trainer = run.parts, self._trainer
        self.is_taken = True
        parts.noise.seed, parts.noise.has_drawn, parts.plans["train"] = self._seed, self._has_drawn, self._plan
        if self._logged.value is not None:
            parts.logged.take_over(self._logged.value)
        for callback, progress in self._reports:
            callback.join_ranks(trainer, progress)
        run.look_at_hooks()
        run.look_at_model()
        run.loading.take_up(self._rests)
        if started := self.loops.set_up_loaders(run.loading.request):
            moments = DrawStates(trainer, Position(trainer))
            before = moments.capture()
            for loader in started:  # starting them draws a number, which has been drawn
                iter(loader)
            moments.restore(before)


def _with_inner(candidates: Any) -> Iterator[torch.optim.Optimizer]:
    for each in candidates:
        if isinstance(each, torch.optim.Optimizer):
            yield each
            yield from _with_inner(vars(each).values())
