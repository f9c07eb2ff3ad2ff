"""What OmegaConf and Hydra keep for the whole process, and a config needs in order to resolve `${...}`."""

import copy
import functools
import importlib
import pickle
import re
import sys
from collections.abc import Callable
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


def singletons() -> dict[Any, Any] | None:
    """A copy, if Hydra has been imported."""
    module = sys.modules.get("hydra.core.singleton")
    return None if module is None else dict(module.Singleton.get_state()["instances"])


def reset(instances: dict[Any, Any] | None = None) -> None:
    """Forgets all resolvers that a program has registered, and puts back what `singletons` has given."""
    if "omegaconf" in sys.modules:
        sys.modules["omegaconf"].OmegaConf.clear_resolvers()
    if instances is not None:
        _registry("hydra.core.singleton").clear()
        _registry("hydra.core.singleton").update(copy.deepcopy(instances))


def run_with(override: str) -> tuple[type, str, Callable[..., Any]]:
    """The method behind `@hydra.main`, and one to put in its place that adds an override before the user's."""
    owner = importlib.import_module("hydra._internal.hydra").Hydra
    run = owner.run

    @functools.wraps(run)
    def replacement(self: Any, config_name: Any, task_function: Any, overrides: list[str], **options: Any) -> Any:
        return run(self, config_name, task_function, [override, *overrides], **options)

    return owner, "run", replacement


def override(key: str, text: str) -> str:
    """One that sets exactly that text, whatever Hydra's grammar would make of it."""
    escaped = re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + (found[2] and "\\'"), text.replace("${", r"\${"))
    return f"{key}='{escaped}'"
