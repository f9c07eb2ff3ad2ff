"""What the ranks hold."""

import ctypes

import lightning.pytorch as pl
import numpy as np
import psutil
import torch
from torch.utils.data import DataLoader

from benchmarks import job

GB = 2**30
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
