"""Trials that gain from more ranks on any machine, since their steps sleep, and that end when a condition holds."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_tune_dp import TuneDDPStrategy
from tests.models import QUIET, Regression, build, loader
from tests.searches import note, notes, wait_until

PIECE, BATCH = 2, 8


class Sleepy(Regression):
    def __init__(self, seconds=0.02, seconds_for_each_rank=0.0):
        super().__init__(lr=0.003)
        self.net = nn.Sequential(
            nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
        ).double()
        self.seconds, self.seconds_for_each_rank = seconds, seconds_for_each_rank

    def training_step(self, batch, batch_idx):
        torch.set_num_threads(1)  # the CPUs of the tests are only logical ones
        time.sleep(self.seconds * len(batch[0]) + self.seconds_for_each_rank * (self.trainer.world_size - 1))
        return super().training_step(batch, batch_idx)


class Log(pl.Callback):
    """Notes the ranks' processes whenever they change. Stops after an epoch once "<path>.stop" exists."""

    def __init__(self, path):
        self.path, self.pids = Path(path), None

    def on_train_batch_end(self, trainer, *_):
        pids = [trainer.strategy.broadcast(os.getpid(), rank) for rank in range(trainer.world_size)]
        if pids != self.pids and trainer.is_global_zero:
            note(self.path, pids)
        self.pids = pids

    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = self.path.with_suffix(".stop").exists()


def sizes(path):
    return list(map(len, notes(path)))


def stop(*paths):
    for path in paths:
        Path(path).with_suffix(".stop").touch()


@contextmanager
def meanwhile(story, *paths):
    """The story runs beside the search, and its end stops the trials."""

    def tell():
        try:
            story()
        finally:
            stop(*paths)

    with ThreadPoolExecutor(1) as pool:
        told = pool.submit(tell)
        yield
        told.result()


def until_size(path, size):
    wait_until(lambda: sizes(path)[-1:] == [size], 120)


def fit(callbacks=(), *, epochs=10_000, batch=BATCH, said=None, **sleep):
    if said:
        logging.getLogger("lightning_tune_dp").addHandler(logging.FileHandler(said))
    strategy = TuneDDPStrategy(micro_batch_size=PIECE)
    trainer = pl.Trainer(strategy=strategy, callbacks=list(callbacks), max_epochs=epochs, **QUIET | {"devices": 1})
    trainer.fit(model := build(pl, Sleepy, **sleep), loader(5 * batch, batch, shuffle=True), loader(6, 3))
    weights = torch.cat([value.flatten().double().cpu() for value in model.state_dict().values()])
    return {
        "weights": weights.tolist(),
        "epochs": trainer.current_epoch,
        "loss": float(trainer.callback_metrics["val_loss"]),
    }


def assert_as_on_one_rank(outcome, **options):
    expected = fit(epochs=outcome["epochs"], seconds=0, **options)
    torch.testing.assert_close({name: outcome[name] for name in expected}, expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(outcome["weights"], expected["weights"], rtol=0, atol=1e-9)
