"""What it costs to watch the state that a model keeps. Each case is a fit whose size can be multiplied."""

import gc
import time

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy

USERS, RECORDS = 2000, 20
VALIDATION_BATCHES, IDS = 150, 512
STEPS, STEPS_BETWEEN_VALIDATIONS = 100, 10
SCALES = (1, 10)
OURS = {
    "2 ranks": (job.RANKS, {}),
    '1 rank with "auto"': (1, {"micro_batch_size": "auto"}),
}


def _batches(count):
    x, y = job.digits()
    rows = torch.arange(count * job.BATCH) % len(x)
    return DataLoader(TensorDataset(x[rows], y[rows]), job.BATCH)


class _CollectsIds(job.Classifier):
    def on_validation_start(self):
        self.ids = set()

    def validation_step(self, batch, batch_idx):
        self.ids.update(range(IDS * batch_idx, IDS * (batch_idx + 1)))
        super().validation_step(batch)


class _KeepsHistory(job.Classifier):
    def __init__(self):
        super().__init__()
        self.history = []

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.history.append({"step": self.global_step, "loss": loss.item()})
        return loss


def _table(scale):
    model = job.Classifier()
    model.table = {user: [{"item": item} for item in range(RECORDS)] for user in range(USERS * scale)}
    return model, STEPS, 2


def _ids(scale):
    return _CollectsIds(), STEPS_BETWEEN_VALIDATIONS, VALIDATION_BATCHES * scale


CASES = {
    "a table that no step touches": _table,
    "ids collected in a set": _ids,
    "a history that is never cleared": lambda scale: (_KeepsHistory(), STEPS * scale, 2),
    "no state (the control)": lambda scale: (job.Classifier(), STEPS * scale, 2),
}
"""Each gives the model, the number of its training steps, and the batches of each validation."""


def cpu_seconds(accelerator, case, scale, arm=None):
    """Those of this process, which is rank 0. Without an arm of `OURS` it is stock Lightning on one device."""
    model, steps, validation_batches = CASES[case](scale)
    data = _batches(steps), _batches(validation_batches)
    devices, options = OURS[arm] if arm else (1, None)
    gc.collect()
    start = time.process_time()
    trainer = pl.Trainer(
        accelerator=accelerator,
        devices=devices,
        strategy=TuneDDPStrategy(**options) if arm else "auto",
        max_epochs=1,
        val_check_interval=STEPS_BETWEEN_VALIDATIONS,
        **job.QUIET,
    )
    trainer.fit(model, *data)
    return time.process_time() - start
