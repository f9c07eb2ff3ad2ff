"""Run each Ray Tune or Optuna trial of a PyTorch Lightning model on several devices.

The names load on first use, so that a trial can start its ranks before it pays for importing torch and Lightning.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from lightning_tune_dp import _registration

if _typing.TYPE_CHECKING:
    from lightning_tune_dp._lightning.callbacks.pruning import OptunaPruningCallback
    from lightning_tune_dp._lightning.callbacks.report import TuneReportCallback
    from lightning_tune_dp._lightning.comparing.compare_devices import compare_devices
    from lightning_tune_dp._lightning.strategies.ddp import TuneDDPStrategy
    from lightning_tune_dp._lightning.strategies.fsdp import TuneFSDPStrategy
    from lightning_tune_dp._optuna.optimize import optimize
    from lightning_tune_dp._tune.functions import report, run_on_ranks
    from lightning_tune_dp._tune.with_devices import with_devices

__all__ = [
    "OptunaPruningCallback",
    "TuneDDPStrategy",
    "TuneFSDPStrategy",
    "TuneReportCallback",
    "compare_devices",
    "optimize",
    "report",
    "run_on_ranks",
    "with_devices",
]

_HOMES = {
    "OptunaPruningCallback": "_lightning.callbacks.pruning",
    "TuneDDPStrategy": "_lightning.strategies.ddp",
    "TuneFSDPStrategy": "_lightning.strategies.fsdp",
    "TuneReportCallback": "_lightning.callbacks.report",
    "compare_devices": "_lightning.comparing.compare_devices",
    "optimize": "_optuna.optimize",
    "report": "_tune.functions",
    "run_on_ranks": "_tune.functions",
    "with_devices": "_tune.with_devices",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


if _sys.platform == "win32":
    raise ImportError("lightning_tune_dp does not run on Windows, which has no NCCL. Run it under WSL 2 or on Linux.")
_registration.register()
