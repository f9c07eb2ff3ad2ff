"""Which modules are the user's own, and which variables they have."""

import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache, reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from lightning_tune_dp._ranks.process.ownership import is_installed, is_users
from lightning_tune_dp._ranks.transport import cached_results

SCRIPT = "__main__"
RESULT = "()"
"""In the place of a name, for what a cached function gives."""
_PLAIN = frozenset({bool, int, float, str, type(None)})
_installed: set[str] = set()
"""Looking at thousands of modules again would take as long as a short call."""
_of_each_rank: WeakKeyDictionary[ModuleType, dict[str, Any]] = WeakKeyDictionary()


class VariablePath(NamedTuple):
    module: str
    name: str
    in_class: str = ""

    def __str__(self) -> str:
        return ".".join(filter(None, (self.module, self.in_class, self.name)))

    def owner(self) -> Any:
        return reduce(getattr, filter(None, self.in_class.split(".")), sys.modules[self.module])


def variables(used: Iterable[str]) -> Iterator[tuple[VariablePath, Any]]:
    """With those of their classes and functions, as in `class Config: rate = 0.1`. The program needs those `used`."""
    for module in of_the_program(used):
        stays = _of_each_rank.get(sys.modules[module], {})
        for path, value in _variables_of(sys.modules[module], module, ""):
            if path.in_class or path.name not in stays or stays[path.name] is not value:
                yield path, value


@contextmanager
def imported_by_each_rank() -> Iterator[None]:
    """A module written for torchrun reads `RANK` as it is imported. Its numbers and strings stay each rank's own."""
    before = set(sys.modules)
    try:
        yield
    finally:
        for module in map(sys.modules.get, sys.modules.copy().keys() - before):
            if type(module) is ModuleType and is_users(module):
                _of_each_rank[module] = {
                    name: each for name, each in vars(module).items() if type(each) in (bool, int, str)
                }


def _variables_of(owner: Any, module: str, in_class: str) -> Iterator[tuple[VariablePath, Any]]:
    has_foreign_base = in_class and any(base.__module__ not in (module, "builtins") for base in owner.__mro__)
    for name, value in list(vars(owner).items()):
        kind, qualname = type(value), f"{in_class}.{name}".lstrip(".")
        is_private = name.startswith("_") and (has_foreign_base or name[:2] == name[-2:] == "__")
        if is_private or ((is_a_module := issubclass(kind, ModuleType)) and not _may_be_chosen(name, value)):
            continue
        if (is_a_module or name.startswith("__")) and not _is_written_in(sys.modules[module].__file__ or "", name):
            continue
        if cached_results.has_its_one_result(value) and value.__module__ == module:
            yield VariablePath(module, RESULT, qualname), value()
        if is_code(value) and (value.__module__, value.__qualname__) == (module, qualname):
            if issubclass(kind, type) and not issubclass(value, Enum):
                yield from _variables_of(value, module, qualname)
            # All of a function's or none, or a flag could say that a table is loaded which has stayed behind.
            elif kind is FunctionType and _PLAIN.issuperset(map(type, vars(value).values())):
                yield from ((VariablePath(module, key, qualname), each) for key, each in vars(value).items())
        elif not in_class or kind is FunctionType or not hasattr(kind, "__get__") or _is_put_in(value, qualname):
            yield VariablePath(module, name, in_class), value


def _is_put_in(value: Any, qualname: str) -> bool:
    """As by `Loss.weight = staticmethod(f)`, and not defined in its class."""
    kind = type(value)
    inner = value.fget if kind is property else value.__func__ if kind in (staticmethod, classmethod) else None
    return type(inner) is FunctionType and is_users(inner) and inner.__qualname__ != qualname


def _may_be_chosen(name: str, module: ModuleType) -> bool:
    """As by `config = import_module(size)`. One that has its own name comes from an import statement."""
    own = vars(module).get("__name__", name)
    return type(module) is ModuleType and sys.modules.get(own) is module and name not in own.split(".")


@lru_cache(maxsize=4096)
def _is_written_in(file: str, name: str) -> bool:
    """`torch.compile` leaves modules and large objects in the module of a function, under names of its own."""
    return any(name in line for line in linecache.getlines(file))


def is_code(value: Any) -> bool:
    return issubclass(type(value), type | FunctionType)


def is_the_scripts(value: Any) -> bool:
    return is_code(value) and value.__module__ == SCRIPT


def modules_of(values: Iterable[Any]) -> set[str]:
    """By their types first, since they may be all the samples of a dataset."""
    kinds = set(map(type, values := list(values)))
    of_code = {kind for kind in kinds if issubclass(kind, ModuleType | type | FunctionType)}
    code = (each for each in values if type(each) in of_code)
    names = (each.__module__ if is_code(each) else vars(each).get("__name__") for each in code)
    return {*map(str, names), *(str(kind.__module__) for kind in kinds - of_code)}


def of_the_program(used: Iterable[str]) -> list[str]:
    """The modules of each folder that it leads to. A tool that the environment has loaded keeps its own state."""
    folders: dict[str, Path] = {}
    for name in [name for name in list(sys.modules) if name not in _installed]:
        module = sys.modules.get(name)
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and is_installed(file):
            _installed.add(name)
        elif file:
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
