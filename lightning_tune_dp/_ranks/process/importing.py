"""A process's imports. Those of torch and Lightning are most of what a cold trial costs."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def quickly() -> Iterator[None]:
    """Imports make a million objects that live for ever. Walking them again and again takes a fifth of the time."""
    with without_collecting():
        try:
            yield
        finally:
            _freeze()


@contextmanager
def without_collecting() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_modules_frozen = 0


def _freeze() -> None:
    global _modules_frozen
    _modules_frozen = len(sys.modules)
    gc.freeze()


def collect_garbage() -> None:
    """Walking the objects of a large library would take longer than a short trial, so those are set aside."""
    gc.collect()
    if len(sys.modules) > _modules_frozen + 200:
        _freeze()


_is_receiving: ContextVar[bool] = ContextVar("is receiving", default=False)


@contextmanager
def of_what_was_sent() -> Iterator[None]:
    token = _is_receiving.set(True)
    try:
        yield
    finally:
        _is_receiving.reset(token)


def refuse_to_start_others() -> None:
    """Each new process would import the same module, and start the next."""
    if _is_receiving.get():
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
        name = next((frame.f_globals["__name__"] for frame in frames), "A module")
        raise RuntimeError(
            f"`{name}` trains as it is imported, and each process that lightning_tune_dp starts has to import it. Put "
            'the code that trains into a function, or under `if __name__ == "__main__":`.'
        )


def ahead_of_need(imports: Iterable[str]) -> None:
    """Each is a module, or "module:name" for `from module import name`. One that fails will fail again in time."""
    for entry in imports:
        module, _, name = entry.partition(":")
        with suppress(Exception):
            __import__(module, fromlist=[name] if name else [])


_lasting: dict[str, Callable[[ModuleType], None]] = {}
_waiting: dict[str, list[Callable[[], None]]] = {}
_importing: list[str] = []
_searching: set[str] = set()


def whenever_imported(module: str, action: Callable[[ModuleType], None]) -> None:
    """Acts now if it has been, and right after each import of it for as long as the process lives."""
    if module in sys.modules:
        action(sys.modules[module])
    _lasting[module] = action
    _listen()


def once_imported(module: str, action: Callable[[], None]) -> None:
    """Acts now, or as soon as the program imports the module, which it may never need to."""
    if module in sys.modules:
        action()
        return
    _waiting.setdefault(module, []).append(action)
    _listen()


def stop_waiting() -> None:
    _waiting.clear()


def _listen() -> None:
    if sys.meta_path[0] is not _Finder:  # a tool may have put its own ahead since
        sys.meta_path[:] = [_Finder, *(finder for finder in sys.meta_path if finder is not _Finder)]


class _Finder:
    """It finds nothing itself. Another finder may ask all others in turn, and so come back to this one."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (name in _waiting or name in _lasting) or name in _searching:
            return None
        _searching.add(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            _searching.discard(name)
        if spec and spec.loader:
            spec.loader = _ActingLoader(spec.loader, spec)  # type: ignore[assignment]
        return spec


class _ActingLoader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, spec: ModuleSpec) -> None:
        self._loader, self._spec = loader, spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        name = self._spec.name
        with _acting_afterwards(name) if name in _waiting else nullcontext():
            self._loader.exec_module(module)
            if name in _lasting:
                _lasting[name](module)


@contextmanager
def _acting_afterwards(name: str) -> Iterator[None]:
    """The actions wait for the outermost import, since they may need what that has yet to define."""
    is_outermost = not _importing
    _importing.append(name)
    try:
        yield
    finally:
        imported = _importing[::-1]
        if is_outermost:
            _importing.clear()
    for each in imported if is_outermost else ():
        for action in _waiting.pop(each, ()) if each in sys.modules else ():
            action()
