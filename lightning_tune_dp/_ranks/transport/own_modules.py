"""Which modules are the user's own, and which variables they have."""

import io
import pickle
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from lightning_tune_dp._ranks.process.importing import is_installed

SCRIPT = "__main__"


class Place(NamedTuple):
    module: str
    name: str
    in_class: str = ""

    def __str__(self) -> str:
        return ".".join(filter(None, (self.module, self.in_class, self.name)))

    def owner(self) -> Any:
        module = sys.modules[self.module]
        return getattr(module, self.in_class) if self.in_class else module


def variables(used: Iterable[str]) -> Iterator[tuple[Place, Any]]:
    """With those of their classes, as in `class Config: rate = 0.1`. `used` are modules that the program needs."""
    for module in _of_the_program(used):
        for name, value in list(vars(sys.modules[module]).items()):
            if not (is_code(value) and (value.__module__, value.__qualname__) == (module, name)):
                if not name.startswith("__") and _can_travel(value):
                    yield Place(module, name), value
            elif isinstance(value, type) and not issubclass(value, Enum):
                for attribute, held in list(vars(value).items()):
                    if not (attribute.startswith("_") or hasattr(type(held), "__get__")) and _can_travel(held):
                        yield Place(module, attribute, name), held


def is_code(value: Any) -> bool:
    return issubclass(type(value), type | FunctionType)


def is_the_scripts(value: Any) -> bool:
    return is_code(value) and value.__module__ == SCRIPT


def modules_of(values: Iterable[Any]) -> set[str]:
    def module_of(value: Any) -> str:
        if issubclass(kind := type(value), ModuleType):
            return str(vars(value).get("__name__"))
        return str((value if is_code(value) else kind).__module__)

    return set(map(module_of, list(values)))


def _can_travel(value: Any) -> bool:
    """The copy of a module's lambda would be cut off from the variables that it reads."""
    if is_code(value) and not is_the_scripts(value):
        try:
            pickle.dumps(value)
        except Exception:
            return False
    return not issubclass(type(value), ModuleType | io.IOBase)


def _of_the_program(used: Iterable[str]) -> list[str]:
    """The modules of each folder that it leads to. A tool that the environment has loaded keeps its own state."""
    folders: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and not is_installed(file):
            parents = Path(file).absolute().parents
            folders[name] = parents[min(name.count(".") + ("__path__" in vars(module)), len(parents) - 1)]
    found: list[str] = []
    waiting = {*used, SCRIPT, *modules_of(vars(sys.modules[SCRIPT]).values())}
    while waiting:
        if (folder := folders.get(waiting.pop())) is not None:
            for name in [name for name, its in folders.items() if its == folder]:
                del folders[name]
                found.append(name)
                waiting |= modules_of(vars(sys.modules[name]).values())
    return [name for name in found if sys.modules[name] is not sys.modules[SCRIPT]]  # it is `__mp_main__` too
