"""This rank's share of a tensor that every rank has whole."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor


def sharded_like(value: Any, target: torch.Tensor) -> Any:
    if isinstance(target, DTensor) and isinstance(value, torch.Tensor) and value.shape == target.shape:
        each_has_it: dict[str, Any] = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}
        return distribute_tensor(value, target.device_mesh, target.placements, **each_has_it).to(target.device)
    return value
