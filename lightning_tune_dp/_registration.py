"""Introduce the package to Lightning and darts, imported before it or after, without importing them."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "lightning_tune_dp"
_NAMES: dict[str, tuple[str, dict[str, Any], str]] = {
    "tune_ddp": ("TuneDDPStrategy", {}, "DDP on the devices of a Ray Tune trial"),
    "tune_ddp_split_batches": ("TuneDDPStrategy", {"split_batches": True}, "The same as tune_ddp"),
    "tune_fsdp": ("TuneFSDPStrategy", {}, "Sharded training on the devices of a Ray Tune trial"),
}


def register() -> None:
    waiting = {}
    for name, action in {
        "lightning.pytorch.strategies": _register_names,
        "pytorch_lightning.strategies": _register_names,
        "darts.utils.serialization.registry": _allow_in_saved_models,
    }.items():
        if name in sys.modules:
            action(sys.modules[name])
        else:
            waiting[name] = action
    if waiting:
        sys.meta_path.insert(0, _AfterImport(waiting))


def _public(name: str) -> Any:
    return getattr(sys.modules[PACKAGE], name)


def _build(class_name: str, **arguments: Any) -> Any:
    return _public(class_name)(**arguments)


class _Name(str):
    """Notices when a Trainer looks for it among the registered names.

    That is all we hear from a Trainer before it looks for a cluster, which starts MPI where mpi4py is installed.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str) or str(self) != str(other):
            return False
        from lightning_tune_dp._lightning.internals import construction

        construction.skip_the_search_for_a_cluster(sys._getframe(1))
        return True

    def __reduce_ex__(self, protocol: object) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # a Trainer keeps the list, and users store Trainers


def _register_names(strategies: ModuleType) -> None:
    for name, (class_name, arguments, description) in _NAMES.items():
        factory = functools.partial(_build, class_name)
        strategies.StrategyRegistry.register(_Name(name), factory, description, override=True, **arguments)


def _allow_in_saved_models(registry: ModuleType) -> None:
    """darts saves its Trainer arguments with a model, and loads only the classes that it has been told about."""
    classes = ("TuneDDPStrategy", "TuneFSDPStrategy", "TuneReportCallback", "OptunaPruningCallback")
    from lightning_tune_dp._lightning.stored_paths import IN_OLD_CHECKPOINTS

    registry.add_safe_globals([*map(_public, classes), *IN_OLD_CHECKPOINTS])


class _AfterImport:
    """An import finder that finds nothing itself: it runs an action once the usual loader has run a module."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self._actions = actions
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self._actions[name](module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
