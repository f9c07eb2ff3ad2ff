"""What the borrower of devices needs to know of a fit."""

import math
import sys
from contextlib import AbstractContextManager, nullcontext

import torch

from lightning_tune_dp._lightning.data import dealing, in_order, loaders
from lightning_tune_dp._lightning.data.passes import PassLoader
from lightning_tune_dp._lightning.effects import unguarded_hooks
from lightning_tune_dp._lightning.effects.user_code import Reading
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.internals.sending import callbacks_of
from lightning_tune_dp._lightning.resize.draws import Draws
from lightning_tune_dp._lightning.step.rank_run import RankRun
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import cards
from lightning_tune_dp._ranks.transport import unpicklable
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.growth.borrower import CannotGrowError

_LATE_IMPORTS = ("torch.", "torchmetrics.", "lightning_tune_dp._lightning.")
"""What rank 0 has imported of those on its way, a new rank would import in its first step, while all wait."""


class RunningFit:
    def __init__(self, run: RankRun) -> None:
        self._run, self._parts, self._trainer = run, run.parts, run.parts.trainer
        self._position, self._draws, this = Position(self._trainer), Draws(run.parts), trial.current()
        has_fixed_pieces = run.parts.piece_size is not None and not run.parts.piece_size.is_automatic
        self._is_automatic = this is not None and this.reservation.is_automatic
        self._must_not_draw = self._is_automatic and not has_fixed_pieces
        run.parts.plans["train"].draws_as_one_device |= self._must_not_draw

    def looking_for_draws(self) -> AbstractContextManager[None]:
        return self._draws.watched() if self._must_not_draw else nullcontext()

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def steps_in_a_group(self) -> int:
        return self._trainer.accumulate_grad_batches

    @property
    def batches_so_far(self) -> int:
        return self._position.batches_so_far

    @property
    def steps_left(self) -> float:
        trainer, limits = self._trainer, [math.inf]
        if trainer.max_steps >= 0:
            limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        if (trainer.max_epochs or -1) >= 0:
            epochs = (trainer.max_epochs or 0) - trainer.current_epoch
            limits.append(epochs * trainer.num_training_batches - self._position.batches_done)
        return min(limits)

    @property
    def pieces(self) -> int:
        """Without a size, slices keep two samples, since code such as `squeeze()` counts on several."""
        found = [each for each in lightning_data.loaders_of(self._trainer.fit_loop) if isinstance(each, PassLoader)]
        if not found:
            return sys.maxsize  # `check` has the reason why it cannot grow
        samples, piece_size = min(each.largest_batch for each in found), self._parts.piece_size
        if (size := piece_size.size(training=True) if piece_size else None) is None:
            return max(samples // 2, 1)
        return len(dealing.cut(samples, size, self._parts.smallest_piece()))

    def gb_for_a_new_rank(self) -> float:
        return torch.cuda.max_memory_reserved() / cards.GB + self._gb_for_joining() + cards.CONTEXT_GB

    def _gb_for_joining(self) -> float:
        """DDP's buckets."""
        trained = (each for each in self._trainer.lightning_module.parameters() if each.requires_grad)
        return sum(each.nbytes for each in trained) / cards.GB if self._parts.call.world_size == 1 else 0.0

    def check(self) -> list[str]:
        if reason := self._obstacle():
            raise CannotGrowError(reason)
        trainer = self._trainer
        contents = {"model": trainer.lightning_module, "datamodule": getattr(trainer, "datamodule", None)}
        contents |= {"callbacks": callbacks_of(trainer), "loggers": trainer.loggers, "optimizers": trainer.optimizers}
        contents |= {"train_dataloader": trainer.train_dataloader, "val_dataloaders": trainer.val_dataloaders}
        workers = map(torch_internals.workers_of, lightning_data.loaders_of(self._position.loops["val"]))
        modules, culprit = unpicklable.rehearse(contents, leaving_out=[trainer, *workers])
        if culprit:
            raise CannotGrowError(f"new ranks get a copy of the running fit, and {culprit} cannot be pickled.")
        return [*modules, *(name for name in list(sys.modules) if name.startswith(_LATE_IMPORTS))]

    def _obstacle(self) -> str:
        parts, strategy = self._parts, self._trainer.strategy
        if (this := trial.current()) and this.obstacle_to_growth:
            return this.obstacle_to_growth
        if not self._run.loading.may_deal:
            return "with `use_distributed_sampler=False` each new rank would add to the batch."
        for loader in lightning_data.loaders_of(self._trainer.fit_loop):
            if not isinstance(loader, PassLoader) or loaders.length_of(loader) is None:
                return (
                    "new ranks could not take up its training loader in mid-epoch. That needs a plain DataLoader "
                    "with a length, over a dataset with indices that is not sharded by hand."
                )
            if loader.original.num_workers and in_order.try_out(loader.original, parts.call.device)[0]:
                return f"{in_order.REASON}, and new ranks' workers would start over."
        if outdated := self._run.loading.workers.outdated():
            return (
                f"`{outdated[0]}` has changed since the loader's workers started. Those workers still use the old "
                "value, but the workers of new ranks would use the new one. Change it before the loader is made, or "
                "use `num_workers=0`."
            )
        if strategy.has_communication_hook:  # type: ignore[attr-defined]
            return "a `ddp_comm_hook` would make the result depend on when the trial grew."
        if self._must_not_draw and self._draws.are_there_any():
            return (
                "its steps or its loaders draw random numbers, as dropout does, and would draw others on more devices. "
                "With a number as `micro_batch_size` they draw the same."
            )
        if self._is_automatic and (hook := unguarded_hooks.first_among(self._trainer, parts.hooks)):
            return (
                f"`{hook}` seems to change files, and each rank would run it. Put that under "
                "`if trainer.is_global_zero`."
            )
        if self._is_automatic and (hook := unguarded_hooks.first_among(self._trainer, parts.hooks, _needs_rank_0)):
            return (
                f"`{hook}` seems to use `trial.study`, which only rank 0 has. Put that under "
                "`if trainer.is_global_zero`."
            )
        own = next((card for card in cards.survey() if card.uuid == parts.call.process.uuid), None)
        if own and parts.call.world_size == 1 and own.free_gb < (needed := self._gb_for_joining() + cards.CONTEXT_GB):
            return (
                f"DDP needs {needed:.1f} GB more on the trial's first card, which has only {own.free_gb:.1f} GB free."
            )
        return ""


def _needs_rank_0(code: Reading) -> bool:
    return "study" in code.names
