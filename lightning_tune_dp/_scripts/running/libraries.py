"""Whether a script has changed a library, as by `nn.Linear.forward = ...` or by adding to a registry.

Such a change would outlast the trial, and would not reach its other ranks. Libraries change themselves too, so a
difference counts only if the script's source has its name, or if it holds a function of the script's.
"""

import builtins
import os
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from lightning_tune_dp._ranks.internals import hydra_internals
from lightning_tune_dp._ranks.process.ownership import PYTHON, is_installed, library_of
from lightning_tune_dp._scripts.running.import_writes import ImportWrites
from lightning_tune_dp._scripts.running.own_code import OwnCode, namespace_of
from lightning_tune_dp._upstream import set_for_a_while

_PUT_BACK_ANYWAY = ("sys", "__main__", "__mp_main__", "hydra", "omegaconf", "lightning_tune_dp")
_ABSENT = object()


class _Copy(NamedTuple):
    name: str
    now: Any
    """A namespace or a container, as it changes."""
    before: Any


_namespaces: list[_Copy] = []
_holders: dict[str, tuple[int, list[_Copy]]] = {}
"""By an attribute's name: how many namespaces have been searched for it, and those that have it."""
_containers: defaultdict[str, list[_Copy]] = defaultdict(list)
_copied: set[str] = set()
_variables_at_import: dict[str, dict[str, str]] = {}
hydra_as_imported: dict[Any, Any] | None = None


class Libraries:
    def __init__(self, code: OwnCode) -> None:
        self._code, self._variables = code, dict(os.environ)
        self._asked_for: set[str] = set()
        self.import_writes = ImportWrites()
        self.is_stale = False
        """Whether the script wants a library that an earlier trial has imported under other environment variables."""

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Each library is copied as soon as the script has imported it."""
        _copy_new_modules()
        real: Callable[..., Any] = builtins.__import__

        def importing(name: str, globals: Any = None, *rest: Any, **options: Any) -> Any:
            if is_installed(sys._getframe(1).f_code.co_filename):
                return real(name, globals, *rest, **options)
            self._compare_variables(name.partition(".")[0])
            module = real(name, globals, *rest, **options)
            _copy_new_modules()
            return module

        with set_for_a_while(builtins, "__import__", importing), self.import_writes.watched():
            yield

    def _compare_variables(self, library: str) -> None:
        if library not in self._asked_for:
            self._asked_for.add(library)
            changed = {name: value for name, value in os.environ.items() if self._variables.get(name) != value}
            texts = self._code.words().texts if changed else ()
            own = {name: value for name, value in changed.items() if name in texts}
            if library not in sys.modules:
                _variables_at_import[library] = own
            self.is_stale |= _variables_at_import.get(library, own) != own

    def change(self) -> str:
        """The name of one thing that the script has changed, if it has."""
        if (absl := sys.modules.get("absl.flags")) is not None and absl.FLAGS.is_parsed():
            return "absl.flags.FLAGS"
        words, files = self._code.words(), self._code.files()

        def is_its_function(value: Any) -> bool:
            return type(value) is FunctionType and value.__code__.co_filename in files

        resized = [each for each in _namespaces if len(each.now) != len(each.before)] if words.assigned else []
        for name in words.assigned:
            for each in (*_holders_of(name), *resized):
                value = each.now.get(name, _ABSENT)
                if value is each.before.get(name, _ABSENT) or issubclass(type(value), ModuleType):
                    continue
                # torch wraps each optimizer's `step`, and a sweep some functions too.
                if is_its_function(value) or not (type(value) is FunctionType and "__wrapped__" in vars(value)):
                    return f"{each.name}.{name}"
        for name, copies in _containers.items():
            for each in copies:
                if name in words.used:
                    if _differs(each):
                        return each.name
                elif len(each.now) != len(each.before) and any(map(is_its_function, _values_in(each.now))):
                    return each.name
        return ""


def _holders_of(name: str) -> list[_Copy]:
    seen, holders = _holders.get(name, (0, []))
    _holders[name] = len(_namespaces), [*holders, *(each for each in _namespaces[seen:] if name in each.before)]
    return _holders[name][1]


def _values_in(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _differs(copy: _Copy) -> bool:
    with suppress(Exception):  # an array has taken the place of another
        return bool(copy.now != copy.before)
    return True


def _copy_new_modules() -> None:
    global hydra_as_imported
    if hydra_as_imported is None:
        hydra_as_imported = hydra_internals.singletons()
    for module in sys.modules.keys() - _copied:
        namespace = namespace_of(sys.modules.get(module))
        library = library_of(file) if type(file := namespace.get("__file__") or "<frozen") is str else None
        if library is None:
            continue
        _copied.add(module)
        if module.partition(".")[0] not in _PUT_BACK_ANYWAY:
            _copy(module, namespace, with_containers=library != PYTHON)
            for name, value in list(namespace.items()):
                if issubclass(type(value), type) and vars(value).get("__module__") == module:
                    _copy(f"{module}.{name}", vars(value), with_containers=library != PYTHON)


def _copy(owner: str, namespace: Any, *, with_containers: bool) -> None:
    _namespaces.append(_Copy(owner, namespace, before := dict(namespace)))
    for name, value in before.items() if with_containers else ():
        is_plain = type(value) in (dict, list, set, OrderedDict, defaultdict)
        if is_plain and not str(name).startswith("__"):
            _containers[name].append(_Copy(f"{owner}.{name}", value, value.copy()))
