"""The variables of the user's own modules. A new process imports those afresh, and would miss what has been set."""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from lightning_tune_dp._ranks.failures import traces

Pickled = dict[str, dict[str, bytes]]


def capture(dumps: Callable[[Any], bytes]) -> Pickled:
    found: Pickled = {}
    for module_name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if module_name == "__main__" or not file or traces.is_installed(file):
            continue
        found[module_name] = {}
        for name, value in list(vars(module).items()):
            if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType | io.IOBase)):
                with suppress(Exception):  # a lock or a connection, which the import makes anew
                    found[module_name][name] = dumps(value)
    return found


def adopt(pickled: Pickled, dumps: Callable[[Any], bytes]) -> None:
    """What the import has made just as the caller has it stays, since others may hold that very object."""
    for module_name in pickled.keys() & sys.modules.keys():
        variables = vars(sys.modules[module_name])
        for name, theirs in pickled.pop(module_name).items():
            with suppress(Exception):
                if name in variables and dumps(variables[name]) == theirs:
                    continue
            variables[name] = pickle.loads(theirs)
