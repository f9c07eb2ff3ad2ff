"""Keeps a stand-in batch out of the statistics that SyncBatchNorm shares between the ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from lightning_tune_dp._upstream import Seam


@contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, nn.SyncBatchNorm) and layer.training:
                stack.enter_context(Seam(layer, "forward").wrapped(partial(_take_part_without_samples, layer)))
        yield


def _take_part_without_samples(
    layer: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor], batch: torch.Tensor
) -> torch.Tensor:
    """The layers that follow only need finite numbers. The empty sum leads the backward pass through this one."""
    nothing = batch[:0].to(torch.promote_types(batch.dtype, torch.float32))  # the type of the others' statistics
    zero = sum((0 * each.sum() for each in layer.parameters()), forward(nothing).sum())  # FSDP expects each gradient
    return batch.tanh() + zero.to(batch.dtype)
