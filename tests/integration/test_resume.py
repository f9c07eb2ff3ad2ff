"""A trial that Tune starts again goes on where it was."""

import os
import random
import shutil
import signal
from collections import Counter
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import torch
from ray import tune
from ray.exceptions import ActorDiedError
from ray.tune.schedulers import FIFOScheduler, PopulationBasedTraining, ResourceChangingScheduler

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback, with_devices
from tests.models import CAN_SHARD, QUIET, Regression, assert_same_weights, build, from_every_rank, loader, trainer_for
from tests.searches import (
    assert_no_errors,
    first_time,
    history,
    is_running,
    note,
    notes,
    run_python,
    search,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("cluster")
PL = lightning.pytorch


class Scheduled(Regression):
    def __init__(self, journal=None, lr=0.05):
        super().__init__(lr)
        self.journal = journal

    def on_train_batch_start(self, batch, batch_idx):
        if self.journal and self.global_rank == 0:
            note(self.journal, [self.current_epoch, batch_idx])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.5)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


def fit_in_trial(model, data, strategy=None, callbacks=(), ckpt_path=None, **options):
    callbacks = [TuneReportCallback(), *callbacks]
    trainer = PL.Trainer(
        strategy=strategy or TuneDDPStrategy(split_batches=True), callbacks=callbacks, **QUIET | options
    )
    trainer.fit(model, data, loader(11, 3), ckpt_path=ckpt_path)
    return trainer


def final_weights(result):
    return torch.load(Path(result.checkpoint.path, "checkpoint"), weights_only=True)["state_dict"]


def unbroken(shuffle=False, **options):
    trainer_for(PL, None, **options).fit(model := build(PL, Scheduled), loader(29, 7, shuffle=shuffle), loader(11, 3))
    return model


class PauseAfterEveryReport(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE


def test_a_split_without_a_seed_is_the_same_after_a_pause(tmp_path):
    def train(config):
        note(tmp_path / "splits", [torch.randperm(20).tolist(), np.random.permutation(20).tolist(), random.random()])
        fit_in_trial(build(PL, Regression), loader(14, 7), max_epochs=2)

    assert_no_errors(search(with_devices(train, 1), scheduler=PauseAfterEveryReport(), num_samples=2))
    splits = Counter(map(str, notes(tmp_path / "splits")))
    assert [starts > 1 for starts in splits.values()] == [True, True]


def test_pauses_change_nothing_and_an_explicit_ckpt_path_wins(tmp_path):
    cases = {
        "epochs": {"max_epochs": 3},
        "shuffled": {"max_epochs": 3},
        "steps": {"max_epochs": -1, "max_steps": 15},
        "mid-epoch": {"max_epochs": 2, "val_check_interval": 2},
        "sharded": {"max_epochs": 3},
        "stops early": {"max_epochs": 9},
    }

    def stopping(case):
        return [PL.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)] if case == "stops early" else []

    trainer = trainer_for(PL, None, max_epochs=4)
    trainer.fit(build(PL, Scheduled), loader(29, 7), loader(11, 3))
    trainer.save_checkpoint(tmp_path / "explicit.ckpt")

    def train(config):
        case = config["case"]
        model, data = build(PL, Scheduled, tmp_path / case), loader(29, 7, shuffle=case == "shuffled")
        if case == "explicit":
            explicit = tmp_path / "explicit.ckpt" if len(notes(tmp_path / case)) == 5 else None
            fit_in_trial(model, data, ckpt_path=explicit, max_epochs=5)
        elif case in cases:
            strategy = TuneFSDPStrategy(split_batches=True) if case == "sharded" and CAN_SHARD else None
            trainer = fit_in_trial(model, data, strategy, stopping(case), **cases[case])
            torch.save((model.state_dict(), trainer.callback_metrics["val_loss"]), tmp_path / f"{case}.pt")

    # Tune keeps a paused trial's actor only while more trials are to come.
    space = {"case": tune.grid_search([*cases, "explicit", "one more", "and another"])}
    trainable = with_devices(train, 2, cpus_per_device=4)
    results = search(trainable, space, scheduler=PauseAfterEveryReport(), max_concurrent_trials=1)
    assert_no_errors(results)
    assert [epoch for epoch, batch in notes(tmp_path / "explicit") if batch == 0] == [0, 4]
    by_case = {result.config["case"]: result for result in results}
    for case in cases:
        result = by_case[case]
        expected = unbroken(case == "shuffled", callbacks=stopping(case), **cases[case])
        weights, score = torch.load(tmp_path / f"{case}.pt")
        assert_same_weights(weights, expected)
        assert score == result.metrics["val_loss"]
        epochs = 2 if case == "mid-epoch" else 3
        assert notes(tmp_path / case) == [[epoch, batch] for epoch in range(epochs) for batch in range(5)], case
        reports = 4 if case == "mid-epoch" else 3
        assert [row["training_iteration"] for row in history(result)] == list(range(1, reports + 1)), case


@pytest.mark.slow
def test_a_kill_while_writing_resumes_only_the_fit_that_wrote_the_checkpoint(tmp_path):
    class Fatal:
        """Ends the process when the checkpoint's writer reaches it."""

        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    class Model(Scheduled):
        def on_save_checkpoint(self, checkpoint):
            if (
                self.journal.name == "fold 1"
                and self.global_step == 10
                and self.global_rank == 0
                and first_time(tmp_path / "kill")
            ):
                checkpoint["fatal"] = Fatal()

    def train(config):
        model = build(PL, Scheduled, tmp_path / "finder")
        trainer = PL.Trainer(strategy="tune_ddp", callbacks=[TuneReportCallback()], **QUIET)
        PL.tuner.Tuner(trainer).lr_find(model, loader(29, 7), loader(11, 3), num_training=3, update_attr=False)
        assert_same_weights(model, build(PL), tolerance=0)
        for fold in range(2):
            fit_in_trial(build(PL, Model, tmp_path / f"fold {fold}"), loader(29, 7), max_epochs=3)

    results = search(with_devices(train, 2), failures=1)
    assert_no_errors(results)
    assert [epoch for epoch, batch in notes(tmp_path / "fold 0") if batch == 0] == [0, 1, 2, 0, 1, 2]
    assert [epoch for epoch, batch in notes(tmp_path / "fold 1") if batch == 0] == [0, 1, 1, 2]
    assert [row["training_iteration"] for row in history(results[0])] == [1, 2, 3, 4, 5, 6]
    assert_same_weights(final_weights(results[0]), unbroken())
    program = f"import sys, torch; torch.load({results[0].checkpoint.path + '/checkpoint'!r}, weights_only=True)"
    run_python("-c", f"{program}; assert 'lightning_tune_dp' not in sys.modules")


class KillAtResults(tune.Callback):
    """Tune calls this after it has taken a result, and before it asks for the checkpoint."""

    def __init__(self, *iterations):
        self.iterations = set(iterations)

    def on_trial_result(self, result, **info):
        if result["training_iteration"] in self.iterations:
            self.iterations.remove(result["training_iteration"])
            os.kill(result["pid"], signal.SIGKILL)
            wait_until(lambda: not is_running(result["pid"]))


@pytest.mark.slow
def test_a_kill_between_a_result_and_its_checkpoint_repeats_nothing_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000")  # the copy of result.json in the storage stays empty

    class Scheduler(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            if not result["done"]:
                note(tmp_path / "scheduler", result["training_iteration"])
            return self.CONTINUE

    def train(config):
        fit_in_trial(build(PL, Scheduled, tmp_path / "journal"), loader(29, 7, shuffle=True), max_epochs=3)

    results = search(with_devices(train, 2), failures=1, callbacks=[KillAtResults(2)], scheduler=Scheduler())
    assert_no_errors(results)
    assert notes(tmp_path / "scheduler") == list(results[0].metrics_dataframe["training_iteration"]) == [1, 2, 3]
    assert [metrics["training_iteration"] for _, metrics in results[0].best_checkpoints] == [1, 2, 3]
    assert notes(tmp_path / "journal").count([1, 0]) == 1
    assert_same_weights(final_weights(results[0]), unbroken(shuffle=True, max_epochs=3))


@pytest.mark.slow
def test_a_pause_and_a_stop_stand_after_such_a_kill_and_the_next_trial_gets_a_live_actor(tmp_path):
    def train(config):
        done = int(Path(given.path, "step").read_text()) if (given := tune.get_checkpoint()) else 0
        for step in range(done + 1, 9):
            (folder := Path(f"step {step}")).mkdir(exist_ok=True)
            (folder / "step").write_text(str(step))
            tune.report({"step": step}, checkpoint=tune.Checkpoint(str(folder.absolute())))

    options = {"scheduler": PauseAfterEveryReport(), "stop": {"step": 2}, "callbacks": [KillAtResults(1, 2)]}
    results = search(with_devices(train, 1, cpus_per_device=8), num_samples=2, **options)
    assert_no_errors(results)
    for result in results:
        assert list(result.metrics_dataframe["step"]) == [1, 2]
        assert Path(result.checkpoint.path, "step").read_text() == "2"


@pytest.mark.slow
def test_a_trial_whose_reused_actor_dies_before_it_begins_is_retried_as_often_as_any(tmp_path):
    def train(config):
        try:
            tune.report({"score": 1})
        finally:  # Tune unwinds a stopped trial as it hands the actor to the next
            if first_time(tmp_path / config["search"]):
                os.kill(os.getpid(), signal.SIGKILL)

    options = {"num_samples": 2, "max_concurrent_trials": 1, "stop": {"training_iteration": 1}}
    results = search(with_devices(train, 1), {"search": "retries"}, failures=1, **options)
    assert [(result.error, len(history(result))) for result in results] == [(None, 1)] * 2
    assert Path(results[1].path, "error.txt").read_text().count("Failure #") == 1
    results = search(with_devices(train, 1), {"search": "does not"}, failures=0, **options)
    assert [type(result.error) for result in results] == [type(None), ActorDiedError]


@pytest.mark.slow
def test_a_restored_search_gets_back_the_whole_checkpoints_that_it_had_forgotten(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_GLOBAL_CHECKPOINT_S", "1000")
    epochs_again = {"whole": [], "every third": [3], "cut short": [2, 3], "mixed up": [1, 2, 3], "no metadata": [3]}

    class KeepFirstState(tune.Callback):
        def on_trial_result(self, **info):
            if first_time(tmp_path / "kept"):
                (state,) = wait_until(lambda: list(tmp_path.glob("search/experiment_state-*")))
                shutil.copy(state, tmp_path / "kept")

    def train(config):
        reporter = TuneReportCallback(checkpoint_every=3 if config["case"] == "every third" else 1)
        trainer = PL.Trainer(strategy="tune_ddp_split_batches", callbacks=[reporter], max_epochs=4, **QUIET)
        trainer.fit(build(PL, Scheduled, tmp_path / config["case"]), loader(29, 7), loader(11, 3))

    trainable = with_devices(train, 2, cpus_per_device=4)
    first = search(trainable, {"case": tune.grid_search(list(epochs_again))}, callbacks=[KeepFirstState()])
    assert_no_errors(first)
    folders = {result.config["case"]: sorted(Path(result.path).glob("checkpoint_*")) for result in first}
    scores = {result.config["case"]: [row["val_loss"] for row in history(result)] for result in first}
    shutil.rmtree(folders["every third"][1])
    os.truncate(folders["cut short"][2] / "checkpoint", 1000)
    shutil.copy(folders["mixed up"][2] / "checkpoint", folders["mixed up"][1])
    os.truncate(folders["no metadata"][3] / ".metadata.json", 10)
    shutil.copy("kept", *tmp_path.glob("search/experiment_state-*"))
    for path in [*epochs_again, *tmp_path.glob("*.results")]:
        os.remove(path)

    restored = tune.Tuner.restore(str(tmp_path / "search"), trainable).fit()
    assert_no_errors(restored)
    assert len(restored) == len(epochs_again)
    for result in restored:
        case = result.config["case"]
        assert [epoch for epoch, batch in notes(case) if batch == 0] == epochs_again[case], case
        assert [(row["training_iteration"], row["val_loss"]) for row in history(result)] == [
            *enumerate(scores[case], 1)
        ], case
        assert_same_weights(final_weights(result), unbroken(max_epochs=4))


@pytest.mark.slow
def test_it_resumes_on_another_device_count(tmp_path):
    def grow(controller, trial, result, scheduler):
        return tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 1}]) if result["training_iteration"] == 2 else None

    def train(config):
        fit_in_trial(build(PL, Scheduled), loader(29, 7), max_epochs=4)

    scheduler = ResourceChangingScheduler(resources_allocation_function=grow)
    results = search(with_devices(train, 1), scheduler=scheduler, reuse_actors=False)
    assert_no_errors(results)
    assert [row["ranks/world_size"] for row in history(results[0])] == [1, 1, 2, 2]
    assert_same_weights(final_weights(results[0]), unbroken(max_epochs=4))


@pytest.mark.slow
def test_pbt_takes_the_donors_state_and_its_own_learning_rate(tmp_path):
    class Model(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

        def state(self):
            moment = self.optimizers().state[self.net[0].weight].get("exp_avg", torch.zeros(()))
            return [self.net[0].weight.sum().item(), moment.sum().item()]

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 0:
                self.start = from_every_rank([self.optimizers().param_groups[0]["lr"], *self.state()])

        def on_train_epoch_end(self):
            if self.global_rank == 0:
                entry = {"lr": self.lr, "epoch": self.current_epoch, "start": self.start, "end": self.state()}
                note(tmp_path / tune.get_context().get_trial_id()[-1], entry)

    def train(config):
        fit_in_trial(build(PL, Model, config["lr"]), loader(29, 7), max_epochs=4)

    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": tune.uniform(0.01, 0.1)},
        resample_probability=0,
        synch=True,
    )
    space = {"lr": tune.grid_search([0.05, 1e-6])}
    assert_no_errors(
        search(with_devices(train, 2, cpus_per_device=4), space, scheduler=scheduler, metric="val_loss", mode="min")
    )
    donor, taker = notes(tmp_path / "0"), notes(tmp_path / "1")
    assert [entry["epoch"] for entry in taker] == [0, 1, 2, 3]
    mutated = taker[2]["lr"]
    assert mutated in (pytest.approx(0.04), pytest.approx(0.06))
    assert taker[2]["start"] == [pytest.approx([mutated / 4, *donor[1]["end"]])] * 2
    assert [rank[0] for rank in taker[3]["start"]] == [pytest.approx(mutated / 8)] * 2
