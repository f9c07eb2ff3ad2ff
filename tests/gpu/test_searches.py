"""Trials on cards, and what they cost."""

import os
import statistics
import time

import lightning.pytorch as pl
import pytest
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, run_on_ranks, with_devices
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.process import cards
from tests.gpu import test_networks
from tests.gpu.ranks import ONE_CARD, SIMULATED, with_two_ranks
from tests.models import QUIET, Regression, build, from_every_rank, loader
from tests.searches import assert_no_errors, first_time, is_running, note, notes, search, wait_until

pytestmark = pytest.mark.usefixtures("two_ranks")


def free_gb():
    return sum(card.free_gb for card in cards.survey())


def test_asha_on_reused_actors_and_the_memory_comes_back(tmp_path):
    class Model(Regression):
        def on_train_start(self):
            self.ballast = torch.empty(2**28, dtype=torch.uint8, device=self.device)
            ranks = from_every_rank((os.getpid(), torch.cuda.memory_allocated()))
            if self.global_rank == 0:
                note(tmp_path / "ranks", ranks)

    def train(config):
        trainer = pl.Trainer(strategy=TuneDDPStrategy(), callbacks=[TuneReportCallback()], max_epochs=4, **QUIET)
        trainer.fit(build(pl, Model, config["lr"]), loader(29, 4), loader(11, 3))

    pool.dismiss()
    before = free_gb()
    options = {"metric": "val_loss", "mode": "min", "scheduler": ASHAScheduler(grace_period=1, reduction_factor=2)}
    results = search(with_two_ranks(train), {"lr": tune.grid_search([0.05, 1e-5, 1e-6, 0.06])}, **options)
    assert_no_errors(results)
    assert sorted(result.metrics["training_iteration"] for result in results)[:2] == [1, 1]
    trials = notes(tmp_path / "ranks")
    assert len({tuple(pid for pid, _ in ranks) for ranks in trials}) == 1
    assert max(held for ranks in trials for _, held in ranks) < 1.5 * 2**28
    wait_until(lambda: not any(is_running(pid) for pid, _ in trials[0]) and free_gb() > before - 0.2, seconds=30)


@pytest.mark.parametrize("interval", [1.0, 2], ids=["between epochs", "in mid-epoch"])
def test_an_lstm_with_dropout_resumes_to_a_plain_trainers_weights(interval, tmp_path):
    """cuDNN keeps a generator of its own for that."""

    class Model(test_networks.Lstm):
        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 9 and first_time(tmp_path / "failure"):
                raise RuntimeError("once")

    def fit(**options):
        trainer = pl.Trainer(max_epochs=3, val_check_interval=interval, devices=1, **QUIET | options)
        trainer.fit(model := build(pl, Model, 0.3), test_networks.sentences(), test_networks.sentences())
        return test_networks.weights_of(model)

    def train(config):
        torch.save(fit(strategy=TuneDDPStrategy(), callbacks=[TuneReportCallback()]), tmp_path / "resumed.pt")

    assert_no_errors(search(with_devices(train, 1), failures=1))
    assert (tmp_path / "failure").exists()
    torch.testing.assert_close(torch.load(tmp_path / "resumed.pt"), fit(), rtol=0, atol=1e-6)


class Timed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        width = 8 if SIMULATED else 1024
        self.net = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
        )
        self.marks = []

    def training_step(self, batch, batch_idx):
        if batch_idx % 20 == 0:
            torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
        loss = self.net(batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def seconds_for(strategy, steps, method="fit"):
    """For the call, and for one step in it."""
    model, data = Timed(), DataLoader(TensorDataset(torch.randn(128 * steps, 64)), 64)
    ranks = {"devices": 1 if ONE_CARD else 2, "num_nodes": 2 if ONE_CARD else 1}
    start = time.perf_counter()
    getattr(pl.Trainer(strategy=strategy, accelerator="gpu", max_epochs=1, **ranks, **QUIET), method)(model, data)
    marks = model.marks[1:]
    return time.perf_counter() - start, (marks[-1] - marks[0]) / (20 * len(marks) - 20) if marks[1:] else None


def test_the_cost_against_stock_ddp(record_property):
    def train(config):
        rounds, steps = [], 41 if SIMULATED else 101
        for _ in range(2 if SIMULATED else 8):
            rounds.append(
                {
                    "step": seconds_for("tune_ddp", steps)[1],
                    "stock step": run_on_ranks(seconds_for, "ddp", steps)[1],
                    "fit": seconds_for("tune_ddp", 2)[0],
                    "predict": seconds_for("tune_ddp", 2, "predict")[0],
                }
            )
        return {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}

    assert_no_errors(results := search(with_two_ranks(train)))
    seconds = results[0].metrics
    ratio = seconds["step"] / seconds["stock step"]
    record_property("a step", f"{1000 * seconds['step']:.2f} ms, {ratio:.2f} of stock DDP's")
    record_property("a fit of 2 steps on warm ranks", f"{seconds['fit']:.2f} s")
    record_property("a predict of 4 batches", f"{seconds['predict']:.2f} s")
