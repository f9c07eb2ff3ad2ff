"""Searches whose last trials leave devices idle, with and without `max_devices`.

Two cores cannot show four ranks gaining, so in most of them the step sleeps.
"""

import contextlib
import io
import os
import random
import statistics
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, ResourceChangingScheduler
from torch.utils.data import DataLoader, Subset

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices

DEVICES, BATCH, PIECE, STEPS = 4, 16, 4, 4
SECONDS_FOR_AN_EPOCH = 2.0
keep_in = None


@dataclass
class Outcome:
    seconds: float
    """All of `Tuner.fit`."""
    device_time: float
    """From the search's first batch to its last report."""
    empty: float
    """The part of that in which a device had no trial of its own."""
    epochs: int
    longest_standstill: float
    sizes: list[int]

    @property
    def outside_steps(self):
        """Also counts reports, checkpoints and Lightning's own work, which no further device can shorten."""
        return self.device_time - self.epochs * SECONDS_FOR_AN_EPOCH


class _Sleeping(job.Classifier):
    def __init__(self, quality=0.0, *, per_step=0.0, per_sample=0.0):
        super().__init__()
        self.quality, self.per_step, self.per_sample = quality, per_step, per_sample

    def training_step(self, batch):
        time.sleep(self.per_step + len(batch[0]) * self.per_sample)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        self.log("val_loss", self.quality + 1 / (2 + self.current_epoch))


class _Clock(pl.Callback):
    """Rank 0 notes when each step began, and on how many ranks."""

    def __init__(self, folder):
        self.path = Path(folder, f"{tune.get_context().get_trial_id()} {time.time()}")

    def on_train_batch_start(self, trainer, *_):
        if trainer.is_global_zero:
            with self.path.open("a") as file:
                print(time.time(), trainer.world_size, file=file)


def _standstills(steps):
    """What the last step before a change and the first two after it took beyond the usual."""
    gaps = [(int(ranks), later - time) for (time, ranks), (later, _) in pairwise(steps)]
    stretches = [[gap for _, gap in group] for _, group in groupby(gaps, key=lambda each: each[0])]
    for old, new in pairwise(stretches):
        yield old[-1] - statistics.median(old) + sum(gap - statistics.median(new) for gap in new[:2])


def _search(name, fit, configs, accelerator, most, *, scheduler=None, reuse=True):
    time.sleep(2)  # for the last arm's processes to end
    with tempfile.TemporaryDirectory() as clocks, tempfile.TemporaryDirectory() as storage:

        def train(config):
            job.hush()
            fit(
                config,
                [
                    TuneReportCallback("val_loss", on="train_epoch_end", checkpoint_every=config.get("every", 1)),
                    _Clock(clocks),
                ],
            )

        tuner = tune.Tuner(
            with_devices(train, 1, accelerator=accelerator, max_devices=most),
            param_space=configs,
            tune_config=tune.TuneConfig(
                metric="val_loss", mode="min", scheduler=scheduler, reuse_actors=reuse, time_budget_s=1200
            ),
            run_config=tune.RunConfig(
                name=f"{name}, max_devices={most}", storage_path=os.path.abspath(keep_in or storage), verbose=0
            ),
        )
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            results = tuner.fit()
        seconds = time.perf_counter() - start
        assert not results.errors, results.errors
        lines = (path.read_text().splitlines() for path in Path(clocks).iterdir())
        attempts = [[tuple(map(float, line.split())) for line in each] for each in lines]
    epochs = sum(result.metrics["training_iteration"] for result in results)
    starts, ends = ([result.metrics[f"ranks/{name}"] for result in results] for name in ("working_from", "reported_at"))
    device_time = DEVICES * (max(ends) - min(starts))
    sizes = [int(size) for size, _ in groupby(ranks for _, ranks in max(attempts, key=len))]
    standstill = max((each for steps in attempts for each in _standstills(steps)), default=0.0)
    return Outcome(seconds, device_time, device_time - (sum(ends) - sum(starts)), epochs, standstill, sizes)


def _sleep(config, callbacks):
    data = DataLoader(Subset(job.loaders()[0].dataset, range(config.get("steps", STEPS) * BATCH)), BATCH, shuffle=True)
    strategy = TuneDDPStrategy(micro_batch_size=PIECE)
    trainer = pl.Trainer(max_epochs=config["epochs"], strategy=strategy, callbacks=callbacks, **job.QUIET)
    trainer.fit(_Sleeping(config["quality"], per_sample=SECONDS_FOR_AN_EPOCH / (STEPS * BATCH)), data)


def one_long_trial(accelerator, most, steps):
    """It sleeps for 130 s on one device, in epochs of so many `steps`, and the others for 10 s."""
    configs = {"epochs": tune.grid_search([260 // steps, *[20 // steps] * 3]), "steps": steps, "quality": 0.0}
    return _search(f"One long trial, {steps} steps in an epoch", _sleep, configs, accelerator, most)


class _Replayed(FIFOScheduler):
    """Stops each trial where ASHA does if all devices start together and keep the same pace.

    ASHA itself decides by who reports first, and two runs of one search then differ fourfold in their work.
    """

    def __init__(self, qualities):
        super().__init__()
        asha, self.epochs = ASHAScheduler(metric="loss", mode="min", max_t=100, grace_period=1, reduction_factor=4), {}
        waiting, running = deque(qualities), []
        while waiting or running:
            while waiting and len(running) < DEVICES:
                running.append(trial := SimpleNamespace(trial_id=waiting.popleft()))
                asha.on_trial_add(None, trial)
            for trial in list(running):
                epoch = self.epochs[trial.trial_id] = self.epochs.get(trial.trial_id, 0) + 1
                if (
                    asha.on_trial_result(None, trial, {"training_iteration": epoch, "loss": trial.trial_id})
                    == self.STOP
                ):
                    running.remove(trial)

    def on_trial_result(self, tune_controller, trial, result):
        return self.STOP if result["training_iteration"] >= self.epochs[trial.config["quality"]] else self.CONTINUE


def asha(accelerator, most, *, resizing=False):
    qualities = random.Random(0).sample([number / 16 for number in range(16)], 16)
    scheduler = ResourceChangingScheduler(_Replayed(qualities)) if resizing else _Replayed(qualities)
    name, configs = "Resized" if resizing else "ASHA", {"epochs": 100, "quality": tune.grid_search(qualities)}
    return _search(name, _sleep, configs, accelerator, most, scheduler=scheduler, reuse=not resizing)


def same_on_any_slice(accelerator, most):
    """As on a card that the batch does not fill. Unlike the tiny model's step, sleep does not drift."""

    def fit(config, callbacks):
        strategy = TuneDDPStrategy()
        trainer = pl.Trainer(max_epochs=config["epochs"], strategy=strategy, callbacks=callbacks, **job.QUIET)
        trainer.fit(_Sleeping(per_step=0.05), job.loaders()[0])

    return _search("No gain", fit, {"epochs": 120, "every": 120}, accelerator, most)


def _compute(config, callbacks):
    trainer = pl.Trainer(max_epochs=config["epochs"], strategy=TuneDDPStrategy(), callbacks=callbacks, **job.QUIET)
    trainer.fit(job.Classifier(config["hidden"]), *job.loaders(config["batch"], copies=config["copies"]))


def wide(accelerator, most):
    configs = {"epochs": 8, "every": 8, "hidden": job.TEN_MILLION, "batch": 1400, "copies": 8}
    return _search("Wide", _compute, configs, accelerator, most)


def tiny(accelerator, most):
    configs = {"epochs": 50, "every": 50, "hidden": (128,), "batch": job.BATCH, "copies": 64}
    return _search("Tiny", _compute, configs, accelerator, most)
