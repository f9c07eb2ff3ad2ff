"""Find the part of an object that cannot be pickled, and name it as the user would type it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from lightning_tune_dp._ranks.transport import pickling


def explain(contents: Mapping[str, Any], error: Exception) -> TypeError:
    path, culprit = _search("the call", contents, list(contents.items()), set())
    return TypeError(
        f"Cannot send `{path}` ({type(culprit).__name__}) to the other ranks: {error}. Create it in `setup()`, which "
        "runs on every rank, and drop it in `teardown()`; leave it out in `__getstate__`; or build everything "
        "inside `lightning_tune_dp.run_on_ranks(function)`, so that nothing has to be sent."
    )


def _search(path: str, obj: Any, parts: list[tuple[str, Any]], above: set[int]) -> tuple[str, Any]:
    above = above | {id(obj)}
    for part_path, part in parts:
        if id(part) not in above and not _pickles(part, above):
            return _search(part_path, part, list(_parts(part_path, part)), above)
    return path, obj


def _parts(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, Mapping):
        yield from ((f"{path}[{key!r}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(obj))
    elif inspect.ismethod(obj):
        yield f"{path}.__self__", obj.__self__
    elif inspect.isfunction(obj):
        with suppress(ValueError):  # an empty cell
            used = inspect.getclosurevars(obj)
            yield from ((f"{path} -> {name}", value) for name, value in {**used.nonlocals, **used.globals}.items())
    else:
        state = getattr(obj, "__dict__", {})
        if isinstance(obj, torch.nn.Module):
            yield from ((f"{path}.{name}", child) for name, child in obj.named_children())
        if not isinstance(obj, type):
            with suppress(Exception):
                state = {**obj.__getstate__()}
        yield from ((f"{path}.{name}", value) for name, value in state.items() if not str(name).startswith("__"))
        if not isinstance(obj, type):
            yield type(obj).__name__, type(obj)


class _Discard:
    def write(self, data: object) -> None:
        pass


def _pickles(obj: Any, above: set[int]) -> bool:
    class Pickler(pickling.Pickler):
        def persistent_id(self, other: Any) -> int | None:
            # A part that points back at its owner is not to blame for the owner's other parts.
            return 0 if id(other) in above else None

    try:
        Pickler(_Discard(), buffer_callback=lambda buffer: False).dump(obj)
    except Exception:
        return False
    return True
