"""Find the part of an object that cannot be pickled, and name it as the user would type it."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Set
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


def rehearse(contents: Mapping[str, Any], *, leaving_out: Iterable[object]) -> tuple[list[str], str]:
    """The modules that unpickling will import, or else the part that cannot be pickled."""
    left_out = set(map(id, leaving_out))
    try:
        (pickler := _Rehearsal(left_out)).dump(contents)
    except Exception:
        path, culprit = _search("the call", contents, list(contents.items()), left_out)
        return [], f"`{path}` ({type(culprit).__name__})"
    return list(pickler.modules), ""


def _search(path: str, obj: Any, parts: list[tuple[str, Any]], above: set[int]) -> tuple[str, Any]:
    above = above | {id(obj)}
    for part_path, part in parts:
        if id(part) not in above and not pickles(part, above):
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


class _Rehearsal(pickling.Pickler):
    def __init__(self, left_out: Set[int]) -> None:
        super().__init__(_Discard(), buffer_callback=lambda buffer: False)
        self.modules: dict[str, None] = {}
        self._left_out = left_out

    def persistent_id(self, obj: Any) -> int | None:
        return 0 if id(obj) in self._left_out else None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.UntypedStorage):  # it would be copied from its card
            return tuple, ()
        if inspect.ismodule(obj) or inspect.isclass(obj) or inspect.isfunction(obj):
            self.modules[obj.__name__ if inspect.ismodule(obj) else str(obj.__module__)] = None
        return super().reducer_override(obj)


def pickles(obj: Any, above: Set[int] = frozenset()) -> bool:
    """A part that points back at its owner is not to blame for the owner's other parts."""
    try:
        _Rehearsal(above).dump(obj)
    except Exception:
        return False
    return True
