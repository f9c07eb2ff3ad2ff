"""Whole searches, one trial at a time. A trial's time is the gap between two trials' ends, as the driver sees it."""

import statistics
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import lightning.pytorch as pl
import optuna
import psutil
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

from benchmarks import job
from lightning_tune_dp import OptunaPruningCallback, TuneDDPStrategy, TuneReportCallback, optimize, with_devices


@dataclass
class Timing:
    search: float
    trial: float
    processes: int


class _Clock(tune.Callback):
    def __init__(self):
        self.ends, self.processes = [], 0

    def on_trial_result(self, iteration, trials, trial, result, **info):
        if not self.processes:  # once, in the first trial, which the median leaves out
            self.processes = _count_actors()

    def on_trial_complete(self, **info):
        self.ends.append(time.perf_counter())


def _count_actors():
    titles = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            titles.append(" ".join(process.cmdline()))
    return sum(
        title.startswith("ray::") and not title.startswith(("ray::IDLE", "ray::Dash", "ray::Runtime"))
        for title in titles
    )


def run(trainable, trials, *, reuse=True):
    clock = _Clock()
    with tempfile.TemporaryDirectory() as storage:
        tuner = tune.Tuner(
            trainable,
            param_space={"storage": storage},
            tune_config=tune.TuneConfig(num_samples=trials, reuse_actors=reuse, max_concurrent_trials=1),
            run_config=tune.RunConfig(storage_path=storage, verbose=0, callbacks=[clock]),
        )
        start = time.perf_counter()
        results = tuner.fit()
        seconds = time.perf_counter() - start
    assert not results.errors, results.errors
    assert len(clock.ends) == trials
    return Timing(seconds, statistics.median(end - last for last, end in pairwise(clock.ends)), clock.processes)


def ours(accelerator):
    def train(config):
        job.hush()
        trainer = pl.Trainer(
            max_epochs=job.EPOCHS, strategy=TuneDDPStrategy(), callbacks=[TuneReportCallback()], **job.QUIET
        )
        trainer.fit(job.Classifier(), *job.loaders(job.BATCH * job.RANKS))

    return with_devices(train, job.RANKS, accelerator=accelerator)


def one_device(accelerator):
    def train(config):
        job.hush()
        callbacks = [TuneReportCheckpointCallback()]
        trainer = pl.Trainer(
            max_epochs=job.EPOCHS, accelerator=accelerator, devices=1, callbacks=callbacks, **job.QUIET
        )
        trainer.fit(job.Classifier(), *job.loaders())

    return tune.with_resources(train, {"cpu": 1, "gpu": int(accelerator == "gpu")})


def ray_train(accelerator):
    """Ray's documented recipe for tuning a distributed Lightning run."""

    def on_each_worker():
        from ray.train import lightning as integration

        job.hush()
        trainer = pl.Trainer(
            max_epochs=job.EPOCHS,
            accelerator=accelerator,
            devices="auto",
            strategy=integration.RayDDPStrategy(),
            plugins=[integration.RayLightningEnvironment()],
            callbacks=[integration.RayTrainReportCallback()],
            **job.QUIET,
        )
        integration.prepare_trainer(trainer).fit(job.Classifier(), *job.loaders())

    def train(config):
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        from ray.tune.integration.ray_train import TuneReportCallback as Relay

        TorchTrainer(
            on_each_worker,
            scaling_config=ScalingConfig(num_workers=job.RANKS, use_gpu=accelerator == "gpu"),
            run_config=RunConfig(
                name=tune.get_context().get_trial_id(), storage_path=config["storage"], callbacks=[Relay()]
            ),
        ).fit()

    return train


def study(accelerator, trials, storage=None):
    """The same job under `optimize`. Returns the median gap between two trials' ends."""

    def objective(trial):
        job.hush()
        pl.seed_everything(trial.suggest_int("seed", 0, 1000))
        callbacks = [OptunaPruningCallback(trial, "val_loss")]
        trainer = pl.Trainer(max_epochs=job.EPOCHS, strategy=TuneDDPStrategy(), callbacks=callbacks, **job.QUIET)
        trainer.fit(job.Classifier(), *job.loaders(job.BATCH * job.RANKS))
        return trainer.callback_metrics["val_loss"].item()

    ends, unpruned = [], optuna.create_study(storage=storage, pruner=optuna.pruners.NopPruner())
    options = {"n_trials": trials, "n_jobs": 1, "callbacks": [lambda *_: ends.append(time.perf_counter())]}
    optimize(unpruned, objective, job.RANKS, accelerator=accelerator, **options)
    return statistics.median(end - last for last, end in pairwise(ends))
