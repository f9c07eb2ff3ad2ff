"""Optuna without Tune."""

import os
import signal
import threading

import lightning.pytorch
import optuna
import pytest
from optuna_integration import PyTorchLightningPruningCallback

from lightning_tune_dp import OptunaPruningCallback, optimize
from tests.models import Regression, build, from_every_rank, loader, trainer_for
from tests.searches import meet, note, notes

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


def defined_by_run(ranks):
    """Draws inside the fit, and prunes with Optuna's own callback."""

    class Model(Regression):
        def __init__(self, trial):
            super().__init__()
            self.trial = trial

        def configure_optimizers(self):
            self.lr = self.trial.suggest_float("lr", 1e-6, 0.1)
            return super().configure_optimizers()

        def on_train_start(self):
            note("pids", [self.trial.number, self.global_rank, os.getpid()])
            if self.global_rank and self.trial.user_attrs.get("dies"):
                os.kill(os.getpid(), signal.SIGKILL)

    def objective(trial):
        callback = PyTorchLightningPruningCallback(trial, "val_loss")
        trainer = trainer_for(lightning.pytorch, ranks, split=True, callbacks=[callback])
        trainer.fit(build(lightning.pytorch, Model, trial), loader(29, 4), loader(11, 3))
        callback.check_pruned()
        return trainer.callback_metrics["val_loss"].item()

    return objective


def study_of(*rates, **options):
    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1), **options)
    for lr in rates:
        study.enqueue_trial({"lr": lr})
    return study


def assert_same_trials(actual, expected):
    assert [trial.state for trial in actual] == [trial.state for trial in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.intermediate_values == pytest.approx(theirs.intermediate_values, abs=1e-6)


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_optunas_own_callback_and_values_drawn_inside_the_fit(storage):
    expected, actual = study_of(0.05, 1e-6, 0.04), study_of(0.05, 1e-6, 0.04, storage=storage)
    expected.optimize(defined_by_run(None), n_trials=3)
    actual.optimize(defined_by_run(2), n_trials=3)
    assert_same_trials(actual.trials, expected.trials)
    assert actual.trials[1].state.name == "PRUNED"
    assert len({pid for _, rank, pid in notes("pids") if rank}) == 1


@pytest.mark.slow
def test_optimize_gives_the_trials_of_one_device_and_outlives_a_rank():
    expected, actual = study_of(0.05, 1e-6, 0.05), study_of(0.05, 1e-6, 0.05)
    expected.optimize(defined_by_run(None), n_trials=3)
    os.remove("pids")
    actual.enqueue_trial({"lr": 0.05}, user_attrs={"dies": True})
    optimize(actual, defined_by_run(1), 2, n_trials=4, n_jobs=1)
    assert_same_trials(actual.trials[:3], expected.trials)
    assert [trial.state.name for trial in actual.trials] == ["COMPLETE", "PRUNED", "COMPLETE", "FAIL"]
    assert len({pid for _, _, pid in notes("pids")}) == 2


def test_trials_side_by_side_keep_their_checkpoints_apart(tmp_path):
    def objective(trial):
        class Together(lightning.pytorch.Callback):
            def setup(self, trainer, module, stage):
                assert trainer.log_dir
                meet(tmp_path / f"met {len(paths)}", 2)

        paths = []
        for logger, folder in ((True, None), (False, None), (False, "given")):
            # Two that chose the same free name at once would have one start over alone, with nobody to meet.
            saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, folder and f"trial {trial.number}")
            options = {"logger": logger, "enable_checkpointing": True, "callbacks": [Together(), saver]}
            trainer_for(lightning.pytorch, 1, max_epochs=1, **options).fit(build(lightning.pytorch), loader(4, 2))
            paths.append(saver.dirpath)
        trial.set_user_attr("paths", paths)
        return 0

    optimize(study := optuna.create_study(), objective, n_trials=2)
    first, second = (trial.user_attrs["paths"] for trial in study.trials)
    assert [one == other for one, other in zip(first, second, strict=True)] == [False, False, True]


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
    with pytest.raises(RuntimeError, match=r"n_jobs.*optimize"):
        study.optimize(objective, n_trials=3, n_jobs=2)
