"""A darts-sized LSTM under `devices="auto"`, against one trial for each card. The times are shown, and never judged."""

import time

import lightning.pytorch as pl
import optuna
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp import TuneDDPStrategy, optimize
from lightning_tune_dp._ranks import local_ray
from tests.gpu.ranks import SIMULATED
from tests.models import QUIET

TRIALS, EPOCHS, WINDOWS = (2, 1, 64) if SIMULATED else (24, 50, 2048)


class Forecaster(pl.LightningModule):
    """The defaults of darts' `RNNModel`: one layer of 25 units, windows of 24, and batches of 32."""

    def __init__(self, lr):
        super().__init__()
        self.lr, self.lstm, self.head = lr, nn.LSTM(1, 25, batch_first=True), nn.Linear(25, 1)

    def training_step(self, batch):
        (windows,) = batch
        loss = (self.head(self.lstm(windows[:, :-1])[0]) - windows[:, 1:]).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def objective(trial):
    torch.manual_seed(0)
    windows = torch.arange(WINDOWS + 24.0).div(7).sin().unfold(0, 25, 1).unsqueeze(-1)
    trainer = pl.Trainer(max_epochs=EPOCHS, strategy=TuneDDPStrategy(), **QUIET)
    trainer.fit(Forecaster(1e-3 * (1 + trial.number % 2)), DataLoader(TensorDataset(windows), 32, shuffle=True))
    return float(trainer.callback_metrics["loss"])


def test_an_lstm_scores_the_same_on_a_shared_card(monkeypatch, record_property, caplog):
    """There are two configs, so that two trials alone give all the scores."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    local_ray.start()
    start = time.perf_counter()
    optimize(shared := optuna.create_study(), objective, "auto", n_trials=TRIALS, accelerator="gpu")
    record_property(f"{TRIALS} trials", f"{time.perf_counter() - start:.0f} s")
    for line in (each for each in caplog.messages if " card" in each):
        record_property("it says", line)
    optimize(alone := optuna.create_study(), objective, 1, n_trials=2, accelerator="gpu")
    expected = [each.value for each in alone.trials] * (TRIALS // 2)
    assert [each.value for each in shared.trials] == pytest.approx(expected, rel=1e-3)
    record_property("a warm trial alone", f"{alone.trials[1].duration.total_seconds():.1f} s")
