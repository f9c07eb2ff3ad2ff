"""Trials whose steps sleep, so that any machine can carry several, and that go on until a condition holds."""

import fcntl
import os
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import default_collate

from lightning_tune_dp import TuneDDPStrategy
from tests.models import QUIET, Regression, build, loader

STEPS = 4


def has_waited_for(lock):
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return True
    return False


class Light(Regression):
    """With a `lock`, the steps of all trials take turns, and changing over costs time, as on a card that each fills."""

    def __init__(self, lr, seconds=0.0, lock=None, layer=nn.Identity):
        super().__init__(lr)
        self.net.insert(2, layer().double())
        self.seconds, self.lock = seconds, lock

    def training_step(self, batch, batch_idx):
        torch.set_num_threads(1)  # the CPUs of the tests are only logical ones
        with open(self.lock or os.devnull, "a") as file:
            time.sleep(self.seconds * len(batch[0]) / 8 * (1.5 if self.lock and has_waited_for(file) else 1))
        return super().training_step(batch, batch_idx)


class NoisyInValidation(nn.Module):
    def forward(self, x):
        return x if self.training else x + torch.randn_like(x)


def with_noise(samples):
    x, *rest = default_collate(samples)
    return [x + torch.randn_like(x), *rest]


class Until(pl.Callback):
    def __init__(self, condition):
        self.condition = condition

    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.is_global_zero and bool(self.condition(trainer))


def fit(
    lr,
    epochs=10_000,
    callbacks=(),
    *,
    mixin=Light,
    strategy=None,
    accelerator="auto",
    data=None,
    noisy=False,
    **options,
):
    """Returns the validation loss and the number of epochs."""
    strategy = strategy or TuneDDPStrategy()
    settings = {"strategy": strategy, "accelerator": accelerator, "devices": 1, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(callbacks=list(callbacks), max_epochs=epochs, **settings, **QUIET)
    held_out = loader(12, 6, collate_fn=with_noise if noisy else None)
    trainer.fit(build(pl, mixin, lr, **options), data or loader(8 * STEPS, 8, shuffle=True), held_out)
    return float(trainer.callback_metrics["val_loss"]), trainer.current_epoch


def on_one_device(lr, epochs, **options):
    return fit(lr, epochs, strategy="auto", accelerator="cpu", **options)[0]


def at_work(folder):
    """Notes that this process trains, and returns how many have done so."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, str(os.getpid())).touch()
    return len(os.listdir(folder))
