"""Whether code is the user's own, or comes with Python or an installed library."""

import csv
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

PYTHON = "Python"
_OURS = f"{Path(__file__).parents[2]}/"
_STANDARD_LIBRARY = (f"{sysconfig.get_path('stdlib')}/", "<frozen")
# All that is in these counts as installed, since Debian's and conda's packages often record no files.
_LIBRARY_FOLDERS = [f"{folder}/" for folder in (*site.getsitepackages(), site.getusersitepackages())]


def is_users(code: Any) -> bool:
    """Of a module, a class or a function."""
    home = code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
    if home == "abc":  # `type(...)` gives a class with an abstract base that module
        return getattr(sys.modules[home], code.__name__, None) is not code and code is not sys.modules[home]
    if home == "__main__" or (module := sys.modules.get(home)) is None:
        return True
    return library_of(vars(module).get("__file__") or "<frozen") is None


def libraries_behind(names: Iterable[str]) -> list[str]:
    """Those of the imported modules that are installed, and what the others have imported from installed ones."""
    waiting, found = list(names), dict[str, bool]()
    for name in waiting:
        if name not in found and isinstance(module := sys.modules.get(name), ModuleType):
            found[name] = not is_users(module)
            for value in () if found[name] else list(vars(module).values()):
                if issubclass(type(value), ModuleType | type | FunctionType):
                    waiting.append(value.__name__ if isinstance(value, ModuleType) else value.__module__)
    return [name for name, is_a_library in found.items() if is_a_library]


def is_installed(filename: str) -> bool:
    return library_of(filename) is not None


@cache
def library_of(filename: str) -> str | None:
    """The top-level package that a file was installed with, or None for the user's, as in an editable install."""
    if filename.startswith(_OURS):
        return "lightning_tune_dp"
    for prefix in _LIBRARY_FOLDERS:
        if filename.startswith(prefix):
            return filename.removeprefix(prefix).partition("/")[0]
    if filename.startswith(_STANDARD_LIBRARY):
        return PYTHON
    path = Path(os.path.abspath(filename))
    for folder in path.parents:
        if str(inside := path.relative_to(folder)) in _files_installed_in(folder):
            return inside.parts[0]
    return None


@cache
def _files_installed_in(folder: Path) -> set[str]:
    """`Distribution.files` is slow, and would list the sources of a project that has an `.egg-info` folder."""
    records = (each.read_text("RECORD") or "" for each in metadata.distributions(path=[str(folder)]))
    return {row[0] for record in records for row in csv.reader(record.splitlines()) if row}
