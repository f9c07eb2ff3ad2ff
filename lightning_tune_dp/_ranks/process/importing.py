"""Importing torch and Lightning, which is most of what a cold trial costs."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def quickly() -> Iterator[None]:
    """Imports make a million objects that live for ever. Walking them again and again takes a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def ahead_of_need(imports: Iterable[str]) -> None:
    """Each is a module, or "module:name" for `from module import name`. One that fails will fail again in time."""
    for entry in imports:
        module, _, name = entry.partition(":")
        with suppress(Exception):
            __import__(module, fromlist=[name] if name else [])
