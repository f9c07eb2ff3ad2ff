"""What a program sets for its whole process, and a rank started elsewhere would otherwise lack."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.process import environment

_AT_IMPORT = dict(os.environ)
_Filter = tuple[Any, str, str, str, str, int]
_filters_in_force: tuple[_Filter, ...] = ()


@dataclass(frozen=True)
class ProcessState:
    variables: dict[str, str]
    set_by_the_program: frozenset[str]
    """Only these go to another machine, where the likes of PATH and HOSTNAME have values of their own."""
    directory: str
    import_path: tuple[str, ...]
    log_level: int
    torch_settings: dict[str, Any]
    warning_filters: tuple[_Filter, ...]

    @classmethod
    def capture(cls) -> "ProcessState":
        variables = {name: value for name, value in os.environ.items() if _travels(name)}
        new = {name for name, value in variables.items() if _AT_IMPORT.get(name) != value}
        settings = {name: _read(get) for name, (get, _) in _torch_settings().items()} if "torch" in sys.modules else {}
        level = logging.CRITICAL if log.disabled else log.getEffectiveLevel()
        path = tuple(os.path.abspath(entry) for entry in sys.path)
        return cls(
            variables,
            frozenset(new | {*environment.SET_BY_LIGHTNING}),
            os.getcwd(),
            path,
            level,
            settings,
            _warning_filters(),
        )

    @contextmanager
    def adopted(self, *, same_machine: bool) -> Iterator[None]:
        names = {*self.variables, *filter(_travels, os.environ)} if same_machine else self.set_by_the_program
        own_path, own_directory = sys.path[:], os.getcwd()
        sys.path[:] = dict.fromkeys([*self.import_path, *own_path] if same_machine else [*own_path, *self.import_path])
        with suppress(OSError):  # another machine may have no such directory
            os.chdir(self.directory)
        log.setLevel(self.log_level)
        _adopt_warning_filters(self.warning_filters)
        try:
            with environment.changed({name: self.variables.get(name) for name in names}):
                for name, value in self.torch_settings.items():
                    get, put = _torch_settings()[name]
                    if value is not None and _read(get) != value:
                        put(value)
                yield
        finally:
            sys.path[:] = own_path
            with suppress(OSError):
                os.chdir(own_directory)


def _travels(name: str) -> bool:
    return name not in (*environment.MASKS, environment.NCCL_HOST) and not name.startswith("RAY_")


def _warning_filters() -> tuple[_Filter, ...]:
    """With categories by name, since a rank may not be able to import them."""

    def text(pattern: Any) -> str:
        return getattr(pattern, "pattern", pattern) or ""

    return tuple(
        (action, text(message), category.__module__, category.__qualname__, text(module), line)
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    )


def _adopt_warning_filters(filters: tuple[_Filter, ...]) -> None:
    """Only when they have changed, since setting them makes Python show each warning anew."""
    global _filters_in_force
    if filters == _filters_in_force:
        return
    _filters_in_force = filters
    warnings.resetwarnings()
    for action, message, home, name, module, line in filters:
        if (category := getattr(sys.modules.get(home), name, None)) is not None:
            warnings.filterwarnings(action, message, category, module, line, append=True)


def _read(get: Callable[[], Any]) -> Any:
    """torch's older switches for TF32 raise when they disagree with the newer ones."""
    with suppress(RuntimeError):
        return get()
    return None


def _torch_settings() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    import torch

    backends: Any = torch.backends

    def attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
        return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)

    settings: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "sharing": (torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
        "cudnn.enabled": attribute(backends.cudnn, "enabled"),
        "cudnn.benchmark": attribute(backends.cudnn, "benchmark"),
        "cudnn.deterministic": attribute(backends.cudnn, "deterministic"),
        "matmul, the older way": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn, the older way": attribute(backends.cudnn, "allow_tf32"),
    }
    if torch.__version__ < "2.9":
        return settings
    return settings | {
        "matmul": attribute(backends.cuda.matmul, "fp32_precision"),
        "matmul on the CPU": attribute(backends.mkldnn.matmul, "fp32_precision"),
        "conv": attribute(backends.cudnn.conv, "fp32_precision"),
        "rnn": attribute(backends.cudnn.rnn, "fp32_precision"),
    }
