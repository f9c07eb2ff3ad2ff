"""Copies of a user's DataLoader that read other indices."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_tune_dp._ranks.internals import torch_internals


def with_indices(loader: DataLoader[Any], indices: Iterable[Any], **attributes: Any) -> DataLoader[Any]:
    attributes["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    return torch_internals.copy_of_loader(loader, **attributes)


def for_one_use(loader: DataLoader[Any], indices: Iterable[Any], **attributes: Any) -> DataLoader[Any]:
    """It has a worker if the loader has any, since the dataset may count on `worker_init_fn`. It draws no seed."""
    options = {"num_workers": min(loader.num_workers, 1), "persistent_workers": False, "pin_memory": False}
    return with_indices(loader, indices, **options | {"generator": torch.Generator()} | attributes)
