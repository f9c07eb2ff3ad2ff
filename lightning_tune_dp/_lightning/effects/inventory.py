"""Finding everything that can change in the user's objects."""

import enum
import inspect
import random
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

from lightning_tune_dp._ranks.process import randomness

Path = tuple[str, ...]
"""Its parts join to what the user would type, such as `model.outputs['a']`."""
ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, enum.Enum, torch.dtype, torch.device)
CONTAINERS = (list, dict, set, deque)
_NOT_LOOKED_INTO = {
    *(sys.stdlib_module_names - {"argparse", "types", "__main__"}),
    *("lightning", "lightning_fabric", "pytorch_lightning", "lightning_tune_dp", "torch", "torchmetrics", "numpy"),
    *("ray", "optuna", "tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "matplotlib", "omegaconf"),
    *("pandas", "pyarrow", "fsspec", "numba", "sqlalchemy", "pytest", "_pytest"),
}
"""The libraries whose own bookkeeping is no state of the user's."""
_MOST_ITEMS = 50_000
"""A longer container is a dataset. Its own entries are watched, but not what is inside them."""


def name_of(path: Path) -> str:
    return "".join(path)


def names_in(path: Path) -> set[str]:
    return {part.rpartition(".")[2] for part in path[1:] or path}


@dataclass
class Inventory:
    objects: dict[Path, Any] = field(default_factory=dict)
    """Those with `attributes_of`."""
    containers: dict[Path, Any] = field(default_factory=dict)
    arrays: dict[Path, Any] = field(default_factory=dict)
    parameters: dict[Path, nn.Parameter] = field(default_factory=dict)
    generators: dict[Path, Any] = field(default_factory=dict)
    tables: dict[Path, Any] = field(default_factory=dict)
    metrics: dict[Path, Metric] = field(default_factory=dict)
    collections: list[MetricCollection] = field(default_factory=list)

    @classmethod
    def of(cls, roots: Mapping[str, object], *, datasets: Set[str] = frozenset()) -> "Inventory":
        """Breadth first, so that what can be reached in two ways has the shorter name. It enters the named datasets."""
        found, seen = cls(), set()
        waiting: deque[tuple[Path, Any]] = deque(((name,), root) for name, root in roots.items())
        while waiting:
            path, obj = waiting.popleft()
            if id(obj) not in seen and (not isinstance(obj, Dataset | DataLoader) or names_in(path) & datasets):
                seen.add(id(obj))
                waiting += (((*path, part), value) for part, value in found._add(path, obj) if _can_change(value))
        return found

    def _add(self, path: Path, obj: Any) -> Iterable[tuple[str, Any]]:
        """Returns its parts."""
        if isinstance(obj, nn.Parameter):
            self.parameters[path] = obj
        elif isinstance(obj, torch.Tensor | np.ndarray):
            self.arrays[path] = obj
        elif isinstance(obj, randomness.GENERATORS) and not isinstance(obj, random.SystemRandom):
            self.generators[path] = obj
        elif isinstance(obj, (*CONTAINERS, tuple)):
            if not isinstance(obj, tuple):
                self.containers[path] = obj
            if len(obj) <= _MOST_ITEMS and not isinstance(obj, set):
                items = obj.items() if isinstance(obj, dict) else enumerate(obj)
                return [(f"[{key!r}]", value) for key, value in items if _can_change(value)]
        elif isinstance(obj, MethodType | BuiltinMethodType):
            return [(".__self__", obj.__self__)]
        elif type(obj).__name__ == "DataFrame":
            self.tables[path] = obj
        elif isinstance(obj, nn.Module) or (_can_change(obj) and _own_classes(obj.__class__)):
            return self._add_object(path, obj)
        return ()

    def _add_object(self, path: Path, obj: Any) -> Iterable[tuple[str, Any]]:
        self.objects[path] = obj
        if isinstance(obj, Metric):
            self.metrics[path] = obj
        elif isinstance(obj, MetricCollection):
            self.collections.append(obj)
        parts = {name: value for cls in reversed(_own_classes(obj.__class__)) for name, value in _class_state(cls)}
        parts |= attributes_of(obj)
        if isinstance(obj, nn.Module):
            parts |= dict(obj.named_parameters(recurse=False))
        return [(f".{name}", value) for name, value in parts.items()]


def _can_change(value: Any) -> bool:
    return not isinstance(value, (*ATOMS, type, FunctionType, ModuleType))


def can_hold_state(obj: Any) -> bool:
    """Of an inventory's object. Most of torch's layers have only parameters."""
    has_buffers = isinstance(obj, nn.Module) and next(obj.buffers(recurse=False), None) is not None
    return type(obj).__dictoffset__ != 0 and (
        has_buffers or isinstance(obj, Metric) or bool(_own_classes(obj.__class__))
    )


def attributes_of(obj: Any) -> dict[str, Any]:
    """Without those that a base class from a library keeps for itself."""
    kind: type = type(obj)
    hidden = _library_names(kind)
    found = {name: value for name, value in vars(obj).items() if name not in hidden} if kind.__dictoffset__ else {}
    for name in _slots(kind):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)  # a `__getattr__` would make up what is not there
    if isinstance(obj, Metric):
        found = {name: found[name] for name in found if name not in obj.metric_state}
    if isinstance(obj, nn.Module):
        if not _own_classes(kind):  # `weight_norm` and pruning assign a layer's weight anew in each forward pass
            found = {name: value for name, value in found.items() if isinstance(value, CONTAINERS)}
        found |= dict(obj.named_buffers(recurse=False)) | dict(nn.Module.named_children(obj))
    return found


def _class_state(cls: type) -> list[tuple[str, Any]]:
    kinds = (*CONTAINERS, torch.Tensor, np.ndarray, nn.Module)
    return [(name, value) for name, value in vars(cls).items() if isinstance(value, kinds) and name[:2] != "__"]


@lru_cache(maxsize=1024)
def _own_classes(kind: type) -> tuple[type, ...]:
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return (kind,)
    return tuple(cls for cls in kind.__mro__ if _is_own(cls))


def _is_own(cls: type) -> bool:
    """`type(...)` gives a class the module of its metaclass's caller, which for an abstract base is `abc`."""
    package = str(cls.__module__).partition(".")[0]
    return package not in _NOT_LOOKED_INTO or (package == "abc" and cls.__name__ != "ABC")


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    members = (vars(cls).items() for cls in _own_classes(kind))
    return [name for items in members for name, value in items if inspect.ismemberdescriptor(value) and name[0] != "_"]


@lru_cache(maxsize=1024)
def _library_names(kind: type) -> frozenset[str]:
    names = set(vars(nn.Module())) if issubclass(kind, nn.Module) else set()
    for cls in set(kind.__mro__) - set(_own_classes(kind)):
        names |= {name for name in names_used_by(cls) if name.startswith("_")}
    return frozenset(names)


@lru_cache(maxsize=1024)
def names_used_by(cls: type) -> set[str]:
    members = [getattr(member, "fget", member) for member in vars(cls).values()]
    codes = [inspect.unwrap(member).__code__ for member in members if isinstance(member, FunctionType)]
    return {name for code in codes for name in code.co_names}
