"""Single Trainer calls on ranks that are already running. Each function returns seconds."""

import tempfile
import time

import lightning.pytorch as pl
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy, run_on_ranks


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
            trainer.fit(job.Classifier(hidden), *job.loaders(job.BATCH * (1 if strategy == "ddp" else ranks), copies))

        return _timed(whole)


def stock_fit(accelerator):
    return run_on_ranks(fit, accelerator, "ddp", devices=job.RANKS)


def predict(accelerator, ranks):
    """One batch with a new Trainer, as darts does for each point of a backtest."""
    model, data = job.Classifier(), DataLoader(TensorDataset(job.digits()[0][:1]))
    strategy = TuneDDPStrategy() if ranks > 1 else "auto"

    def backtest():
        for _ in range(50):
            pl.Trainer(accelerator=accelerator, devices=ranks, strategy=strategy, **job.QUIET).predict(model, data)

    return _timed(backtest) / 50
