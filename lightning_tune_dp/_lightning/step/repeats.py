"""What a step changes once on one device, it changes for each piece. A rank's second piece shows what that is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_tune_dp._lightning.effects.inventory import Inventory, name_of
from lightning_tune_dp._lightning.effects.snapshot import Snapshot
from lightning_tune_dp._lightning.step import copies
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.digests import digest


@contextmanager
def watching(parts: Parts, stage: str) -> Iterator[None]:
    inventory = parts.hooks.inventory(stage)
    before, marks = Snapshot(inventory), _marks(parts, inventory)
    yield
    changed = [path for path in before.changes() if not torch_internals.is_batch_norm(inventory.objects.get(path[:-1]))]
    parts.notices.warn_of(
        sorted({*map(name_of, changed), *parts.hooks.in_steps(stage).assigned}),
        f"The {stage} steps change {{}}, and run once for each piece. A sum over samples comes out as without pieces, "
        "but a count of steps, a sum of means or a last value does not. Append to a list, use a torchmetrics object, "
        f"or change it in `on_{stage}_batch_end`.",
    )
    now = _marks(parts, inventory)
    parts.notices.warn_of(
        [name for name, mark in marks.items() if now.get(name) != mark],
        f"The {stage} steps change {{}}, and do so for each piece, so the training differs from one device's. Update a "
        "moving average or a learning rate in `on_train_batch_end`, or in a hook that does not look at the batch.",
    )


def _marks(parts: Parts, inventory: Inventory) -> dict[str, Any]:
    """Of what a snapshot leaves out."""
    weights = {name_of(path): each for path, each in inventory.parameters.items() if copies.is_ordinary(each)}
    groups = [group for optimizer in parts.trainer.optimizers for group in optimizer.param_groups]
    settings = [{name: value for name, value in group.items() if name != "params"} for group in groups]
    steps = [getattr(each.scheduler, "last_epoch", None) for each in parts.trainer.lr_scheduler_configs]
    return copies.checksums(weights) | {"optimizer.param_groups": digest((settings, steps))}
