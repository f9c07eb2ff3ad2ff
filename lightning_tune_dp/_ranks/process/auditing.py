"""Python's audit events, through one hook: each is called even for every `id(...)`, and none can be taken away."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

Listener = Callable[..., None]
"""It is given the event's arguments. If it raises, the event does not take place."""


@contextmanager
def heard(listeners: Mapping[str, Listener]) -> Iterator[None]:
    """In all threads of this process, and not in those that it forks."""
    table = _table()
    for event, listener in listeners.items():
        table[event] = (*table.get(event, ()), listener)
    try:
        yield
    finally:
        for event, listener in listeners.items():
            table[event] = tuple(each for each in table.get(event, ()) if each is not listener)


@cache
def _table() -> dict[str, tuple[Listener, ...]]:
    table: dict[str, tuple[Listener, ...]] = {}

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if event in table:
            for listener in table.get(event, ()):
                listener(*arguments)

    sys.addaudithook(hook)
    os.register_at_fork(after_in_child=table.clear)
    return table
