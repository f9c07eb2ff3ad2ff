"""Every private name of torchmetrics that the package uses."""

from contextlib import AbstractContextManager
from typing import Any

from lightning_tune_dp._upstream import assign, replaced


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
