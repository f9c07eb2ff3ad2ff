"""Optuna's `PyTorchLightningPruningCallback`, darts' copy of it, and Lightning's `ModelPruning`.

When a fit starts the first two ask whether it is distributed, and if so demand a database that the ranks share. Our
rank 0 holds the trial itself, so they are told that it is not.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_tune_dp._upstream import Seam, replaced


class _OfOneDevice:
    is_distributed = False

    def __init__(self, connector: Any) -> None:
        self._connector = connector

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connector, name)


def pass_for_one_device(trainer: Any, changes: ExitStack) -> None:
    def start_fit(hook: Callable[..., None], *args: Any) -> None:
        with replaced(trainer, "_accelerator_connector", _OfOneDevice(trainer._accelerator_connector)):
            hook(*args)

    for callback in trainer.callbacks:
        if hasattr(callback, "is_ddp_backend"):
            changes.enter_context(Seam(callback, "on_fit_start").wrapped(start_fit))


def lottery_tickets(trainer: Any) -> list[Any]:
    """The copies of the layers to which Lightning's `ModelPruning` winds them back."""
    tables = (getattr(callback, "_original_layers", None) or {} for callback in trainer.callbacks)
    return [entry["data"] for table in tables for entry in table.values()]
