"""The variables of the user's own modules. A new process imports those afresh, and would miss what has been set."""

import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from lightning_tune_dp._ranks.process.importing import is_installed

_SCRIPT = "__main__"


@dataclass
class Variables:
    """An empty one that comes last in a pickle arrives with the variables in it."""

    shared: list[tuple[str, str, Any]] = field(default_factory=list)
    """Those that have a part in common with that pickle, as after `self.config = CONFIG`, and must go on to."""
    others: dict[str, dict[str, bytes]] = field(default_factory=dict)

    @classmethod
    def beside(
        cls,
        sent: Mapping[int, tuple[int, Any]],
        changeable: tuple[type, ...],
        pickler_for: Callable[[io.BytesIO], Any] = cloudpickle.Pickler,
        imports: Iterable[str] = (),
    ) -> "Variables":
        """`sent` is the pickler's memo, and `imports` are modules that what it holds will import."""
        found = cls()
        for module, name, value in _variables({*imports, *_modules_of(each for _, each in sent.values())}):
            is_changeable = isinstance(value, changeable) or type(value).__dictoffset__ != 0
            if id(value) in sent and is_changeable and not isinstance(value, type | FunctionType):
                found.shared.append((module, name, value))
                continue
            with suppress(Exception):  # a lock or a connection, which the import makes anew
                (pickler := pickler_for(file := io.BytesIO())).dump(value)
                parts = pickler.memo.copy().items()
                if any(
                    _is_the_scripts(part) or (key in sent and isinstance(part, changeable)) for key, (_, part) in parts
                ):
                    found.shared.append((module, name, value))
                else:
                    found.others.setdefault(module, {})[name] = file.getvalue()
        # `pickle` and `torch.save` look these up by name.
        script = vars(sys.modules[_SCRIPT]).items()
        found.shared += [
            (_SCRIPT, name, value) for name, value in script if id(value) in sent and _is_the_scripts(value)
        ]
        return found

    def settle(self, *, has_its_own: bool = False, dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> None:
        """Sets each variable once. Those of a module that is not imported yet wait for a later call.

        A process `has_its_own` if it has run the same code as the sender so far.
        """
        while self.shared:
            module, name, value = self.shared.pop()
            setattr(import_module(module), name, value)
        for module in () if has_its_own else self.others.keys() & sys.modules.keys():
            variables = vars(sys.modules[module])
            for name, theirs in self.others.pop(module).items():
                with suppress(Exception):
                    if name in variables and dumps(variables[name]) == theirs:
                        continue  # others may hold that very object
                variables[name] = pickle.loads(theirs)


def _is_the_scripts(value: Any) -> bool:
    """Such code takes along the script's variables, and code in two pickles would have two copies of them."""
    return issubclass(type(value), type | FunctionType) and value.__module__ == _SCRIPT


def _variables(used: Iterable[str]) -> Iterator[tuple[str, str, Any]]:
    for module in _of_the_program(used):
        for name, value in list(vars(sys.modules[module]).items()):
            if not (name.startswith("__") or isinstance(value, ModuleType | io.IOBase) or _needs_its_module(value)):
                yield module, name, value


def _needs_its_module(value: Any) -> bool:
    """The copy of a lambda would be cut off from the variables that it reads."""
    try:
        return callable(value) and not pickle.dumps(value)
    except Exception:
        return True


def _of_the_program(used: Iterable[str]) -> list[str]:
    """The modules of each folder that it leads to. A tool that the environment has loaded keeps its own state."""
    folders: dict[str, Path] = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if file and not is_installed(file):
            parents = Path(file).absolute().parents
            folders[name] = parents[min(name.count(".") + ("__path__" in vars(module)), len(parents) - 1)]
    found: list[str] = []
    waiting = {*used, _SCRIPT, *_modules_of(vars(sys.modules[_SCRIPT]).values())}
    while waiting:
        if (folder := folders.get(waiting.pop())) is not None:
            for name in [name for name, its in folders.items() if its == folder]:
                del folders[name]
                found.append(name)
                waiting |= _modules_of(vars(sys.modules[name]).values())
    return [name for name in found if sys.modules[name] is not sys.modules[_SCRIPT]]  # it is `__mp_main__` too


def _modules_of(values: Iterable[Any]) -> set[str]:
    def module_of(value: Any) -> str:
        if issubclass(kind := type(value), ModuleType):
            return str(vars(value).get("__name__"))
        return str((value if issubclass(kind, type | FunctionType) else kind).__module__)

    return set(map(module_of, list(values)))
