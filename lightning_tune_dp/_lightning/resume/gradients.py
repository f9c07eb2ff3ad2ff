"""What the steps so far have added up: the gradients of an unfinished accumulation, and the torchmetrics objects."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_tune_dp._lightning.effects.inventory import name_of
from lightning_tune_dp._lightning.effects.metric_objects import Share, has_a_row_for_each_rank
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume.draw_state import inventory_of
from lightning_tune_dp._log import log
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


def metrics_of(trainer: Trainer) -> dict[str, Any]:
    """Between the steps every rank holds the whole. None stands for one that could not be updated any further."""
    inventory = inventory_of(trainer)
    for collection in inventory.collections:
        collection.values(copy_state=False)  # only now do the members of a compute group get its state
    return {
        name_of(path): None
        if has_a_row_for_each_rank(metric)
        else (move_data_to_device(Share.of(metric).states, CPU), metric.update_count)
        for path, metric in inventory.metrics.items()
        if metric.update_called
    }


def give_metrics(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    for path, metric in inventory_of(trainer).metrics.items():
        if (entry := saved.get(name := name_of(path), ())) is None and trainer.is_global_zero:
            log.warning("`%s` cannot be resumed, and counts only what comes after the checkpoint.", name)
        elif entry:
            Share(move_data_to_device(entry[0], metric.device), entry[1]).install(metric)
