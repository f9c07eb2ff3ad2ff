"""Writes the files of `test_stored_files` into the current folder, with the release that is on the import path.

Run it once for each new format, from a folder of its own, and never change what it has written.
"""

import pickle
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytorch_lightning
from darts.models import NLinearModel
from darts.utils.timeseries_generation import sine_timeseries
from torchmetrics import MeanAbsoluteError, MetricCollection, SpearmanCorrCoef

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback

QUIET = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_progress_bar": False, "default_root_dir": "."}


def series():
    return sine_timeseries(start=0, length=30)


def write():
    trainers = [
        lightning.pytorch.Trainer(
            strategy=TuneDDPStrategy(split_batches=True), callbacks=[TuneReportCallback()], max_epochs=1, **QUIET
        ),
        pytorch_lightning.Trainer(strategy=TuneFSDPStrategy(reshard_after_forward=False), max_epochs=1, **QUIET),
    ]
    Path("trainers.pickle").write_bytes(pickle.dumps(trainers))
    metrics = MetricCollection([MeanAbsoluteError(), SpearmanCorrCoef()])
    options = {"model_name": "darts", "work_dir": ".", "save_checkpoints": True, "torch_metrics": metrics}
    model = NLinearModel(4, 1, n_epochs=1, pl_trainer_kwargs=QUIET | {"strategy": TuneDDPStrategy()}, **options)
    np.save("forecast.npy", model.fit(series(), val_series=series()).predict(3).values())


if __name__ == "__main__":
    write()
