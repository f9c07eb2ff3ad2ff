"""The gradients of an unfinished accumulation, which a Lightning file leaves out."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._ranks.process.randomness import CPU


def _parameters(trainer: Trainer) -> list[torch.Tensor]:
    return [each for optimizer in trainer.optimizers for group in optimizer.param_groups for each in group["params"]]


def gradients_of(trainer: Trainer) -> dict[int, torch.Tensor]:
    """Every rank calls this, once they are averaged. Rank 0 gets them."""
    found = {}
    for number, parameter in enumerate(_parameters(trainer)):
        if (gradient := parameter.grad) is not None:
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            if trainer.is_global_zero:
                found[number] = whole.to(CPU, copy=True)
    return found


def give_gradients(trainer: Trainer, gradients: Mapping[int, torch.Tensor]) -> None:
    for number, parameter in enumerate(_parameters(trainer)):
        if (gradient := gradients.get(number)) is not None:
            if isinstance(parameter, DTensor):
                gradient = distribute_tensor(gradient, parameter.device_mesh, parameter.placements)
            parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)
