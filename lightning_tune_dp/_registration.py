"""Introduce the package to Lightning and darts, imported before it or after, without importing them."""

import functools
import sys
from types import ModuleType
from typing import Any

from lightning_tune_dp._ranks.process import importing

PACKAGE = "lightning_tune_dp"
_NAMES: dict[str, tuple[str, dict[str, Any], str]] = {
    "tune_ddp": ("TuneDDPStrategy", {}, "DDP on the devices of a Ray Tune trial"),
    "tune_ddp_split_batches": ("TuneDDPStrategy", {"split_batches": True}, "The same as tune_ddp"),
    "tune_fsdp": ("TuneFSDPStrategy", {}, "Sharded training on the devices of a Ray Tune trial"),
}


def register() -> None:
    importing.whenever_imported("lightning.pytorch.strategies", _register_names)
    importing.whenever_imported("pytorch_lightning.strategies", _register_names)
    importing.whenever_imported("darts.utils.serialization.registry", _allow_in_saved_models)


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
