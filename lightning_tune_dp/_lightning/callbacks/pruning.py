"""Pruning for Optuna studies that run without Tune."""

import copy
from typing import Any

from typing_extensions import override

from lightning_tune_dp._lightning.callbacks.base import Callback, describe_logged
from lightning_tune_dp._lightning.internals.namespaces import LightningModule, Trainer
from lightning_tune_dp._tune import reporting


class OptunaPruningCallback(Callback):
    """Reports a metric to an Optuna trial after each validation, and raises `TrialPruned` when the pruner says so.

    It works with any storage, because only rank 0, the calling process, ever holds the trial. Without a validation
    loop it reports after each training epoch.

    Args:
        trial: The `optuna.Trial` of the objective.
        monitor: The name of a logged metric.

    Example::

        import lightning.pytorch as pl
        import optuna
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning_tune_dp import OptunaPruningCallback

        class Model(BoringModel):
            def validation_step(self, batch, batch_idx):
                self.log("val_loss", self.step(batch))

        def objective(trial):
            trainer = pl.Trainer(max_epochs=5, devices=1, callbacks=[OptunaPruningCallback(trial, "val_loss")])
            trainer.fit(Model())
            return trainer.callback_metrics["val_loss"].item()

        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0))  # prunes any loss above 0
        study.optimize(objective, n_trials=1)
    """

    __module__ = "lightning_tune_dp"  # saved models hold this name

    def __init__(self, trial: Any, monitor: str) -> None:
        if not (hasattr(trial, "report") and hasattr(trial, "should_prune")):
            raise TypeError(f"`trial` must be the objective's `optuna.Trial`, but got {trial!r}.")
        if not isinstance(monitor, str):
            raise TypeError(f'`monitor` must be the name of a logged metric, such as "val_loss", but got {monitor!r}.')
        self.monitor = monitor
        self._trial = trial
        self._last_step = -1

    @override
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trial": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptunaPruningCallback":
        """darts and neuralforecast copy their callbacks, and the copy must report to the same trial."""
        clone = copy.copy(self)
        clone._trial = self._trial
        return clone

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._report(trainer)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.enable_validation and any(trainer.num_val_batches)) and trainer.check_val_every_n_epoch == 1:
            self._report(trainer)

    def _report(self, trainer: Trainer) -> None:
        reporting.read_meters()  # a pruned fit does not come to its end
        if trainer.is_global_zero and self._trial is not None:
            if self.monitor not in trainer.callback_metrics:
                raise ValueError(
                    f"OptunaPruningCallback has `monitor={self.monitor!r}`, but {describe_logged(trainer)}. Pass one "
                    f"of those, or call `self.log({self.monitor!r}, ...)` in `validation_step`."
                )
            self._last_step = max(self._last_step + 1, trainer.current_epoch)
            self._trial.report(float(trainer.callback_metrics[self.monitor]), self._last_step)
            if self._trial.should_prune():
                import optuna

                raise optuna.TrialPruned(f"Pruned in epoch {trainer.current_epoch}.")
        trainer.strategy.barrier()  # where the other ranks learn that rank 0 has left
