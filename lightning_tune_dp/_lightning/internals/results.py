"""Where Lightning keeps what `self.log` is given."""

from typing import Any

import torch

from lightning_tune_dp._lightning.internals import data
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._upstream import assign

Results = Any
"""One loop's dict from keys to entries."""
Entry = Any


def of_all_loops(trainer: Trainer) -> list[Results]:
    return [loop._results for loop in (trainer.fit_loop.epoch_loop, *data.evaluation_loops(trainer))]


def active(trainer: Trainer) -> Results:
    return trainer._results


def key_of(results: Results, hook: str, name: str, add_dataloader_idx: bool) -> str:
    suffix = f".{results.dataloader_idx}" if add_dataloader_idx and results.dataloader_idx is not None else ""
    return f"{hook}.{name}{suffix}"


def step_value(entry: Entry) -> Any:
    return entry._forward_cache


def set_step_value(entry: Entry, value: torch.Tensor) -> None:
    assign(entry, "_forward_cache", value)


def epoch_value(entry: Entry) -> Any:
    """None until someone has read it."""
    return entry._computed


def set_epoch_value(entry: Entry, value: torch.Tensor | None) -> None:
    assign(entry, "_computed", value)


def set_batch(trainer: Trainer, batch: Any) -> None:
    """The one by whose size logged values are weighted."""
    assign(active(trainer), "batch", batch)
    assign(active(trainer), "batch_size", None)


def set_batch_size(trainer: Trainer, size: int) -> None:
    assign(active(trainer), "batch_size", size)


def logged_so_far(trainer: Trainer) -> tuple[object, list[str]]:
    """The object behind `callback_metrics` and its like, and their attributes on it."""
    return trainer._logger_connector, ["_callback_metrics", "_logged_metrics", "_progress_bar_metrics"]
