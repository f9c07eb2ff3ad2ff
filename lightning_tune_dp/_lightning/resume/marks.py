"""Cheap digests of the user's attributes, by which a resumed fit tells that it has lost one."""

import math
import sys
from collections import deque
from functools import lru_cache
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from lightning_tune_dp._lightning.effects.inventory import ATOMS, attributes_of, name_of, names_used_by
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume.draw_state import inventory_of
from lightning_tune_dp._ranks.process.ownership import is_installed
from lightning_tune_dp._ranks.transport.digests import digest

_ENTRIES, _ELEMENTS, _DEPTH = 32, 4096, 3
"""A mark looks no further, since an attribute may be a dataset and a checkpoint may follow each step."""


def marks_of(trainer: Trainer) -> dict[str, dict[str, str]]:
    """For each of the user's objects, by its name."""
    in_checkpoint = set(map(id, trainer.lightning_module.modules()))
    marks = {}
    for path, owner in inventory_of(trainer).objects.items():
        if not isinstance(owner, Metric | LazyModuleMixin):
            values = _values_in(owner)
            if isinstance(owner, nn.Module) and id(owner) not in in_checkpoint:  # as a callback's moving average
                values |= {name: each.detach() for name, each in owner.named_parameters(recurse=False)}
            marks[name_of(path)] = {f".{name}": digest(_sample_of(each)).hex() for name, each in values.items()}
    return marks


def _values_in(owner: object) -> dict[str, Any]:
    kind: type = type(owner)
    if isinstance(owner, nn.Module) and kind.__module__.startswith("torch.nn."):
        return _settings_of(owner)
    if (foreign := _foreign_names(kind)) is None:
        return {}
    return {
        name: value
        for name, value in attributes_of(owner).items()
        if name not in foreign and not callable(getattr(kind, name, None))  # a hook is wrapped while it runs
    }


def _settings_of(layer: nn.Module) -> dict[str, Any]:
    """Such as dropout's rate. Pruning renames parameters."""
    numbers = {name: value for name, value in vars(layer).items() if type(value) in (int, float) and name[0] != "_"}
    return numbers | dict(layer.named_children()) | {name: None for name, _ in layer.named_parameters(recurse=False)}


@lru_cache(maxsize=1024)
def _foreign_names(kind: type) -> frozenset[str] | None:
    """A library's classes keep scratch values, which their users can do nothing about. None stands for all."""
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return frozenset()
    if not (users := set(filter(_is_the_users, kind.__mro__))):
        return None
    libraries = frozenset().union(*map(names_used_by, set(kind.__mro__) - users))
    return libraries.difference(*map(names_used_by, users))


def _is_the_users(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_by_value = module is None or kind.__module__ == "__main__"
    return is_by_value or not is_installed(vars(module).get("__file__") or "<frozen")


def _sample_of(value: Any, depth: int = _DEPTH) -> Any:
    if isinstance(value, ATOMS):
        return value
    if type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested):
        return _thinned(value.detach(), depth)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.asarray(_thinned(np.asarray(value), depth)).tobytes()
    if isinstance(value, list | tuple | deque | dict) and depth:
        entries = dict.values(value) if isinstance(value, dict) else value
        stride = len(value) // (_ENTRIES >> 2 * (_DEPTH - depth)) + 1
        return len(value), [_sample_of(each, depth - 1) for each in islice(entries, 0, None, stride)]
    if isinstance(value, LRScheduler):
        return value.last_epoch
    if isinstance(value, LazyModuleMixin) and value.cls_to_become:
        return value.cls_to_become.__qualname__
    if isinstance(value, set):
        return len(value)
    return (value if isinstance(value, FunctionType) else type(value)).__qualname__


def _thinned(array: Any, depth: int) -> Any:
    along_each_axis = math.ceil((_ELEMENTS >> 4 * (_DEPTH - depth)) ** (1 / max(array.ndim, 1)))
    return array[tuple(slice(None, None, size // along_each_axis + 1) for size in array.shape)]
