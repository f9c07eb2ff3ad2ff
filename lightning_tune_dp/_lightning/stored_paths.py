"""STORED FORMAT: the private paths that users' files name. Never remove one, and add none.

A pickled Trainer names `binding.blank`, `binding.RankEnvironment` and `launcher.Launcher`. Those objects give these
paths as their own, so new files name the same ones wherever the code moves. Checkpoints of format 1 that hold a
torchmetrics object, as darts' do, name a function of `metric_objects` as its `dist_sync_fn`.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])
_PREFIX = "lightning_tune_dp._lightning."
_HOMES = {
    "binding": {"blank": "strategies.binding", "RankEnvironment": "strategies.binding"},
    "launcher": {"Launcher": "strategies.launcher"},
    "metric_objects": {"_gather": "stored_paths", "_gather_items": "stored_paths"},
}


def stored(obj: T) -> T:
    """Make pickles name this object by its stored path."""
    obj.__module__ = _PREFIX + next(module for module, names in _HOMES.items() if obj.__name__ in names)
    return obj


@stored
def _gather(tensor: Any, group: Any = None) -> list[Any]:
    """A loaded metric that still has this calls it only in someone else's process group."""
    return importlib.import_module("torchmetrics.utilities.distributed").gather_all_tensors(tensor, group)  # type: ignore[no-any-return]


@stored
def _gather_items(tensor: Any, group: Any = None) -> list[Any]:
    return _gather(tensor, group)


IN_OLD_CHECKPOINTS = (_gather, _gather_items)


class _StoredModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (home := _HOMES[self.__name__.removeprefix(_PREFIX)].get(name)) is None:
            raise AttributeError(name)
        return getattr(importlib.import_module(_PREFIX + home), name)


def keep_alive() -> None:
    sys.modules.update({_PREFIX + module: _StoredModule(_PREFIX + module) for module in _HOMES})
