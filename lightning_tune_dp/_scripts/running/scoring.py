"""Follows what a script's Trainers log, for its score, the live table and the pruner."""

import logging
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import optuna

from lightning_tune_dp._lightning.internals.folders import last_logged
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._optuna import stand_ins
from lightning_tune_dp._scripts.running.output import say_once
from lightning_tune_dp._scripts.sweep import fields
from lightning_tune_dp._tune.trial import Trial
from lightning_tune_dp._upstream import Seam

_SECONDS_BETWEEN_SHOWS = 1.0


class Scoring:
    def __init__(self, metric: str, this: Trial, of_the_study: optuna.Trial) -> None:
        self.score: float | None = None
        self.is_pruned = self.has_seen_a_trainer = False
        self._metric, self._this, self._of_the_study = metric, this, of_the_study
        self._last_model: Callable[[], Any] | None = None
        self._names: set[str] = set()
        self._reports, self._show_at = 0, 0.0

    @contextmanager
    def following(self, trainer: Trainer) -> Iterator[None]:
        self.has_seen_a_trainer = True
        with (
            Seam(trainer.strategy, "on_validation_end").wrapped(partial(self._after_validation, trainer)),
            Seam(trainer.strategy, "on_train_batch_start").wrapped(partial(self._before_a_batch, trainer)),
        ):
            yield
        if self._read(trainer) and trainer.state.fn == "fit":
            self._count_the_model(trainer.lightning_module)

    def _count_the_model(self, model: Any) -> None:
        if self._last_model is not None and self._last_model() is not model:
            say_once(
                f"The script fits several models that log {self._metric!r}, and a trial's score is that of the last. "
                "For the mean over folds, return it from an objective of `lightning_tune_dp.optimize`.",
                logging.WARNING,
            )
        self._last_model = weakref.ref(model)

    def why_there_is_none(self) -> str:
        if not self.has_seen_a_trainer:
            return f"The script has ended without running a Lightning Trainer, so it has not logged {self._metric!r}."
        if not self._names:
            return f"The script has logged nothing. Call `self.log({self._metric!r}, ...)` in its `validation_step`."
        names = ", ".join(map(repr, sorted(self._names)))
        return f"The script has not logged {self._metric!r}. It has logged {names}. Pass one of those as --metric."

    def _after_validation(self, trainer: Trainer, hook: Callable[[], None]) -> None:
        hook()
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report(trainer)

    def _before_a_batch(self, trainer: Trainer, hook: Callable[..., None], batch: Any, index: int) -> None:
        hook(batch, index)
        if index == 0:
            self._this.progress[fields.EPOCH] = trainer.current_epoch
            if trainer.current_epoch and not (trainer.enable_validation and any(trainer.num_val_batches)):
                self._report(trainer)
            elif time.monotonic() > self._show_at:
                self._show_at = time.monotonic() + _SECONDS_BETWEEN_SHOWS
                stand_ins.in_the_caller(bool)  # the progress goes along with any message

    def _read(self, trainer: Trainer) -> bool:
        logged = last_logged(trainer)
        self._names |= logged.keys()
        if self._metric in logged:
            self.score = self._this.progress[fields.LATEST] = float(logged[self._metric])
        return self._metric in logged

    def _report(self, trainer: Trainer) -> None:
        if self._read(trainer):
            self.is_pruned |= stand_ins.in_the_caller(fields.report, self._of_the_study, self.score, self._reports)
            self._reports += 1
        if self.is_pruned:
            raise optuna.TrialPruned(f"Pruned in epoch {trainer.current_epoch}.")
