"""No trial of `optimize` spoils another: not by its files, by an exit, or by an error in the study."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import lightning.pytorch
import numpy as np
import optuna
import pytest
import torch
from optuna.trial import TrialState

from lightning_tune_dp import OptunaPruningCallback, optimize
from tests.marks import slow_after
from tests.models import build, loader, trainer_for
from tests.searches import first_time, note, notes, wait_until

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def states(study):
    return [trial.state.name for trial in study.trials]


def ours(caplog, words):
    return [each for each in caplog.messages if words in each]


def mark(path):
    """By another program, so that it is no file of the trial's."""
    subprocess.run(["mkdir", "-p", path], check=True)


def scored_from_a_file(keep, fetch):
    """The first two trials have both kept their number before either fetches it."""

    def objective(trial):
        note("runs", trial.number)
        trial.suggest_float("x", 0, 1)
        trial.report(1, 0)
        try:
            keep(trial.number)
        finally:  # by a link, which is not heard of: a trial that must start over can no longer start a program
            with suppress(FileExistsError):
                os.symlink(".", f"kept {trial.number}")
        wait_until(lambda: os.path.lexists("kept 0") and os.path.lexists("kept 1"))
        return float(fetch(trial.number))

    return objective


def text_in(name):
    def keep(number):
        Path(name.format(number)).write_text(str(number))

    return keep, lambda number: Path(name.format(number)).read_text()


def saved_by_torch(name):
    return lambda n: torch.save(torch.tensor(n), name.format(n)), lambda n: torch.load(name.format(n))


def written_by_another_program(name):
    def keep(number):
        subprocess.run(["sh", "-c", f"echo {number} > {name.format(number)}"], check=True)

    return keep, text_in(name)[1]


def moved_into_place(name):
    def keep(number):
        Path(folder := tempfile.mkdtemp(dir="."), "score").write_text(str(number))
        shutil.rmtree(name.format(number), ignore_errors=True)
        os.rename(folder, name.format(number))

    return keep, text_in(f"{name}/score")[1]


def mapped(name):
    maps = {}

    def keep(number):
        maps[number] = np.memmap(name.format(number), mode="w+", shape=1)
        maps[number][0] = number

    return keep, lambda number: maps[number][0] if number in maps else Path(name.format(number)).read_bytes()[0]


def as_its_size(name):
    return lambda n: Path(name.format(n)).write_text("x" * n), lambda n: os.path.getsize(name.format(n))


@pytest.mark.filterwarnings("error:.*already reported")
@pytest.mark.parametrize(
    "kind", slow_after(2, [text_in, saved_by_torch, written_by_another_program, moved_into_place, mapped, as_its_size])
)
def test_each_score_is_from_the_trials_own_file(kind, caplog):
    keep, fetch = kind("best")
    optimize(study := optuna.create_study(), scored_from_a_file(keep, fetch), n_trials=4, n_jobs=2)
    assert [trial.value for trial in study.trials] == [0, 1, 2, 3]
    assert float(fetch(3)) == 3
    (warning,) = ours(caplog, "one at a time")
    assert all(word in warning for word in ("best", "`model_name`", "`dirpath`"))
    assert not ours(caplog, "side by side again")


@pytest.mark.slow
def test_a_callback_of_the_study_finds_the_file_of_the_trial_that_has_ended():
    (keep, fetch), found = text_in("last"), {}
    callbacks = [lambda study, trial: found.update({trial.number: int(fetch(None))})]
    optimize(optuna.create_study(), scored_from_a_file(keep, int), n_trials=2, n_jobs=2, callbacks=callbacks)
    assert found == {0: 0, 1: 1}


@pytest.mark.slow
def test_an_older_file_that_a_stopped_trial_has_moved_aside_is_kept():
    Path("model").write_text("older")
    os.utime("model", (0, 0))
    write, fetch = text_in("model")

    def keep(number):
        if number == 0 and os.path.exists("model"):
            os.replace("model", "backup")
            mark("moved")
        wait_until(lambda: os.path.exists("moved"))
        write(number)

    optimize(optuna.create_study(), scored_from_a_file(keep, fetch), n_trials=2, n_jobs=2)
    assert "older" in [each.read_text() for each in Path().glob("backup*")]


def test_files_of_their_own_and_a_shared_log_cost_no_speed(caplog):
    keep, fetch = saved_by_torch("best {}")
    Path("data").write_text("0")
    objective = scored_from_a_file(keep, lambda number: fetch(number) + int(Path("data").read_text()))
    optimize(study := optuna.create_study(), objective, n_trials=4, n_jobs=2)
    assert [trial.value for trial in study.trials] == sorted(notes("runs")) == [0, 1, 2, 3]
    assert not ours(caplog, "one at a time")


def test_after_a_cache_is_filled_trials_run_side_by_side_again(caplog):
    def objective(trial):
        os.mkdir(f"own {trial.number}")  # a second time too
        is_missing = not os.path.exists("cache")
        mark(f"looked/{trial.number}")
        wait_until(lambda: len(os.listdir("looked")) >= 2)
        if is_missing:
            Path("cache").write_text("7")
        if trial.number >= 4:
            mark(f"last/{trial.number}")
            wait_until(lambda: len(os.listdir("last")) >= 2)
        return int(Path("cache").read_text())

    optimize(study := optuna.create_study(), objective, n_trials=6, n_jobs=2)
    assert [trial.value for trial in study.trials] == [7] * 6
    assert len(ours(caplog, "side by side again")) == 1


@pytest.mark.slow
def test_darts_own_recipe():
    def objective(trial):
        from darts import TimeSeries
        from darts.models import NLinearModel

        length, series = trial.suggest_int("length", 4, 40), TimeSeries.from_values(np.sin(np.arange(99) / 3))
        options = {"strategy": "tune_ddp", "enable_progress_bar": False, "enable_model_summary": False}
        saving = {"model_name": "model", "force_reset": True, "save_checkpoints": True}
        model = NLinearModel(length, 2, n_epochs=2, pl_trainer_kwargs=options, **saving)
        model.fit(series, val_series=series)
        return NLinearModel.load_from_checkpoint("model").input_chunk_length

    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    optimize(study, objective, n_trials=5, n_jobs=2)
    assert [trial.value for trial in study.trials] == [trial.params["length"] for trial in study.trials]
    assert states(study) == ["COMPLETE"] * 5


def outlasting_the_second(second):
    def objective(trial):
        if trial.number == 0:
            wait_until(lambda: os.path.exists("gone wrong"))
            trial.set_user_attr("heard", True)
            return 1
        return second(trial)

    return objective


def test_an_exit_lets_the_running_trials_finish():
    study = optuna.create_study()
    objective = outlasting_the_second(lambda trial: sys.exit(2))
    study.sampler.after_trial = lambda *_: Path("gone wrong").touch()
    with pytest.raises(SystemExit) as raised:
        optimize(study, objective, n_trials=3, n_jobs=2, catch=Exception)
    assert (raised.value.code, states(study)) == (2, ["COMPLETE", "FAIL"])


def test_an_error_in_asking_leaves_no_trial_running():
    def before_trial(study, trial):
        if trial.number == 1:
            Path("gone wrong").touch()
            raise OSError("database is locked")

    study = optuna.create_study()
    study.sampler.before_trial = before_trial
    with pytest.raises(OSError, match="locked"):
        optimize(study, outlasting_the_second(None), n_trials=3, n_jobs=2)
    assert states(study) == ["COMPLETE", "FAIL"]


def test_a_result_that_the_storage_refuses_once_is_not_lost():
    class Storage(optuna.storages.InMemoryStorage):
        def set_trial_state_values(self, trial_id, state, values=None):
            if first_time("gone wrong"):
                raise OSError("database is locked")
            return super().set_trial_state_values(trial_id, state, values)

    study = optuna.create_study(storage=Storage())
    with pytest.raises((OSError, AssertionError)):  # Optuna trips over the trial that is still running
        optimize(study, outlasting_the_second(lambda trial: 2), n_trials=3, n_jobs=2)
    assert [trial.value for trial in study.trials] == [1, 2]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning", "ignore::FutureWarning")
def test_a_lost_trial_is_retried_before_a_new_one_is_asked_for():
    retry = optuna.storages.RetryFailedTrialCallback()
    storage = optuna.storages.RDBStorage("sqlite:///study.db", heartbeat_interval=60, failed_trial_callback=retry)
    study = optuna.create_study(storage=storage)
    with pytest.warns(UserWarning, match="Heartbeat"):
        (lost := study.ask()).suggest_float("x", 0, 1)
    storage.record_heartbeat(lost._trial_id)
    with sqlite3.connect("study.db") as database:
        database.execute("UPDATE trial_heartbeats SET heartbeat = '2000-01-01 00:00:00'")
    optimize(study, lambda trial: trial.suggest_float("x", 0, 1), n_trials=1)
    assert [(each.state, each.value) for each in study.trials] == [
        (TrialState.FAIL, None),
        (TrialState.COMPLETE, lost.params["x"]),
    ]


def test_each_trial_says_where_it_runs_and_records_its_memory_and_speed(caplog):
    def objective(trial):
        trainer = trainer_for(lightning.pytorch, 1, callbacks=[OptunaPruningCallback(trial, "val_loss")])
        trainer.fit(model := build(lightning.pytorch), loader(29, 4), loader(11, 3))
        return trainer.validate(model, loader(11, 3), verbose=False)[0]["val_loss"]

    study = optuna.create_study(study_name="s")
    study.pruner.prune = lambda study, trial: trial.number == 1
    optimize(study, objective, 2, n_trials=2, n_jobs=1, storage_path=".")
    assert states(study) == ["COMPLETE", "PRUNED"]
    for number in range(2):
        assert len(ours(caplog, f"Trial {number}: DDP")) == 1
        result = json.loads(Path(f"s/trial_0000{number}/result.json").read_text())
        assert all(
            result[f"ranks/{name}/{rank}"] > 0 for name in ("peak_memory_gb", "samples_per_second") for rank in "01"
        )
