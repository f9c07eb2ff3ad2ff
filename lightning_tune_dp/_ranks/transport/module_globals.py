"""The variables of the user's own modules. A new process imports those afresh, and would miss what has been set."""

import io
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from lightning_tune_dp._ranks.process.importing import is_installed

Pickled = dict[str, dict[str, bytes]]


def capture(dumps: Callable[[Any], bytes], used: Iterable[str]) -> Pickled:
    """`used` are the modules that the program is known to need."""
    found: Pickled = defaultdict(dict)
    for module, name, value in _variables(used):
        with suppress(Exception):  # a lock or a connection, which the import makes anew
            found[module][name] = dumps(value)
    return dict(found)


def adopt(pickled: Pickled, dumps: Callable[[Any], bytes]) -> None:
    """What the import has made just as the caller has it stays, since others may hold that very object."""
    for module_name in pickled.keys() & sys.modules.keys():
        variables = vars(sys.modules[module_name])
        for name, theirs in pickled.pop(module_name).items():
            with suppress(Exception):
                if name in variables and dumps(variables[name]) == theirs:
                    continue
            variables[name] = pickle.loads(theirs)


@dataclass
class Variables:
    """An empty one that comes last in a call's payload arrives with the variables in it."""

    shared: list[tuple[str, str, Any]] = field(default_factory=list)
    """Those that have a part in common with the payload, as after `self.config = CONFIG`, and must go on to."""
    others: Pickled = field(default_factory=dict)

    @classmethod
    def beside(cls, sent: Mapping[int, tuple[int, Any]], changeable: tuple[type, ...]) -> "Variables":
        """`sent` is the pickler's memo."""
        found = cls()
        for module, name, value in _variables(_modules_of(each for _, each in sent.values())):
            is_changeable = isinstance(value, changeable) or type(value).__dictoffset__ != 0
            if id(value) in sent and is_changeable and not isinstance(value, type | FunctionType):
                found.shared.append((module, name, value))
                continue
            with suppress(Exception):
                (pickler := cloudpickle.Pickler(file := io.BytesIO())).dump(value)
                if any(key in sent and isinstance(part, changeable) for key, (_, part) in pickler.memo.copy().items()):
                    found.shared.append((module, name, value))
                else:
                    found.others.setdefault(module, {})[name] = file.getvalue()
        return found

    def settle(self, *, has_its_own: bool) -> None:
        """A process `has_its_own` if it has run the same code as the sender so far."""
        for module, name, value in self.shared:
            setattr(import_module(module), name, value)
        if not has_its_own:
            adopt(self.others, cloudpickle.dumps)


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
    waiting = {*used, "__main__", *_modules_of(vars(sys.modules["__main__"]).values())}
    while waiting:
        if (folder := folders.get(waiting.pop())) is not None:
            for name in [name for name, its in folders.items() if its == folder]:
                del folders[name]
                found.append(name)
                waiting |= _modules_of(vars(sys.modules[name]).values())
    return [name for name in found if name != "__main__"]


def _modules_of(values: Iterable[Any]) -> set[str]:
    def module_of(value: Any) -> str:
        if issubclass(kind := type(value), ModuleType):
            return str(vars(value).get("__name__"))
        return str((value if issubclass(kind, type | FunctionType) else kind).__module__)

    return set(map(module_of, list(values)))
