"""What OmegaConf and Hydra keep for the whole process, and a config needs in order to resolve `${...}`."""

import importlib
import pickle
import sys
from contextlib import suppress
from typing import Any

import cloudpickle

CACHES_OF_A_CONFIG = {"_flags_cache"}
_REGISTRIES = {
    "omegaconf.basecontainer": ("BaseContainer", "_resolvers"),
    "hydra.core.singleton": ("Singleton", "_instances"),
}
Registered = list[tuple[str, bytes]]


def _registry(module: str) -> dict[Any, Any]:
    owner, name = _REGISTRIES[module]
    return getattr(getattr(importlib.import_module(module), owner), name)  # type: ignore[no-any-return]


def capture() -> Registered:
    """An entry that cannot be pickled is left out. OmegaConf then names the resolver on the rank that needs it."""
    found = []
    for module in _REGISTRIES.keys() & sys.modules.keys():
        for key, entry in _registry(module).items():
            if getattr(key, "__name__", "HydraConfig") == "HydraConfig":  # not its plugins and its store of configs
                with suppress(Exception):
                    found.append((module, cloudpickle.dumps((key, entry))))
    return found


def adopt(registered: Registered) -> None:
    for module, pickled in registered:
        with suppress(Exception):
            _registry(module).update([pickle.loads(pickled)])
