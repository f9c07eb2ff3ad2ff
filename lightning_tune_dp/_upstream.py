"""Changing other libraries' objects in a way that stops when those libraries have changed."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

_MISSING = object()


def moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"lightning_tune_dp relies on {what}, which the installed release does not have. Going on could give wrong "
        "results. Upgrade lightning-tune-dp, or install the versions that it asks for: `pip check` names them."
    )


def require(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        kind = owner if isinstance(owner, type) else type(owner)
        raise moved(f"`{kind.__module__}.{kind.__name__}.{name}`")


def assign(owner: object, name: str, value: object) -> None:
    """A plain assignment would make an attribute that nothing reads any more."""
    require(owner, name)
    setattr(owner, name, value)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Change one object's attribute for a while. Its class stays as it is."""
    require(owner, name)
    before = vars(owner).get(name, _MISSING)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _MISSING:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = before


@contextmanager
def set_for_a_while(owner: object, name: str, value: object) -> Iterator[None]:
    """For a class or a module. Only a process that is ours, and runs one program at a time, may be changed so."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@dataclass(frozen=True)
class Seam:
    """A method of one object, which we can wrap."""

    owner: Any
    name: str

    def __post_init__(self) -> None:
        require(self.owner, self.name)

    @contextmanager
    def wrapped(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """A context in which calls go to `wrapper(original, *arguments)`. Such contexts may end in any order."""
        attributes = vars(self.owner)
        own = _Wrapped(wrapper, self, attributes.get(self.name, _MISSING))
        attributes[self.name] = own
        try:
            yield
        finally:
            own.wrapper = None
            while isinstance(top := attributes.get(self.name), _Wrapped) and top.wrapper is None:
                if top.before is _MISSING:
                    del attributes[self.name]
                else:
                    attributes[self.name] = top.before


def is_seam(value: object) -> bool:
    return type(value) is _Wrapped


def without_seams(method: Any) -> Any:
    return without_seams(method.original) if is_seam(method) else method


class _Wrapped:
    """A copy or a pickle of its owner gets the original method."""

    def __init__(self, wrapper: Callable[..., Any], seam: Seam, before: object) -> None:
        original = getattr(seam.owner, seam.name)
        self.wrapper: Callable[..., Any] | None = wrapper
        self.original, self.before, self._seam = original, before, seam
        self.__wrapped__ = getattr(original, "__wrapped__", original)
        """Lightning looks one level deep for a hook's signature, and must find what it would without us."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.original(*args, **kwargs)
        return self.wrapper(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        owner, name = self._seam.owner, self._seam.name
        if self.before is _MISSING and isinstance(getattr(type(owner), name, None), FunctionType):
            return getattr, (owner, name)  # pickle would go by the function's own name, which a decorator may have lost
        return operator.getitem, ((self.original,), 0)
