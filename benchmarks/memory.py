"""What the ranks hold."""

import ctypes
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy
from lightning_tune_dp._ranks.process.meter import Meter

GB = 2**30
_M_MMAP_THRESHOLD = -3
FIFTY_MILLION = (2048,) * 13


def _from_every_rank(module, value):
    return module.all_gather(torch.tensor(value, dtype=torch.float64)).tolist()


class _Rows(torch.utils.data.Dataset):
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, row):
        return self.array[row], 0


class _ReadsEverything(job.Classifier):
    def on_train_end(self):
        self.trainer.train_dataloader.dataset.array.sum()  # PSS counts only the pages that a rank has read
        self.trainer.strategy.barrier()
        self.pss = sum(_from_every_rank(self, psutil.Process().memory_full_info().pss))


def dataset_copies(accelerator, ranks, kind):
    """The PSS of all ranks with a 1 GB dataset, above the same run with a tiny one, in GB."""

    def pss(rows):
        array = torch.ones(rows, 64) if kind == "tensor" else np.ones((rows, 64), np.float32)
        trainer = pl.Trainer(accelerator=accelerator, devices=ranks, strategy="tune_ddp", max_steps=2, **job.QUIET)
        trainer.fit(model := _ReadsEverything(), DataLoader(_Rows(array), job.BATCH))
        return model.pss

    tiny = pss(2048)
    return (pss(GB // 256) - tiny) / GB


class _Weighed(job.Classifier):
    def on_train_batch_end(self, *args):
        state = self.optimizers().state
        tensors = [each for value in self.parameters() for each in (value, value.grad, *state[value].values())]
        held = sum(getattr(each, "to_local", each.detach)().nbytes for each in tensors)
        ctypes.CDLL(None).malloc_trim(0)  # or memory that has been freed would still count
        process = (
            torch.cuda.memory_allocated() if self.device.type == "cuda" else psutil.Process().memory_full_info().pss
        )
        self.held, self.process = _from_every_rank(self, held), _from_every_rank(self, process)


def model_state(accelerator, strategy, ranks):
    """The most that a rank holds of parameters, gradients and Adam's state, and its growth in all, in GB."""

    def weigh(hidden):
        trainer = pl.Trainer(accelerator=accelerator, devices=ranks, strategy=strategy, max_steps=2, **job.QUIET)
        trainer.fit(model := _Weighed(hidden), job.loaders()[0])
        return model.held, model.process

    _, small = weigh((128,))
    held, large = weigh(FIFTY_MILLION)
    return max(held) / GB, max(after - before for before, after in zip(small, large, strict=True)) / GB


class _Peaking(job.Classifier):
    """Above what the rank holds between two steps, from the second step on."""

    def setup(self, stage):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)  # or the holes that glibc keeps in its heap would count

    def teardown(self, stage):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)  # where glibc would have moved it by now

    def on_train_batch_start(self, batch, batch_idx):
        ctypes.CDLL(None).malloc_trim(0)
        self.meter = Meter(self.device, restart_peak=True)
        self.at_rest = self.meter.read()[0]

    def on_before_optimizer_step(self, optimizer):
        self.peak = max(_from_every_rank(self, self.meter.read()[0] - self.at_rest))


def peak_activations(accelerator, pieces):
    """In GB, for a slice of 16,384 samples through 32 narrow layers."""
    samples, (x, y) = 2**14, job.digits()
    rows = torch.arange(2 * job.RANKS * samples) % len(x)
    strategy = TuneDDPStrategy(micro_batch_size=samples // pieces)
    trainer = pl.Trainer(accelerator=accelerator, devices=job.RANKS, strategy=strategy, max_steps=2, **job.QUIET)
    trainer.fit(model := _Peaking((128,) * 32), DataLoader(TensorDataset(x[rows], y[rows]), job.RANKS * samples))
    return model.peak


class _Large(job.Classifier):
    """Notes the most that a rank has held above what it held in `setup`."""

    def setup(self, stage):
        ctypes.CDLL(None).malloc_trim(0)
        self.meter = Meter(torch.device("cpu"), restart_peak=True)
        self.at_rest = self.meter.read()[0]

    def on_load_checkpoint(self, checkpoint):
        self.load_peak = self.meter.read()[0] - self.at_rest

    def on_validation_end(self):
        self.peaks = _from_every_rank(self, self.load_peak)

    def predict_step(self, batch):
        return torch.ones(2**20)

    def on_predict_end(self):
        self.peaks = [self.meter.read()[0] - self.at_rest]


def loading_a_checkpoint(accelerator):
    """The largest peak of any rank, and the file's size, in GB."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(accelerator=accelerator, devices=job.RANKS, strategy="tune_ddp", max_steps=1, **job.QUIET)
        trainer.fit(_Large(FIFTY_MILLION), job.loaders()[0])
        trainer.save_checkpoint(path := Path(folder, "checkpoint"))
        trainer = pl.Trainer(accelerator=accelerator, devices=job.RANKS, strategy="tune_ddp", **job.QUIET)
        trainer.validate(model := _Large(FIFTY_MILLION), job.loaders()[1], ckpt_path=path, verbose=False)
        return max(model.peaks), path.stat().st_size / GB


def predicting_a_gigabyte(accelerator):
    """Rank 0's peak, in GB."""
    trainer = pl.Trainer(accelerator=accelerator, devices=job.RANKS, strategy="tune_ddp", **job.QUIET)
    trainer.predict(model := _Large(), DataLoader(TensorDataset(torch.arange(256))))
    return model.peaks[0]
