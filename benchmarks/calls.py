"""Single Trainer calls on ranks that are already running. Each function returns seconds."""

import tempfile
import time

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy, run_on_ranks

TEN_MILLION = (2200, 2200, 2200)


def _timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def fit(accelerator, strategy="tune_ddp", *, ranks=job.RANKS, hidden=(128,), copies=1, **options):
    """The job, with a checkpoint after each epoch."""
    job.hush()
    with tempfile.TemporaryDirectory() as directory:

        def whole():
            settings = job.QUIET | {"enable_checkpointing": True, "max_epochs": job.EPOCHS} | options
            trainer = pl.Trainer(
                accelerator=accelerator, devices=ranks, strategy=strategy, default_root_dir=directory, **settings
            )
            trainer.fit(job.Classifier(hidden), *job.loaders(copies=copies))

        return _timed(whole)


def stock_fit(accelerator):
    return run_on_ranks(fit, accelerator, "ddp", devices=job.RANKS)


class _StepClock(pl.Callback):
    """The mean over a stretch of steps, so that whatever happens between two steps counts."""

    def __init__(self, first, last):
        self.marks = {first: 0.0, last: 0.0}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx in self.marks:
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks[batch_idx] = time.perf_counter()


def step(accelerator, strategy, hidden, steps):
    job.hush()
    clock = _StepClock(3, 3 + steps)
    batch = job.BATCH * (job.RANKS if strategy == "tune_ddp_split_batches" else 1)
    trainer = pl.Trainer(
        accelerator=accelerator,
        devices=job.RANKS,
        strategy=strategy,
        max_steps=steps + 4,
        callbacks=[clock],
        **job.QUIET,
    )
    trainer.fit(job.Classifier(hidden), job.loaders(batch, copies=steps // 10 + 2)[0])
    return (clock.marks[3 + steps] - clock.marks[3]) / steps


def stock_step(accelerator, hidden, steps):
    return run_on_ranks(step, accelerator, "ddp", hidden, steps, devices=job.RANKS)


def predict(accelerator, ranks):
    """One batch with a new Trainer, as darts does for each point of a backtest."""
    model, data = job.Classifier(), DataLoader(TensorDataset(job.digits()[0][:1]))
    strategy = TuneDDPStrategy() if ranks > 1 else "auto"

    def backtest():
        for _ in range(50):
            pl.Trainer(accelerator=accelerator, devices=ranks, strategy=strategy, **job.QUIET).predict(model, data)

    return _timed(backtest) / 50
