"""A weak reference arrives as one to the same object.

pickle refuses a reference, and takes a proxy for a second object, whose attributes then fall behind the first one's.

STORED FORMAT: the pickle of a fit's changes may name the functions here.
"""

import weakref
from contextlib import suppress
from typing import Any


class _Keeping:
    """As a reference's callback, it keeps the object alive: what did so for the sender may not have come along."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __call__(self, reference: object) -> None:
        pass


def target_of(reference: Any) -> Any:
    """None if it has gone."""
    with suppress(ReferenceError):
        return reference.__repr__.__self__ if type(reference) in weakref.ProxyTypes else weakref.ref.__call__(reference)
    return None


def reduce(obj: Any) -> Any:
    """None for anything else, and for a reference whose callback would be lost, as in a `WeakKeyDictionary`."""
    is_a_proxy = type(obj) in weakref.ProxyTypes
    if is_a_proxy or (type(obj) is weakref.ref and isinstance(obj.__callback__, _Keeping | None)):
        return _pointing_at, (target_of(obj), is_a_proxy)
    return None


def _pointing_at(target: Any, is_a_proxy: bool) -> Any:
    make: Any = weakref.proxy if is_a_proxy else weakref.ref
    return make(_Keeping(None)) if target is None else make(target, _Keeping(target))
