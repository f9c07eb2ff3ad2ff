"""Every private name of torchmetrics that the package uses."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_tune_dp._upstream import assign, replaced

NO_STATE = {"update", "compute", "_update_signature", "_to_sync", "_should_unsync", "_enable_grad", "_cache", "_device"}
"""A metric's attributes that say nothing of what it has counted."""
GUESSES_AT_LOGITS = "normalize_logits_if_needed"
DIVIDES_BY_THE_SAMPLES = "_accuracy_reduce"
"""Their number is that of the hits and the misses there."""
_MEANS_IN_SQUARES = {
    "var_x": ("mean_x", "mean_x"),
    "var_y": ("mean_y", "mean_y"),
    "corr_xy": ("mean_x", "mean_y"),
    "var_val": ("mean_val", "mean_val"),
}
_SUMS = ("n_total", "total", "target_squared")


def is_state(metric: Any, name: str) -> bool:
    """Of a metric or a collection: what it has counted, and its own notes on that."""
    if name.startswith("_") and (
        type(metric).__module__.startswith("torchmetrics.") or not hasattr(metric, "_defaults")
    ):
        return True
    return name in (*getattr(metric, "_defaults", ()), "_computed", "_forward_cache", "_update_count")


def counted_in(metric: Any) -> list[str]:
    return [*metric._defaults, "_update_count"]


def has_only_moments(metric: Any, states: list[str]) -> bool:
    """As PearsonCorrCoef has. It would keep a row of them for each rank, and could not be updated any further."""
    are_known = all(name.startswith(("mean_", "min_", "max_", *_SUMS, *_MEANS_IN_SQUARES)) for name in states)
    return are_known and type(metric).update.__module__.startswith("torchmetrics.regression.")


def pooled_moment(name: str, everyone: list[dict[str, Any]]) -> torch.Tensor:
    def rows(name: str) -> torch.Tensor:
        return torch.stack(torch.broadcast_tensors(*(states[name] for states in everyone)))

    counts = rows("n_total" if "n_total" in everyone[0] else "total")
    if name in _MEANS_IN_SQUARES:
        one, other = (rows(mean) - pooled_moment(mean, everyone) for mean in _MEANS_IN_SQUARES[name])
        return (rows(name) + counts * one * other).sum(0)
    if name in _SUMS or name.startswith("mean_"):
        return rows(name).sum(0) if name in _SUMS else (counts * rows(name)).sum(0) / counts.sum(0).clamp(min=1)
    return rows(name).amin(0) if name.startswith("min_") else rows(name).amax(0)


def reductions(metric: Any) -> dict[str, Any]:
    """Each state's `dist_reduce_fx`, as it was given: a word such as "sum", a function, or None."""

    def as_given(function: Any) -> Any:
        name = getattr(function, "__name__", "")
        return name.removeprefix("dim_zero_") if name.startswith("dim_zero_") else function

    return {name: as_given(function) for name, function in metric._reductions.items()}


def defaults(metric: Any) -> dict[str, Any]:
    return dict(metric._defaults)


def set_states(metric: Any, states: dict[str, Any], updates: int) -> None:
    for name, state in states.items():
        setattr(metric, name, state)
    assign(metric, "_update_count", updates)
    assign(metric, "_computed", None)


def wants_to_sync(metric: Any) -> bool:
    """Inside `forward` that depends on `dist_sync_on_step`, and otherwise on `sync_on_compute`."""
    return bool(metric._to_sync)


def is_in_forward(metric: Any) -> bool:
    return not metric._should_unsync


def not_syncing(metric: Any) -> AbstractContextManager[None]:
    return replaced(metric, "_to_sync", False)
