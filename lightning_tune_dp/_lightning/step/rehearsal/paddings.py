"""Padding to the longest sequence at hand, which depends on the other samples. Unequal parts show whether it counts."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FUNCTIONS = ("_pad_packed_sequence", "pad_sequence", "to_padded_tensor")


def made_by(function: Any, result: Any) -> torch.Tensor | None:
    """Also with a `total_length`, which may be that of the longest."""
    if getattr(function, "__name__", "") not in _FUNCTIONS:
        return None
    padded: torch.Tensor = result[0] if isinstance(result, tuple) else result
    return padded


def longest_in(result: Any) -> int | None:
    """Of a packed sequence."""
    return max(result[1].tolist()) if isinstance(result, tuple) else None


class Noting(TorchFunctionMode):
    """For a run that has no trace."""

    def __init__(self, shapes: list[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if (padded := made_by(function, result)) is not None:
            self._shapes.append(padded.shape)
        return result
