"""Where a Trainer writes, and what it has logged."""

from collections.abc import Callable
from typing import Any

from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._upstream import assign


def move_logs(trainer: Trainer, to: Callable[[str], str]) -> None:
    """The default folder, and those of Lightning's own loggers that have not begun to write."""
    assign(trainer, "_default_root_dir", to(trainer.default_root_dir))
    loggers = namespace_of(trainer).loggers
    for logger in trainer.loggers:
        if isinstance(logger, loggers.TensorBoardLogger | loggers.CSVLogger) and logger._experiment is None:
            assign(logger, "_root_dir", to(logger.save_dir))
            if isinstance(logger, loggers.CSVLogger):
                assign(logger, "_save_dir", logger._root_dir)


def last_logged(trainer: Trainer) -> dict[str, Any]:
    """`trainer.callback_metrics` may compute values, and for that wait for the other ranks."""
    return trainer._logger_connector._callback_metrics
