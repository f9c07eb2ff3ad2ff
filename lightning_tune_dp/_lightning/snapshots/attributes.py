"""What training has changed in the user's objects, which a Lightning checkpoint leaves out.

A resumed fit sets torch's switches again, such as `requires_grad`. Any other lost change is only named in a warning.
Setting it could be worse: a flag would say that a hook has been added or a dataset changed, and it has not.
"""

import math
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.notices import Notices
from lightning_tune_dp._lightning.snapshots.moments import inventory_of
from lightning_tune_dp._lightning.state.inventory import ATOMS, attributes_of, name_of
from lightning_tune_dp._ranks.process.importing import is_installed
from lightning_tune_dp._ranks.transport.digests import digest

_ENTRIES, _ELEMENTS, _DEPTH = 8, 256, 3
"""A mark looks no further, since an attribute may be a dataset and a checkpoint may follow each step."""


class Attributes:
    """Made as the first epoch starts. What comes before runs again in a resumed fit, and may follow a new config."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._switches = {name: getattr(owner, switch) for name, owner, switch in _switches_of(trainer)}
        self._marks = _marks_of(trainer) if trainer.is_global_zero else {}

    def changes(self) -> dict[str, Any]:
        """On rank 0."""
        switches = {name: getattr(owner, switch) for name, owner, switch in _switches_of(self._trainer)}
        return {
            "switches": {name: value for name, value in switches.items() if self._switches.get(name) != value},
            "marks": {
                owner + name: mark
                for owner, marks in _marks_of(self._trainer).items()
                if owner in self._marks
                for name, mark in marks.items()
                if self._marks[owner].get(name) != mark
            },
        }

    def take_up(self, changes: dict[str, Any]) -> None:
        for name, owner, switch in _switches_of(self._trainer):
            if name in changes["switches"]:
                setattr(owner, switch, changes["switches"][name])
        own = {owner + name: mark for owner, marks in self._marks.items() for name, mark in marks.items()}
        Notices(self._trainer.global_rank).warn_of(
            [name for name, mark in changes["marks"].items() if own.get(name) != mark],
            "Training had changed {}, which the checkpoint does not hold. If later steps depend on that, this trial "
            "differs from an unbroken one: save it in `on_save_checkpoint` and set it in `on_load_checkpoint`.",
        )


def _switches_of(trainer: Trainer) -> Iterator[tuple[str, object, str]]:
    """What freezing a layer sets."""
    for name, parameter in trainer.lightning_module.named_parameters():
        yield f"{name}.requires_grad", parameter, "requires_grad"
    for name, module in trainer.lightning_module.named_modules():
        for switch in vars(module).keys() & {"training", "track_running_stats"}:
            yield f"{name}.{switch}", module, switch


def _marks_of(trainer: Trainer) -> dict[str, dict[str, str]]:
    return {
        name_of(path): {f".{name}": digest(sample).hex() for name, sample in _samples_in(owner).items()}
        for path, owner in inventory_of(trainer).objects.items()
        if not isinstance(owner, Metric)
    }


def _samples_in(owner: object) -> dict[str, Any]:
    """A library's models keep scratch values, which their users can do nothing about."""
    if any(map(_is_the_users, type(owner).__mro__)):
        return {
            name: _sample_of(value, _DEPTH)
            for name, value in attributes_of(owner).items()
            if not callable(getattr(type(owner), name, None))  # a hook is wrapped while it runs
        }
    if not isinstance(owner, nn.Module):
        return {}
    rates = {name: value for name, value in vars(owner).items() if type(value) is float}  # as dropout's
    return rates | dict.fromkeys(name for name, _ in owner.named_buffers(recurse=False))  # pruning adds masks


def _is_the_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_by_value = module is None or kind.__module__ == "__main__"
    return is_by_value or not is_installed(vars(module).get("__file__") or "<frozen")


def _sample_of(value: Any, depth: int) -> Any:
    if isinstance(value, ATOMS):
        return value
    if type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested):
        return _thinned(value.detach())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.asarray(_thinned(np.asarray(value))).tobytes()
    if isinstance(value, list | tuple | deque | dict) and depth:
        entries = dict.values(value) if isinstance(value, dict) else value
        return len(value), [_sample_of(each, depth - 1) for each in islice(entries, _ENTRIES)]
    return len(value) if isinstance(value, set) else type(value).__qualname__


def _thinned(array: Any) -> Any:
    along_each_axis = math.ceil(_ELEMENTS ** (1 / max(array.ndim, 1)))
    return array[tuple(slice(None, None, size // along_each_axis + 1) for size in array.shape)]
