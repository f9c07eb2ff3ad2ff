"""Padding to the longest sequence at hand, which depends on the other samples. Unequal parts show whether it counts."""

import inspect
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FUNCTIONS = ("_pad_packed_sequence", "pad_sequence", "to_padded_tensor")


def made_by(function: Any, caller: FrameType | None, result: Any) -> torch.Tensor | None:
    """`caller` is the frame of torch's Python function around it."""
    if getattr(function, "__name__", "") not in _FUNCTIONS or caller is None:
        return None
    padded: torch.Tensor = result[0] if isinstance(result, tuple) else result
    return padded if caller.f_locals.get("total_length") is None else None


class Noting(TorchFunctionMode):
    """For a run that has no trace."""

    def __init__(self, shapes: list[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if (padded := made_by(function, inspect.currentframe().f_back, result)) is not None:  # type: ignore[union-attr]
            self._shapes.append(padded.shape)
        return result
