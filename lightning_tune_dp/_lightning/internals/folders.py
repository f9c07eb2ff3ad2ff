"""Where a Trainer writes, and what it has logged."""

import os
from collections.abc import Callable
from types import FrameType
from typing import Any

from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._upstream import assign

SAVING_BARRIER = "Trainer.save_checkpoint"
"""The name of the barrier that follows the writing of a checkpoint."""


def move_logs(trainer: Trainer, to: Callable[[str], str]) -> None:
    """The default folder, and those of Lightning's own loggers that have not begun to write."""
    assign(trainer, "_default_root_dir", to(trainer.default_root_dir))
    loggers = namespace_of(trainer).loggers
    for logger in trainer.loggers:
        if isinstance(logger, loggers.TensorBoardLogger | loggers.CSVLogger) and logger._experiment is None:
            assign(logger, "_root_dir", to(logger.save_dir))
            if isinstance(logger, loggers.CSVLogger):
                assign(logger, "_save_dir", logger._root_dir)


def same_for_every_run(trainer: Trainer) -> str | None:
    """The folder of a ModelCheckpoint without `dirpath`. None if a logger gives each run a new one."""
    if not trainer.loggers:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    logger, loggers = trainer.loggers[0], namespace_of(trainer).loggers
    is_fixed = isinstance(logger, loggers.TensorBoardLogger | loggers.CSVLogger) and logger._version is not None
    return os.path.join(str(logger.log_dir), "checkpoints") if is_fixed else None


def asks_for_the_log_dir(caller: FrameType) -> bool:
    """`trainer.log_dir` broadcasts its answer."""
    return caller.f_code.co_name == "log_dir" and caller.f_globals["__name__"].endswith(".trainer.trainer")


def last_logged(trainer: Trainer) -> dict[str, Any]:
    """`trainer.callback_metrics` may compute values, and for that wait for the other ranks."""
    return trainer._logger_connector._callback_metrics
