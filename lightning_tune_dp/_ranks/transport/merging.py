"""Making an object equal to a copy from another process, in place.

Aliases, default arguments and sentinels hold the object itself, so whatever is equal already must stay.
"""

from collections import OrderedDict
from collections.abc import Callable, Container
from contextlib import suppress
from enum import Enum
from functools import partial
from pickle import PickleBuffer
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

ABSENT: Any = object()
Edit = Callable[[], Callable[[], Any]]
"""Makes one change, and returns what takes it back."""


class Merge:
    def __init__(self, as_they_are: Container[int], taken: dict[int, Any]) -> None:
        """`taken` are the objects that already stand for one of the other process's, and may not change again."""
        self.edits: list[Edit] = []
        self._as_they_are, self._taken = as_they_are, taken
        self._seen: dict[int, Any] = {}

    def of(self, own: Any, theirs: Any) -> Any:
        """`own` if the `edits` make it equal, and otherwise `theirs`."""
        kind = type(theirs)
        if own is theirs or id(theirs) in self._as_they_are or issubclass(kind, ModuleType):
            return theirs
        if kind in (int, float, str, bytes, set, frozenset):
            return own if type(own) is kind and own == theirs else theirs
        if id(theirs) in self._seen:
            return self._seen[id(theirs)]
        if own is ABSENT or _name_of(type(own)) != _name_of(kind):  # a class may have come by value
            return theirs
        if issubclass(kind, Enum):
            return type(own)(theirs.value)
        self._seen[id(theirs)], before = own, len(self.edits)
        is_taken = id(own) in self._taken
        if not self._can_become(own, theirs) or (is_taken and len(self.edits) > before):
            del self.edits[before:]
            self._seen[id(theirs)] = theirs
        elif not is_taken:
            self._taken[id(own)] = own
        return self._seen[id(theirs)]

    def _can_become(self, own: Any, theirs: Any) -> bool:
        kind = type(own)
        if issubclass(kind, type):
            return _name_of(own) == _name_of(theirs)
        if kind is FunctionType:
            return bool(own.__code__ == theirs.__code__) and self._all_stay(_held_by(own), _held_by(theirs))
        if kind in (MethodType, BuiltinMethodType):
            return bool(own.__name__ == theirs.__name__) and self._all_stay([own.__self__], [theirs.__self__])
        if kind in (staticmethod, classmethod):
            return self._all_stay([own.__func__], [theirs.__func__])
        if issubclass(kind, tuple):
            return self._all_stay(own, theirs)
        if issubclass(kind, dict | list):
            self._merge_entries(own, theirs)
        elif not _is_all_in_its_dict(kind):
            with suppress(Exception):
                return _pickle_of(own) == _pickle_of(theirs)
            return False
        if kind.__dictoffset__ and vars(own) is not own:
            self._merge_entries(vars(own), vars(theirs))
        return True

    def _all_stay(self, own: Any, theirs: Any) -> bool:
        return len(own) == len(theirs) and all(self.of(a, b) is a for a, b in zip(own, theirs, strict=True))

    def _merge_entries(self, own: Any, theirs: Any) -> None:
        old, new = _entries_of(own), _entries_of(theirs)
        merged = {key: self.of(old.get(key, ABSENT), value) for key, value in new.items()}
        if list(old) != list(merged) or any(old[key] is not value for key, value in merged.items()):
            self.edits.append(partial(_refill, own, merged))


def _pickle_of(value: Any) -> list[Any]:
    """With no copy of its arrays."""
    buffers: list[PickleBuffer] = []
    return [cloudpickle.dumps(value, buffer_callback=buffers.append), *map(PickleBuffer.raw, buffers)]


def _name_of(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _held_by(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__defaults__, function.__kwdefaults__, *cells]


def _is_all_in_its_dict(kind: type) -> bool:
    ways = ("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__slots__")
    bases = (base for base in kind.__mro__ if base.__module__ not in ("abc", "typing", "types") and base is not object)
    return kind.__dictoffset__ != 0 and not any(way in vars(base) for base in bases for way in ways)


def _base_of(container: Any) -> Any:
    """A subclass may be frozen, or may copy what it is given."""
    return next(base for base in (OrderedDict, dict, list) if issubclass(type(container), base))


def _entries_of(container: Any) -> dict[Any, Any]:
    base = _base_of(container)
    return dict(enumerate(list.__iter__(container)) if base is list else base.items(container))


def _refill(container: Any, entries: dict[Any, Any]) -> Callable[[], Any]:
    base, old = _base_of(container), _entries_of(container)
    base.clear(container)
    for key, value in entries.items():
        if base is list:
            list.append(container, value)
        else:
            base.__setitem__(container, key, value)
    return partial(_refill, container, old)
