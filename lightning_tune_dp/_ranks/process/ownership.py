"""Whether code is the user's own, or comes with Python or an installed library."""

import sys
from types import ModuleType
from typing import Any

from lightning_tune_dp._ranks.process.importing import is_installed


def is_users(code: Any) -> bool:
    """Of a module, a class or a function."""
    home = code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
    if home == "abc":  # `type(...)` gives a class with an abstract base that module
        return getattr(sys.modules[home], code.__name__, None) is not code and code is not sys.modules[home]
    if home == "__main__" or (module := sys.modules.get(home)) is None:
        return True
    return not is_installed(vars(module).get("__file__") or "<frozen")
