"""What a program sets for its whole process, and a rank started elsewhere would otherwise lack."""

import logging
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.internals import hydra_internals
from lightning_tune_dp._ranks.process import environment, importing
from lightning_tune_dp._ranks.process.spawning import Spawning

_AT_IMPORT = dict(os.environ)
_OF_PILLOW = {"PIL.ImageFile": "LOAD_TRUNCATED_IMAGES", "PIL.Image": "MAX_IMAGE_PIXELS"}
"""Scripts set these at their top, and without them a rank cannot read some of the images."""
_Filter = tuple[Any, str, str, str, str, int]
_filters_in_force: tuple[_Filter, ...] = ()


@dataclass(frozen=True)
class ProcessState:
    variables: dict[str, str]
    set_by_the_program: frozenset[str]
    """Only these go to another machine, where the likes of PATH and HOSTNAME have values of their own."""
    directory: str
    import_path: tuple[str, ...]
    arguments: tuple[str, ...]
    log_levels: dict[str, int]
    torch_settings: bytes
    """Pickled, since reading a dtype imports torch."""
    pillow_settings: dict[str, Any]
    warning_filters: tuple[_Filter, ...]
    resolvers: hydra_internals.Registered
    spawning: Spawning

    @classmethod
    def capture(cls) -> "ProcessState":
        variables = {name: value for name, value in os.environ.items() if _travels(name)}
        new = {name for name, value in variables.items() if _AT_IMPORT.get(name) != value}
        settings = {name: _read(get) for name, (get, _) in _torch_settings().items()} if "torch" in sys.modules else {}
        path = tuple(os.path.abspath(entry) for entry in sys.path)
        return cls(
            variables,
            frozenset(new | {*environment.SET_BY_LIGHTNING}),
            os.getcwd(),
            path,
            tuple(sys.argv),
            _log_levels(),
            pickle.dumps(settings),
            {
                module: getattr(sys.modules[module], name)
                for module, name in _OF_PILLOW.items()
                if module in sys.modules
            },
            _warning_filters(),
            hydra_internals.capture(),
            Spawning.capture(),
        )

    @contextmanager
    def adopted(self, *, same_machine: bool) -> Iterator[None]:
        with self.surroundings(same_machine=same_machine):
            self.adopt_settings()
            yield

    def adopt_settings(self) -> None:
        """Those inside libraries."""
        self.adopt_torch_settings()
        self.adopt_logging()
        for name, value in self.pillow_settings.items():
            importing.whenever_imported(name, partial(_set_in_pillow, value))

    def adopt_torch_settings(self) -> None:
        for name, value in pickle.loads(self.torch_settings).items():
            get, put = _torch_settings()[name]
            if value is not None and _read(get) != value:
                put(value)

    def adopt_logging(self) -> None:
        """Some libraries set their log level as they are imported."""
        for name, level in self.log_levels.items():
            if (logger := logging.getLogger(name)).level != level:
                logger.setLevel(level)
        _adopt_warning_filters(self.warning_filters)

    def adopt_resolvers(self) -> None:
        """After the user's modules have been imported, since OmegaConf refuses to register a name twice."""
        hydra_internals.adopt(self.resolvers)

    @contextmanager
    def surroundings(self, *, same_machine: bool) -> Iterator[None]:
        """The variables, the directory, the import path, the command line and the script."""
        names = {*self.variables, *filter(_travels, os.environ)} if same_machine else self.set_by_the_program
        own_path, own_directory, own_arguments = sys.path[:], "/", sys.argv
        with suppress(FileNotFoundError):  # Ray was started in a folder that has since been removed
            own_directory = os.getcwd()
        sys.argv = list(self.arguments)
        sys.path[:] = dict.fromkeys([*self.import_path, *own_path] if same_machine else [*own_path, *self.import_path])
        with suppress(OSError):  # another machine may have no such directory
            os.chdir(self.directory)
        try:
            with environment.changed({name: self.variables.get(name) for name in names}), self.spawning.adopted():
                yield
        finally:
            sys.path[:], sys.argv = own_path, own_arguments
            with suppress(OSError):
                os.chdir(own_directory)


def _set_in_pillow(value: Any, module: ModuleType) -> None:
    setattr(module, _OF_PILLOW[module.__name__], value)


def _travels(name: str) -> bool:
    return name not in (*environment.MASKS, environment.NCCL_HOST) and not name.startswith("RAY_")


def _log_levels() -> dict[str, int]:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}
    return levels | {log.name: logging.CRITICAL if log.disabled else log.getEffectiveLevel()}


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
    filters = tuple(each for each in filters if hasattr(sys.modules.get(each[2]), each[3]))
    if filters == _filters_in_force:
        return
    _filters_in_force = filters
    warnings.resetwarnings()
    for action, message, home, name, module, line in filters:
        warnings.filterwarnings(action, message, getattr(sys.modules[home], name), module, line, append=True)


@contextmanager
def without_tf32() -> Iterator[None]:
    """By the older switches and the newer, since `torch.backends.cudnn.flags` raises if they disagree."""
    off = {"matmul, the older way": "highest", "cudnn, the older way": False}
    off |= dict.fromkeys(("matmul", "matmul on the CPU", "conv", "rnn"), "ieee")
    found = [(put, _read(get), off[name]) for name, (get, put) in _torch_settings().items() if name in off]
    switches = [each for each in found if each[1] is not None]
    try:
        for put, _, value in switches:
            put(value)
        yield
    finally:
        for put, before, _ in switches:
            put(before)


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
        "device": (
            lambda: torch.get_default_device().type,
            lambda kind: torch.set_default_device(None if kind == "cpu" else kind),
        ),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "sharing": (torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
        "fast path": (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        "mkldnn.enabled": attribute(backends.mkldnn, "enabled"),
        "cudnn.enabled": attribute(backends.cudnn, "enabled"),
        "cudnn.benchmark": attribute(backends.cudnn, "benchmark"),
        "cudnn.deterministic": attribute(backends.cudnn, "deterministic"),
        "matmul, the older way": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn, the older way": attribute(backends.cudnn, "allow_tf32"),
    }
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        get, put = (getattr(backends.cuda, name) for name in (f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp"))
        settings[f"{kernel} attention"] = get, put
    for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
        settings[name] = attribute(backends.cuda.matmul, name)
    if torch.__version__ < "2.9":
        return settings
    return settings | {
        "matmul": attribute(backends.cuda.matmul, "fp32_precision"),
        "matmul on the CPU": attribute(backends.mkldnn.matmul, "fp32_precision"),
        "conv": attribute(backends.cudnn.conv, "fp32_precision"),
        "rnn": attribute(backends.cudnn.rnn, "fp32_precision"),
    }
