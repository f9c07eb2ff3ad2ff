"""Checks that the ranks' copies of the model agree, and mends them if they do not. Rank 0's is the caller's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._lightning.step.rehearsal.trees import is_dense
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest

_ROUNDING = 100
"""In units of the last place. Cards of different kinds round differently, which is mended and not worth a word."""


class Drift:
    def __init__(self, trainer: Trainer, channel: Channel, notices: Notices) -> None:
        self._trainer, self._channel, self._notices = trainer, channel, notices

    def check(self, reach: Reach, *, quietly: bool) -> None:
        """Every rank calls this. It costs one pass over the weights."""
        found = dict(self._tensors(reach))
        everyone = self._channel.gather({name: digest(each) for name, (each, _) in found.items()}, "comparing weights")
        in_all = [name for name in everyone[0] if all(name in theirs for theirs in everyone)]
        if not (differing := [name for name in in_all if len({theirs[name] for theirs in everyone}) > 1]):
            return
        far = [name for name in differing if self._mend(found[name][0]) and not found[name][1]]
        drifted = {name for theirs in self._channel.gather(far, "mending weights") for name in theirs}
        if not quietly:
            self._notices.warn_of(
                [name for name in differing if name in drifted],
                "{} had drifted apart between the ranks. All now have rank 0's values, so the score is that of the "
                "model you get, but that model differs from one device's. The usual causes are code that sets a "
                "tensor from a batch, and parameters with a backward pass of their own, as in a callback. Set such a "
                "tensor before the fit, and train such parameters through the loss of `training_step`.",
            )

    def _tensors(self, reach: Reach) -> Iterator[tuple[str, tuple[torch.Tensor, bool]]]:
        """Each with whether it is expected to differ."""
        module, strategy = self._trainer.lightning_module, self._trainer.strategy
        names = torch_internals.ignored_by_ddp(module)
        named = (*module.named_parameters(), *module.named_buffers()) if names else ()
        ignored = {id(each) for name, each in named if name in names}
        for path, parameter in reach.parameters.items():
            if is_ordinary(parameter) and id(parameter) not in ignored and not strategy.lets_weights_differ:  # type: ignore[attr-defined]
                yield path, (parameter, False)
        for path, layer in reach.layers.items():
            is_batch_norm = torch_internals.is_batch_norm(layer)
            if is_batch_norm or strategy.broadcasts_buffers:  # type: ignore[attr-defined]
                for name, buffer in layer.named_buffers(recurse=False):
                    if is_ordinary(buffer) and id(buffer) not in ignored:
                        yield f"{path}.{name}", (buffer, is_batch_norm)

    def _mend(self, tensor: torch.Tensor) -> bool:
        """Returns whether this rank's values were off by more than rounding."""
        holders = [optimizer for optimizer in self._trainer.optimizers if tensor in optimizer.state]
        own: Any = tensor.detach(), [optimizer.state[tensor] for optimizer in holders]
        right, states = self._channel.broadcast(own, "mending weights")
        if self._channel.rank == 0:
            return False
        for optimizer, state in zip(holders, states, strict=False):
            optimizer.state[tensor] = state
        right = right.to(tensor.device)
        if (right.shape, right.dtype) != (tensor.shape, tensor.dtype) or 0 in tensor.stride():
            tensor.data = right
            return True
        slack = _ROUNDING * torch.finfo(torch.promote_types(right.dtype, torch.float32)).eps
        is_close = right.is_floating_point() and (tensor - right).abs().max() <= slack * right.abs().max()
        tensor.data.copy_(right)
        return not is_close


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Not sharded, lazy, sparse or quantized."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and is_dense(tensor)
    return is_plain and not (tensor.is_meta or tensor.is_quantized)
