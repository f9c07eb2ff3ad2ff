"""The examples for other libraries, on cards."""

import os
import runpy
from functools import partial
from pathlib import Path

import optuna
import pytest
import ray
import torch
from ray import tune
from torch.utils.data import TensorDataset

from lightning_tune_dp import optimize, run_on_ranks, with_devices
from lightning_tune_dp._cli.search_log import read_search
from tests.loopback import ROOT
from tests.models import from_every_rank
from tests.searches import assert_no_errors, history, meet, note, notes, search, wait_until
from tests.simulated import cards

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def test_eight_darts_trials_run_at_once_on_a_card_each(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/darts_search.py"))
    train_darts = example["train"]

    def train(config, series):
        meet(tmp_path / "met", 8)
        train_darts(config, *series)

    trainable = tune.with_parameters(with_devices(train, 1), series=example["monthly_changes"]())
    results = search(trainable, {"hidden_dim": 4, "layers": 1, "epochs": 1}, num_samples=8, time_budget_s=350)
    assert_no_errors(results)
    assert sorted(cards.one_card_each([result.metrics["pid"] for result in results])) == list(range(8))
    assert all(result.metrics["val_loss"] > 0 for result in results)
    assert not cards.touched(os.getpid())


def test_the_hugging_face_and_plain_pytorch_examples(tmp_path, capfd):
    from transformers import AutoModelForCausalLM

    from tests.libraries.test_transformers import save_tiny_model

    save_tiny_model(tmp_path)
    train_hf = runpy.run_path(str(ROOT / "examples/hf_trainer.py"))["train"]
    train_plain = runpy.run_path(str(ROOT / "examples/plain_pytorch.py"))["train"]

    def train(config):
        train_hf(config, partial(AutoModelForCausalLM.from_pretrained, tmp_path), [1, 2] * 16 * 32)
        train_plain(config)
        note(tmp_path / "pids", run_on_ranks(lambda: from_every_rank(os.getpid())))

    results = search(with_devices(train, 2), {"lr": 0.01, "epochs": 2})
    assert_no_errors(results)
    assert len(set(cards.one_card_each(notes("pids")[0]))) == 2
    assert history(results[0])[1]["steps"] == 4
    assert results[0].metrics["accuracy"] > 0.7
    assert "DistributedDataParallel on 2 ranks, whole batch 8" in capfd.readouterr().out


def test_the_optuna_example_runs_four_trials_of_two_at_once(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/optuna_study.py"))["objective"]
    data = TensorDataset(torch.rand(64, 64), torch.arange(64) % 10)

    def objective(trial):
        meet(tmp_path / "met", 4)
        trial.set_user_attr("pids", run_on_ranks(lambda: from_every_rank(os.getpid())))
        return torch.tensor(example(trial, data, data), device="cuda")

    optimize(study := optuna.create_study(), objective, 2, n_trials=4, storage_path="runs")
    held = [cards.one_card_each(trial.user_attrs["pids"]) for trial in study.trials]
    assert sorted(card for pair in held for card in pair) == list(range(8))
    assert all(trial.value > 0 for trial in study.trials)
    assert not cards.touched(os.getpid())
    drawn = [[card.name for card in trial.attempts[0].cards] for trial in read_search(Path("runs")).trials]
    assert drawn == [[f"gpu{card}" for card in pair] for pair in held]
    wait_until(lambda: ray.available_resources().get("GPU") == 8, seconds=10)
