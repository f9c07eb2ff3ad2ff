"""A batch of any structure, and one rank's slice of it."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Slice:
    """What one rank has of one training loader's batch."""

    batch: Any
    """None on all ranks or on none."""
    samples: int
    """0 if the batch only stands in, so that this rank runs the same code as the others."""
    total: int
    """The samples of all ranks."""

    @property
    def share(self) -> float:
        return self.samples / self.total if self.total else 0.0


def size_of(batch: Any, depth: int = 8) -> int | None:
    """The first dimension of the first array. That is only a guess, so no batch is ever cut by it."""
    if isinstance(batch, torch.Tensor) and batch.is_nested:  # it has no `len`
        return batch.size(0)
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    sizes = (size_of(part, depth - 1) for part in (_parts_of(batch) if depth else ()))
    return next((size for size in sizes if size is not None), None)


def _parts_of(batch: Any) -> Iterable[Any]:
    if isinstance(batch, enum.Enum | type):
        return ()
    if isinstance(batch, Mapping):
        return batch.values()
    if isinstance(batch, list | tuple):
        return batch
    if is_dataclass(batch):
        return (getattr(batch, field.name, None) for field in fields(batch))
    slots = (getattr(batch, name, None) for name in getattr(batch, "__slots__", ()))
    return [*getattr(batch, "__dict__", {}).values(), *slots]
