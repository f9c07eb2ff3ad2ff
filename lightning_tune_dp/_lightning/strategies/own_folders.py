"""The trials of `optimize` share a working directory. One must not take another's checkpoint for its own."""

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
        if not isinstance(callback, library.callbacks.ModelCheckpoint):
            continue
        if callback.dirpath is None and not trainer.loggers:
            callback.dirpath = os.path.join(trainer.default_root_dir, "checkpoints", f"trial_{this.id}")
        elif callback.dirpath is not None:
            place = f"{callback.dirpath}/{callback.filename}"
            if this.is_new(place) and not _claim(this, callback.dirpath, callback.filename):
                this.warn_once(
                    f"Another trial writes checkpoints of the same names to {callback.dirpath}, so this one may load "
                    "the other's as its best. Put `trial.number` in the `dirpath`."
                )


def _claim(this: Trial, folder: object, name: object) -> bool:
    return ray_internals.first_to_claim(f"{this.shares_files_in}/{os.path.abspath(str(folder))}/{name}")
