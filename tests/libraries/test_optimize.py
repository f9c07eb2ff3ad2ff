"""`optimize`: an Optuna objective, unchanged, in trials side by side."""

import argparse
import logging
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import optuna
import pytest
import ray
import torch
from optuna.trial import TrialState

from lightning_tune_dp import optimize
from lightning_tune_dp._cli.search_log import TrialStatus, read_search
from tests.searches import is_running, meet, note, notes, run_python, wait_until, write_script

pytestmark = pytest.mark.usefixtures("cluster")


def states(study):
    return [trial.state.name for trial in study.trials]


def wait_for_free_devices():
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


def objective_with_all_of_the_interface():
    def objective(trial):
        x = trial.suggest_float("x", -3, 3)
        depth = trial.suggest_int("depth", 1, 2) if trial.suggest_categorical("deep", [True, False]) else 0
        trial.set_user_attr("seen", [trial.number, len(trial.study.trials), trial.params["x"]])
        if trial.number in (3, 4):
            return {3: float("nan"), 4: None}[trial.number]
        for step in range(4):
            trial.report(x**2 + depth + 1 / (step + 1), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x**2 + depth

    return objective


def test_one_at_a_time_is_study_optimize(caplog):
    """With a storage that only the calling thread can see."""

    def run(optimizer):
        sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=3)
        pruner = optuna.pruners.HyperbandPruner(max_resource=4)
        study = optuna.create_study(storage="sqlite:///:memory:", sampler=sampler, pruner=pruner, study_name="s")
        called = []
        callbacks = [lambda _, trial: called.append((trial.number, trial.state, threading.get_ident()))]
        caplog.clear()
        optimizer(study, objective_with_all_of_the_interface(), n_trials=14, n_jobs=1, callbacks=callbacks)
        lines = [record.getMessage() for record in caplog.records if record.name.startswith("optuna")]
        rows = [(t.state, t.params, t.values, t.intermediate_values, t.user_attrs) for t in study.trials]
        return rows, called, lines

    caplog.set_level(logging.INFO, "optuna")
    logging.getLogger("optuna").addHandler(caplog.handler)
    try:
        expected, actual = run(optuna.Study.optimize), run(optimize)
    finally:
        logging.getLogger("optuna").removeHandler(caplog.handler)
    assert actual == expected
    assert {row[0] for row in actual[0]} == {TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL}
    assert len(actual[2]) >= 14


def test_side_by_side_each_grid_point_and_each_enqueued_trial_runs_once(tmp_path, caplog):
    class Small:
        pass

    def large():
        pass

    def objective(trial):
        meet(tmp_path / "together", 3)
        note("here", [trial.number, os.getpid()])
        assert trial.suggest_categorical("kind", [Small, large]) in (Small, large)
        return trial.suggest_int("n", 0, 9), len(study.trials)

    with pytest.warns(UserWarning, match="GridSampler"):
        sampler = optuna.samplers.GridSampler({"n": [0, 1], "kind": [Small, large]})
    study = optuna.create_study(sampler=sampler, directions=["minimize", "maximize"])
    study.enqueue_trial({"n": 9, "kind": large})
    with pytest.warns(UserWarning, match="Choices"):
        optimize(study, objective, n_jobs=3, show_progress_bar=True, timeout=200)
    points = sorted((trial.params["n"], trial.params["kind"] is large) for trial in study.trials)
    assert points == [(0, False), (0, True), (1, False), (1, True), (9, True)]
    assert all(trial.values[1] > trial.number for trial in study.trials)
    assert len({pid for _, pid in notes("here")}) == 3
    ours = [record.getMessage() for record in caplog.records if record.name == "lightning_tune_dp"]
    assert ours == ["8 CPUs, 1 for each trial (1 CPU rank): 3 trials at a time, by `n_jobs`. There is room for 8."]
    wait_for_free_devices()


def test_failures_and_a_second_call(tmp_path):
    class OwnError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def objective(trial):
        x = trial.suggest_float("x", 0, 1) + trial.suggest_float("y", 0, 1)
        if trial.number == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if trial.number == 1:
            raise OwnError(1, 2)
        if trial.number == 2:
            raise optuna.TrialPruned
        if trial.number == 4:
            raise KeyError("not caught")
        if trial.number == 8:
            trial.study.stop()
        return x

    study = optuna.create_study(storage="sqlite:///study.db", sampler=optuna.samplers.CmaEsSampler(seed=0))
    with pytest.raises(KeyError, match="not caught") as raised:
        optimize(study, objective, n_jobs=1, catch=OwnError, storage_path="runs")
    assert 'raise KeyError("not caught")' in str(raised.value.__cause__)
    assert states(study) == ["FAIL", "FAIL", "PRUNED", "COMPLETE", "FAIL"]
    wait_for_free_devices()
    optimize(study, objective, n_jobs=1, storage_path="runs")
    assert states(study)[5:] == ["COMPLETE"] * 4
    drawn = read_search(Path("runs")).trials
    assert [each.status for each in drawn[:4]] == [
        TrialStatus.FAILED,
        TrialStatus.FAILED,
        TrialStatus.STOPPED,
        TrialStatus.FINISHED,
    ]
    assert [len(each.attempts[0].cards) for each in drawn] == [1] * 9
    assert (drawn[3].metrics["value"], drawn[3].mode) == (study.trials[3].value, "min")


def test_what_the_script_has_set_up_reaches_the_objective(tmp_path, monkeypatch):
    source = "SIZE, MISSING = 1, object()\ndef size(given=MISSING): return SIZE * (given is MISSING)"
    monkeypatch.syspath_prepend(Path(write_script(source, "own_settings.py")).resolve().parent)
    import own_settings

    class Choice:
        pass

    own_settings.GENERATORS = {"noise": np.random.default_rng()}
    own_settings.SIZE, generator, choices = 100, np.random.default_rng(), [Choice(), Choice()]

    def objective(trial):
        meet(tmp_path / "together", 2)
        trial.set_user_attr("seen", [own_settings.size(), sys.argv, trial.suggest_categorical("c", choices) in choices])
        trial.set_user_attr("drawn", generator.random())
        trial.set_user_attr("drawn in a module", own_settings.GENERATORS["noise"].random())
        return threading.Lock() if trial.number == 3 else 0

    with pytest.warns(UserWarning, match="Choices"):
        optimize(study := optuna.create_study(), objective, n_trials=4, n_jobs=2)
    assert [trial.user_attrs["seen"] for trial in study.trials] == [[100, sys.argv, True]] * 4
    for name in ("drawn", "drawn in a module"):
        assert len({trial.user_attrs[name] for trial in study.trials}) == 4
    assert states(study) == ["COMPLETE"] * 3 + ["FAIL"]


SETTINGS = """
SETTINGS, MODELS = {}, {}
def width(): return SETTINGS["width"]
SCALE, LOSSES = -1, {"scaled": lambda: SCALE}
"""
SCRIPT = """
import pickle, sys, optuna, ray, own_settings
from own_settings import LOSSES, SETTINGS
from lightning_tune_dp import optimize

class Unrelated:
    def __reduce__(self):
        print("sent what nothing uses")

class Model:
    def score(self):
        return CONFIG["rate"] + 10 * depth

class Registered:
    def score(self):
        return depth

def objective(trial):
    global depth
    CONFIG["rate"] = SETTINGS["width"] = own_settings.SCALE = depth = trial.number
    model = pickle.loads(pickle.dumps(Model()))
    registered = own_settings.MODELS["one"]()
    trial.set_user_attr("seen", [model.score(), own_settings.width(), registered.score(), LOSSES["scaled"]()])
    return 0

CONFIG, depth, unrelated, SETTINGS["width"], own_settings.MODELS["one"] = {"rate": -1}, -1, Unrelated(), -1, Registered
ray.init(address=sys.argv[1])
optimize(study := optuna.create_study(), objective, n_trials=3, n_jobs=1)
print([trial.user_attrs["seen"] for trial in study.trials])
"""


def test_a_scripts_code_and_modules_see_what_its_objective_sets():
    write_script(SETTINGS, "own_settings.py")
    output = run_python(write_script(SCRIPT), ray.get_runtime_context().gcs_address)
    assert "[[0, 0, 0, 0], [11, 1, 1, 1], [22, 2, 2, 2]]" in output
    assert "sent what nothing uses" not in output


EARLY = "from random import random\nSIZE = 1"
LATE = """
import os, torch, early_settings
os.environ["SET_LATE"] = str(early_settings.SIZE)
torch.set_default_dtype(torch.float64)
"""


@pytest.mark.broad
def test_trials_find_what_one_process_would_have(tmp_path, monkeypatch):
    write_script(LATE, "late_settings.py")
    monkeypatch.syspath_prepend(Path(write_script(EARLY, "early_settings.py")).resolve().parent)
    import early_settings

    early_settings.SIZE, choices = 7, [{"layer": torch.nn.ReLU()}, {"layer": torch.nn.Tanh()}]
    torch.save(argparse.Namespace(size=3), "arguments.pt")

    def objective(trial):
        import late_settings  # noqa: F401

        meet(tmp_path / "together", 2)
        trial.set_user_attr("seen", seen := [])
        seen += os.environ["SET_LATE"], torch.get_default_dtype(), torch.load("arguments.pt").size, early_settings.SIZE
        trial.set_user_attr("order", "".join(set("abcdefghijklmnop")))
        random.seed(0)
        assert early_settings.random() == random.Random(0).random()
        return len(trial.user_attrs["seen"]) * len(trial.suggest_categorical("layer", choices))

    with torch.serialization.safe_globals([argparse.Namespace]), pytest.warns(UserWarning, match="Choices"):
        optimize(study := optuna.create_study(), objective, n_trials=4, n_jobs=2, gc_after_trial=True)
    assert [(each.value, each.user_attrs["seen"]) for each in study.trials] == [(4, ["7", torch.float64, 3, 7])] * 4
    assert len({each.user_attrs["order"] for each in study.trials}) == 1


def test_the_best_model_is_kept_by_an_objective_that_remembers_the_best_score(caplog):
    best = 9

    def objective(trial):
        nonlocal best
        if (score := [2, 1, 3][trial.number]) < best:
            best = score
            Path("best").write_text(str(trial.number))
        return score

    optimize(optuna.create_study(), objective, n_trials=3)
    assert Path("best").read_text() == "1"
    assert "keeps `best` from one trial to the next" in caplog.text


def test_a_trial_that_must_start_over_does_not_lose_the_thread_that_it_waits_for():
    def objective(trial):
        if trial.number == 0:
            Path("model").write_text("0")
            Path("model").read_text()
            os.makedirs("written", exist_ok=True)
            wait_until(lambda: os.path.exists("stopped"))
            return 0
        if os.path.exists("stopped"):
            return 1
        wait_until(lambda: os.path.exists("written"))
        done = threading.Event()
        threading.Thread(target=lambda: (Path("model").write_text("1"), done.set())).start()
        os.symlink(str(done.wait(30)), "has gone on")
        os.symlink(".", "stopped")
        return 1

    optimize(study := optuna.create_study(), objective, n_trials=2)
    assert (os.readlink("has gone on"), [each.value for each in study.trials]) == ("True", [0, 1])


def test_the_timeout_counts_from_the_first_trial():
    optimize(study := optuna.create_study(), lambda trial: time.sleep(0.6) or 0, n_jobs=1, timeout=0.5)
    assert states(study) == ["COMPLETE"]


def test_ctrl_c_leaves_nothing_running(request):
    def objective(trial):
        note("pids", os.getpid())
        time.sleep(600)

    def interrupt():
        wait_until(lambda: len(notes("pids")) == 2)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # an earlier search has left Tune's
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    study = optuna.create_study()
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        optimize(study, objective, n_jobs=2)
    assert states(study) == ["FAIL", "FAIL"]
    wait_until(lambda: not any(map(is_running, notes("pids"))))
    wait_for_free_devices()


def test_the_timeout_ends_a_wait_for_devices():
    taken = ray.util.placement_group([{"CPU": 8}])
    try:
        assert taken.wait(60)
        optimize(study := optuna.create_study(), lambda trial: 0, n_jobs=1, timeout=0.5)
    finally:
        ray.util.remove_placement_group(taken)
    assert not study.trials
    wait_for_free_devices()


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"devices": 9}, ValueError, "largest node has 8"),
        ({"devices": lambda config: 1}, ValueError, "whole number"),
        ({"n_jobs": 0}, ValueError, "n_jobs=0"),
        ({"n_trials": -1}, ValueError, "n_trials=-1"),
        ({"catch": "ValueError"}, TypeError, "exception classes"),
        ({"gpus": 2}, TypeError, "no argument `gpus`.*gpu_fraction"),
        ({"objective": lambda trial, lock=threading.Lock(): 0}, TypeError, "Cannot send the objective.*lock"),  # noqa: B008
    ],
)
def test_bad_input_starts_no_trial(arguments, error, text):
    study = optuna.create_study()
    with pytest.raises(error, match=text):
        optimize(study, **{"objective": lambda trial: 0, "n_trials": 1} | arguments)
    assert not study.trials
