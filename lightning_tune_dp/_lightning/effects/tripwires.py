"""Hearing when an attribute or a module's variable is used, with its owner's class and its value left as they are.

Python looks such a name up in a dict. If the dict's key is not that very string, it asks the key whether it is equal.
So the key is swapped for one that is equal, and that calls its listeners when it is asked.
"""

import codecs
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from types import CodeType
from typing import Any


class _Tripwire(str):
    listeners: list[Callable[[], None]]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        for listener in tuple(self.listeners):
            listener()
        return str.__eq__(self, other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain string, by the one function for that which a checkpoint may name under `weights_only`."""
        return codecs.encode, (codecs.encode(str(self), "rot13"), "rot13")


class _Spare(str):
    """As a key, it makes a dict keep its own keys and values."""


_SPARE = _Spare("__spare__")


@contextmanager
def laid(namespace: dict[str, Any], listeners: Mapping[str, Callable[[], None]]) -> Iterator[None]:
    """Each listener is called before its name is read, assigned or deleted. Such contexts may end in any order."""
    wires = {str(key): key for key in list(namespace) if type(key) is _Tripwire}
    for name, listener in listeners.items():
        wire = wires.setdefault(name, _Tripwire(name))
        wire.listeners = [*getattr(wire, "listeners", ()), listener]
    _swap_keys(namespace, wires)
    try:
        yield
    finally:
        for name, listener in listeners.items():
            wires[name].listeners.remove(listener)
        _swap_keys(namespace, {name: name for name in listeners if not wires[name].listeners})


def _swap_keys(namespace: dict[str, Any], new: Mapping[str, str]) -> None:
    """In their order, and within one call into C, so that no other thread finds a name missing."""
    # Python 3.13 keeps attributes inside their object, and loses one if the dict stops doing so while some are out.
    namespace.pop(namespace.setdefault(_SPARE, _SPARE))
    keys = list(namespace)
    namespace.update(zip([new.get(str(key), key) for key in keys], map(namespace.pop, keys), strict=True))


def rearm(namespace: dict[str, Any]) -> None:
    """Python 3.10 remembers where it has found a module's variable, until that dict changes."""
    namespace["__rearmed__"] = None
    del namespace["__rearmed__"]


def place_of_use(within: CodeType | None = None) -> tuple[int, int]:
    """In a listener. One use may look a name up several times: Python does to speed code up, and so does `within`."""
    frames = [frame for frame, _ in islice(traceback.walk_stack(sys._getframe(3)), 4)]
    frame = next((each.f_back for each in frames if each.f_code is within), None) or frames[0]
    return id(frame), frame.f_lasti


def copy_without(namespace: dict[str, Any]) -> dict[str, Any]:
    """It trips no wire."""
    return dict(zip(map(str, namespace), namespace.values(), strict=True))
