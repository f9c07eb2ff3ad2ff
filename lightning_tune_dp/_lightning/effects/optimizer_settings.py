"""Learning rates and the like. A watch leaves optimizers and schedulers out, but a step may change their settings."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from lightning_tune_dp._lightning.effects import record, tripwires, walk
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.internals.namespaces import Trainer


def tables(trainer: Trainer) -> list[Node]:
    """The dicts that hold them, also those of a scheduler within another."""
    groups = [group for each in trainer.optimizers for group in each.param_groups]
    outer = [Node(each.scheduler, None, "scheduler") for each in trainer.lr_scheduler_configs]
    within = walk.walk(outer, {}, _is_no_part_of_a_scheduler)
    found = [Node(node.obj, None, node.name) for node in within if node.key is walk.VARS]
    return [Node(group, None, "optimizer.param_groups") for group in groups] + found


def _is_no_part_of_a_scheduler(node: Node) -> bool:
    is_of_the_fit = (
        issubclass(type(node.obj), torch.optim.Optimizer | torch.nn.Module) or node.kind is walk.Kind.WRAPPER
    )
    return is_of_the_fit or walk.is_code(node) or walk.is_long(node)


class Bookmark:
    def __init__(self, trainer: Trainer) -> None:
        self._saved = [(node.obj, dict(node.obj)) for node in tables(trainer)]

    @property
    def is_outdated(self) -> bool:
        return not all(record.holds(table, content) for table, content in self._saved)

    def go_back(self) -> None:
        for table, content in self._saved:
            walk.fill(table, content)


@contextmanager
def state_guarded(trainer: Trainer, refuse: Callable[[], None]) -> Iterator[None]:
    """No copy is kept of an optimizer's state, which a schedule-free one swaps with the weights in its `eval`."""
    with ExitStack() as stack:
        for optimizer in trainer.optimizers:
            stack.enter_context(tripwires.laid(vars(optimizer), {"state": refuse}))
        yield
