"""Optuna without Tune."""

import os
import threading

import lightning.pytorch
import optuna
import pytest

from lightning_tune_dp import OptunaPruningCallback
from tests.models import Regression, build, from_every_rank, loader, trainer_for

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_one_row_for_each_trial_and_pruning_on_warm_ranks(pl, storage):
    seen = []

    class Model(Regression):
        def __init__(self, trial):
            super().__init__(trial.suggest_float("lr", 1e-6, 0.1))
            self.trial = trial

        def on_train_start(self):
            lr = self.trial.suggest_float("lr", 1e-6, 0.1)
            seen.append(from_every_rank((os.getpid(), lr, isinstance(self.trial, optuna.Trial))))

    def objective(trial):
        trainer = trainer_for(pl, 2, callbacks=[OptunaPruningCallback(trial, "val_loss")])
        trainer.fit(build(pl, Model, trial), loader(29, 4), loader(11, 3))
        return trainer.callback_metrics["val_loss"].item()

    study = optuna.create_study(storage=storage, pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for lr in (0.05, 1e-6, 0.05):
        study.enqueue_trial({"lr": lr})
    study.optimize(objective, n_trials=3)
    rows = [(trial.state.name, list(trial.intermediate_values)) for trial in study.trials]
    assert rows == [("COMPLETE", [0, 1, 2]), ("PRUNED", [0]), ("COMPLETE", [0, 1, 2])]
    peer = seen[0][1][0]
    assert seen == [[(os.getpid(), lr, True), (peer, lr, False)] for lr in (0.05, 1e-6, 0.05)]


def test_a_metric_that_is_never_logged():
    trainer = trainer_for(lightning.pytorch, 2, callbacks=[OptunaPruningCallback(optuna.create_study().ask(), "loss")])
    with pytest.raises(ValueError, match=r"`monitor='loss'`, but the model has logged .*'val_loss'"):
        trainer.fit(build(lightning.pytorch), loader(8, 2), loader(4, 2))


def test_n_jobs_is_refused():
    refused = threading.Event()

    def objective(trial):
        class Model(Regression):
            def on_train_start(self):
                assert self.global_rank or refused.wait(60)

        try:
            trainer_for(lightning.pytorch, 1).fit(build(lightning.pytorch, Model), loader(8, 2))
        finally:
            refused.set()
        return 0

    study = optuna.create_study()
    with pytest.raises(RuntimeError, match=r"n_jobs.*OptunaSearch"):
        study.optimize(objective, n_trials=3, n_jobs=2)
