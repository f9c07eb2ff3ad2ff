"""`devices="auto"`, with cores in the place of cards."""

import logging
import os
import re
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import optuna
import pytest
import ray
import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from torch import nn

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, optimize, with_devices
from tests import packing
from tests.packing import NoisyInValidation, Until, at_work, fit, on_one_device
from tests.searches import assert_no_errors, first_time, history, note, notes, search, wait_until

pytestmark = pytest.mark.broad


@pytest.fixture
def cores(no_cluster):
    return lambda number: ray.init(num_cpus=number, include_dashboard=False, logging_level=logging.WARNING)


class _Signal(logging.Handler):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def emit(self, record):
        note(self.path, record.getMessage())


@pytest.fixture
def said(tmp_path):
    """A file with the driver's messages, which trials can wait for."""
    logging.getLogger("lightning_tune_dp").addHandler(handler := _Signal(tmp_path / "said"))
    yield handler.path
    logging.getLogger("lightning_tune_dp").removeHandler(handler)


def assert_all_is_given_back():
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 10)


def test_a_core_takes_more_trials_while_they_gain_and_each_scores_as_on_one_device(cores, tmp_path, caplog):
    def objective(trial):
        lr = trial.suggest_float("lr", 0.001, 0.01)
        loss, epochs = fit(lr, callbacks=[Until(lambda _: at_work(tmp_path / "at work") >= 3)], seconds=0.05)
        trial.set_user_attr("epochs", epochs)
        return loss

    cores(1)
    optimize(study := optuna.create_study(), objective, "auto", n_trials=3, storage_path=tmp_path / "runs")
    expected = [on_one_device(each.params["lr"], each.user_attrs["epochs"]) for each in study.trials]
    assert [each.value for each in study.trials] == expected
    assert re.search(r"[23] trials on each core do \d\.\d times the work of one; the search ended before", caplog.text)
    assert_all_is_given_back()


@pytest.mark.slow
def test_trials_that_slow_each_other_go_back_to_taking_turns(cores, tmp_path, said):
    class Steps(pl.Callback):
        def on_train_batch_end(self, *_):
            note(tmp_path / "steps", [tune.get_context().get_trial_id(), os.getpid()])

    def train(config):
        def is_over(_):
            ids = [each for each, _ in notes(tmp_path / "steps")]
            is_decided = any("to itself" in line for line in notes(said))
            return is_decided and (len(set(ids[-40:])) == 1 or not config["waits"])

        fit(0.01, callbacks=[Steps(), Until(is_over)], seconds=0.05, lock=tmp_path / "card")

    cores(1)
    assert_no_errors(search(with_devices(train, "auto"), {"waits": tune.grid_search([True, False, False, False])}))
    assert any(
        re.match("Each trial has a core to itself; a second (gained|made them slower)", each) for each in notes(said)
    )
    ids, pids = zip(*notes(tmp_path / "steps"), strict=True)
    assert len(set(ids)) == 4
    assert len(set(pids)) == 2
    assert_all_is_given_back()


class Hungry(packing.Light):
    """Its batch does not fit in one piece."""

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > 4 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().training_step(batch, batch_idx)


@pytest.mark.slow
def test_a_trial_that_runs_out_beside_another_goes_on_alone_and_reports_nothing_twice(cores, tmp_path, caplog):
    class Crowded(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            note(tmp_path / "epochs", trainer.current_epoch)
            if trainer.current_epoch == 5 and first_time(tmp_path / "ran out"):
                raise torch.OutOfMemoryError("CUDA out of memory.")

    def train(config):
        report = TuneReportCallback("val_loss", checkpoint_every=3)
        if first_time(tmp_path / "first") or (tmp_path / "first").read_text() == str(config):
            (tmp_path / "first").write_text(str(config))
            fit(0.01, callbacks=[report, Until(lambda _: (tmp_path / "ran out").exists())], seconds=0.05)
            return
        try:
            fit(0.01, 7, [report, Crowded()])
        except RuntimeError:  # as many searches do, and here it would give a wrong score
            tune.report({"val_loss": float("inf")})

    cores(1)
    results = search(with_devices(train, "auto"), {"number": tune.grid_search([0, 1])})
    assert_no_errors(results)
    (second,) = (each for each in results if str(each.config) != (tmp_path / "first").read_text())
    assert notes(tmp_path / "epochs") == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6]
    for rows in (history(second), notes(Path(second.path, "result.json"))):
        assert [row["training_iteration"] for row in rows] == list(range(1, 8))
        assert [row["val_loss"] for row in rows] == [on_one_device(0.01, epochs) for epochs in range(1, 8)]
    assert "ran out of memory beside other work" in caplog.text
    assert not list(Path(second.path).glob("error*"))


@pytest.mark.slow
def test_alone_a_trial_goes_on_in_pieces_unless_it_has_batch_norm(cores):
    def objective(trial):
        return fit(0.01, 2, mixin=Hungry, layer=partial(nn.BatchNorm1d, 8) if trial.number == 0 else nn.Identity)[0]

    cores(1)
    study = optuna.create_study()
    with pytest.raises(torch.OutOfMemoryError, match="since BatchNorm would then see one piece"):
        optimize(study, objective, "auto", n_trials=1)
    optimize(study, objective, "auto", n_trials=1)
    assert [each.value for each in study.trials] == [None, pytest.approx(on_one_device(0.01, 2), abs=1e-6)]


@pytest.mark.slow
@pytest.mark.parametrize("noise", [{"layer": nn.Dropout}, {"noisy": True}], ids=["dropout", "a validation loader"])
def test_the_last_trial_grows_with_a_spare_process_unless_its_random_numbers_would_change(cores, tmp_path, noise):
    def keeps_its_size(record):
        if "Trial 0 does not grow beyond 1 device: its steps or its loaders draw random numbers" in record.getMessage():
            (tmp_path / "keeps its size").mkdir()  # trials that met in a file would take turns
        return True

    def objective(trial):
        logging.getLogger("lightning_tune_dp").addFilter(keeps_its_size)
        if trial.number == 0:
            loss, epochs = fit(0.01, callbacks=[Until(lambda _: (tmp_path / "warm").exists())], seconds=0.1, **noise)
        else:
            loss, epochs = fit(0.01, callbacks=[Until(has_grown)], seconds=0.1, layer=NoisyInValidation)
        trial.set_user_attr("epochs", epochs)
        return loss

    def has_grown(trainer):
        from lightning_tune_dp._ranks import pool

        if pool.spares() == {1: True} and (tmp_path / "keeps its size").exists() and not (tmp_path / "warm").exists():
            (tmp_path / "warm").mkdir()
            note(tmp_path / "pids", ray.get(pool._spares[1].first_answer))
        return trainer.world_size == 2 and not note(tmp_path / "pids", pool.process_of(1).pid)

    cores(2)
    optimize(study := optuna.create_study(), objective, "auto", n_trials=2)
    spare, rank_1 = notes(tmp_path / "pids")
    assert spare == rank_1
    epochs = [each.user_attrs["epochs"] for each in study.trials]
    assert study.trials[0].value == on_one_device(0.01, epochs[0], **noise)
    assert study.trials[1].value == pytest.approx(on_one_device(0.01, epochs[1], layer=NoisyInValidation), abs=1e-6)


@pytest.mark.slow
def test_a_trial_that_starts_over_finds_its_folder_empty_and_ends_with_its_own_score(cores, tmp_path):
    def train(config):
        os.mkdir("model")
        is_first = first_time(tmp_path / "first")
        for _ in range(5 if is_first else 2):
            tune.report({"loss": 100})
        fit(0.01, 1, mixin=Hungry)
        return {"loss": 1, "test_loss": ray.get(ray.remote(num_cpus=1.5)(lambda: 2).remote())}

    cores(3)
    results = search(with_devices(train, "auto"))
    assert_no_errors(results)
    assert [row["loss"] for row in history(results[0])] == [100] * 5 + [1]
    assert (results[0].metrics["loss"], results[0].metrics["test_loss"]) == (1, 2)


@pytest.mark.slow
def test_a_trial_whose_hook_appends_to_a_file_keeps_its_size(cores, tmp_path):
    class Appending(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            with open(tmp_path / "epochs", "a") as file:
                print(trainer.current_epoch, file=file)

    def train(config):
        said = []
        logging.getLogger("lightning_tune_dp").addFilter(lambda record: not said.append(record.getMessage()))
        is_over = Until(lambda trainer: trainer.world_size > 1 or any("does not grow" in each for each in said))
        return {"epochs": fit(0.01, callbacks=[Appending(), is_over], seconds=0.1)[1], "said": "".join(said)}

    cores(2)
    (result,) = search(with_devices(train, "auto"))
    assert notes(tmp_path / "epochs") == list(range(result.metrics["epochs"]))
    assert "`Appending.on_train_epoch_end` seems to change files" in result.metrics["said"]


@pytest.mark.slow
def test_under_pbt_a_trial_that_runs_out_after_its_exploit_goes_on_from_its_donor(cores):
    def train(config):
        fit(config["lr"], 4, [TuneReportCallback("val_loss")], mixin=Hungry if config["hungry"] else packing.Light)

    def mutate(config):
        return config | {"lr": 0.05, "hungry": True}

    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, custom_explore_fn=mutate, synch=True
    )
    cores(2)
    space = {"lr": tune.grid_search([0.05, 1e-6]), "hungry": False}
    results = search(with_devices(train, "auto"), space, scheduler=scheduler, metric="val_loss", mode="min")
    assert_no_errors(results)
    donor, taker = ([row["val_loss"] for row in notes(each)] for each in sorted(Path().glob("*.results")))
    assert donor == [on_one_device(0.05, epochs) for epochs in range(1, 5)]
    assert taker == pytest.approx([on_one_device(1e-6, 1), on_one_device(1e-6, 2), *donor[2:]], abs=1e-6)


def test_what_cannot_grow_keeps_its_size(cluster):
    def train(config):
        return {"loss": fit(0.01, 2, [TuneReportCallback(on="validation_batch_end")], strategy=strategy)[0]}

    strategy = TuneDDPStrategy(split_batches=False)
    results = search(with_devices(train, " Auto"))
    assert_no_errors(results)
    assert results[0].metrics["loss"] == on_one_device(0.01, 2)
