"""`devices="auto"` on cards."""

import logging
import os
import subprocess
import sys
from contextlib import ExitStack

import lightning.pytorch as pl
import optuna
import pytest
import ray
import torch
from ray import tune

from lightning_tune_dp import TuneReportCallback, optimize, with_devices
from tests.packing import Until, at_work, fit, on_one_device
from tests.searches import assert_no_errors, note, notes, search, wait_until
from tests.simulated import cards

pytestmark = pytest.mark.broad


def start_ray(monkeypatch, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    ray.init(num_cpus=8, include_dashboard=False, logging_level=logging.WARNING)


def take(gb):
    return torch.empty(int(gb * 2**30), dtype=torch.uint8, device="cuda")


def test_a_trial_that_has_caught_a_shortage_which_its_neighbour_caused_runs_again(no_cluster, monkeypatch, tmp_path):
    """Others hold 14 GB of card 0, so both trials go to card 2."""

    def objective(trial):
        note(tmp_path / "runs", [trial.number, os.getpid()])
        if trial.number == 0:
            _held = take(5)
            has_run_out = Until(lambda _: (tmp_path / "ran out").exists())
            return fit(0.01, callbacks=[has_run_out], seconds=0.1, layer=torch.nn.Dropout)[0]
        try:
            _held = take(12)
        except torch.OutOfMemoryError:
            (tmp_path / "ran out").mkdir()  # trials that met in a file would take turns
            trial.set_user_attr("is_too_large", True)
            return float("inf")
        return fit(0.01, 2)[0]

    start_ray(monkeypatch, "0,2")
    optimize(study := optuna.create_study(), objective, "auto", n_trials=2, gpu_memory_gb=4)
    numbers, pids = zip(*notes(tmp_path / "runs"), strict=True)
    assert numbers == (0, 1, 1)
    assert study.trials[1].user_attrs == {}
    assert cards.one_card_each(pids) == [2, 2, 2]
    assert study.trials[1].value == pytest.approx(on_one_device(0.01, 2), abs=1e-6)
    wait_until(lambda: ray.available_resources().get("GPU") == 2, 10)


@pytest.mark.slow
def test_a_search_leaves_the_cards_that_others_have_filled(no_cluster, monkeypatch, tmp_path):
    """Others hold 14 GB of card 0 from the start, and take 13 of the first trial's card once that has ended."""

    def objective(trial):
        trial.set_user_attr("card", int(*ray.get_gpu_ids()))
        note(tmp_path / "runs", trial.number)
        return take(6).numel() / 2**30

    def colleague(study, trial):  # in a process of its own, since this one must touch no card
        if trial.number == 0:
            program = "import torch; x = torch.empty(13 * 2**30, dtype=torch.uint8, device='cuda'); print(); input()"
            mask = {"CUDA_VISIBLE_DEVICES": str(trial.user_attrs["card"]), "PYTHONUNBUFFERED": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | mask}
            stack.enter_context(subprocess.Popen([sys.executable, "-c", program], **pipes)).stdout.readline()

    start_ray(monkeypatch, "0,2,5")
    with ExitStack() as stack:
        optimize(study := optuna.create_study(), objective, "auto", n_trials=3, n_jobs=1, callbacks=[colleague])
    first, *later = (each.user_attrs["card"] for each in study.trials)
    assert later == [7 - first] * 2
    assert notes(tmp_path / "runs") == [0, 1, 1, 2]


@pytest.mark.slow
def test_trials_share_cards_and_the_last_one_borrows_the_other(no_cluster, monkeypatch, tmp_path):
    class Ranks(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.world_size == 2:
                note(tmp_path / "ranks", os.getpid())

    def train(config):
        def is_over(trainer):
            return trainer.world_size == 2 if config["is_last"] else at_work(tmp_path / "at work") >= 2

        note(tmp_path / "pids", os.getpid())
        loss, epochs = fit(0.01, callbacks=[TuneReportCallback(), Ranks(), Until(is_over)], seconds=0.2)
        return {"loss": loss, "epochs": epochs}

    start_ray(monkeypatch, "5,2")
    results = search(with_devices(train, "auto"), {"is_last": tune.grid_search([True, False, False])})
    assert_no_errors(results)
    first, second, third = cards.one_card_each(notes(tmp_path / "pids"))
    assert {first, second} == {2, 5} >= {third}
    assert sorted(cards.one_card_each(set(notes(tmp_path / "ranks")))) == [2, 5]
    for result in results:
        assert result.metrics["loss"] == pytest.approx(on_one_device(0.01, result.metrics["epochs"]), abs=1e-6)
