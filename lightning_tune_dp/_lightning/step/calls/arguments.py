"""A call that is rehearsed or divided may yet have to run as written, so it must leave what it is given as it was.

A language model's layer adds to its cache, and its hooks add to a list in a context variable. That, torch's hooks for
all layers and its cache of parametrized weights are arguments in all but name.
"""

import contextvars
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from lightning_tune_dp._lightning.effects import copies, walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.of_data import record_of_data
from lightning_tune_dp._lightning.step.rehearsal import trees
from lightning_tune_dp._lightning.step.rehearsal.leaving_no_trace import Objection
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.internals.autograd_internals import version_of

_GIVEN = "arguments"


@contextmanager
def left_as_they_were(
    arguments: tuple[tuple[Any, ...], dict[str, Any]], weights: Sequence[torch.Tensor]
) -> Iterator[None]:
    """Raises an `Objection` if they are not. Other objects than tensors are put back."""
    tensors = list(trees.tensors(arguments).values())
    versions, marks = list(map(version_of, tensors)), _marks_of(weights)
    given = (*arguments[0], *arguments[1].values())
    holders = [each for each in given if not isinstance(each, torch.Tensor) and walk.can_change(each)]
    around = [each for each in contextvars.copy_context().values() if isinstance(each, dict | list)]
    around += torch_internals.shared_by_all_layers()
    with _put_back({_GIVEN: holders, "around": around}) if holders or around else nullcontext():
        yield
    if list(map(version_of, tensors)) != versions:
        raise Objection("changes its arguments")
    if _marks_of(weights) != marks:  # even to the same values, which may be others in the next step
        raise Objection("writes to its weights")


def _marks_of(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), version_of(each)) for each in weights]


@contextmanager
def _put_back(objects: dict[str, object]) -> Iterator[None]:
    with record_of_data(objects, lambda node: isinstance(node.obj, np.ndarray) and copies.is_small(node)) as before:
        for node in before.nodes.values():
            is_used_up = node.kind in (Kind.ITERATOR, Kind.GENERATOR, Kind.SEALED) or isinstance(node.obj, Metric)
            if is_used_up and [*node.lineage()][-1].key == _GIVEN:
                raise Objection(f"is given a {type(node.obj).__name__}, which it may change")
        try:
            yield
        finally:
            has_changed = any(before.changes())
            before.undo()
    if has_changed:
        raise Objection("changes its arguments")
