"""The trials of `optimize` share a working directory. Where Lightning chooses a folder, each gets its own."""

import os
from itertools import count

from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.internals.sending import callbacks_of, set_version
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._tune.trial import Trial


def keep_apart(trainer: Trainer, this: Trial) -> None:
    library = namespace_of(trainer)
    for logger in trainer.loggers:
        if isinstance(logger, library.loggers.TensorBoardLogger | library.loggers.CSVLogger):
            # Lightning takes the next free number, and makes its folder only later.
            set_version(logger, lambda first: next(n for n in count(first) if _claim(this, logger.root_dir, n)))  # noqa: B023
    for callback in callbacks_of(trainer):
        if isinstance(callback, library.callbacks.ModelCheckpoint) and callback.dirpath is None and not trainer.loggers:
            callback.dirpath = os.path.join(trainer.default_root_dir, "checkpoints", f"trial_{this.id}")


def _claim(this: Trial, folder: object, name: object) -> bool:
    return ray_internals.first_to_claim(f"{this.shares_files_in}/{os.path.abspath(str(folder))}/{name}")
