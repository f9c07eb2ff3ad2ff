"""Keeps a stand-in batch out of the statistics that SyncBatchNorm shares between the ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from lightning_tune_dp._upstream import Seam


@contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.SyncBatchNorm) and layer.training:
                stack.enter_context(Seam(layer, "forward").wrapped(_take_part_without_samples))
        yield


def _take_part_without_samples(forward: Callable[[torch.Tensor], torch.Tensor], batch: torch.Tensor) -> torch.Tensor:
    """The layers that follow only need finite numbers. The empty sum leads the backward pass through this one."""
    return batch.tanh() + forward(batch[:0]).sum()
