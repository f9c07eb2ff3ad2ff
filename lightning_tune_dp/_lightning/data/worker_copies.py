"""A loader's workers keep its dataset as it was when they started. Those of other ranks would see it as it is now."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_tune_dp._lightning.effects import snapshot
from lightning_tune_dp._lightning.effects.inventory import ATOMS, attributes_of, can_hold_state

_MOST_ITEMS = 100
"""Of a longer container only the entries are watched, since this happens in every epoch."""


class WorkerCopies:
    def __init__(self) -> None:
        self._marks: dict[DataLoader[Any], dict[str, Any]] = {}

    def note(self, loader: Any) -> None:
        """As it is about to be read."""
        has_workers = isinstance(loader, DataLoader) and loader.num_workers
        if has_workers and not (loader.persistent_workers and loader in self._marks):
            self._marks[loader] = _marks_of(loader)

    def keep_only(self, loaders: Iterable[Any]) -> None:
        in_use = set(map(id, loaders))
        self._marks = {loader: marks for loader, marks in self._marks.items() if id(loader) in in_use}

    def outdated(self) -> list[str]:
        """The attributes that have changed since."""
        found = []
        for loader, then in self._marks.items():
            now = _marks_of(loader)
            found += [path for path in then | now if then.get(path) != now.get(path)]
        return found


def _marks_of(loader: DataLoader[Any]) -> dict[str, Any]:
    seen: set[int] = set()
    return dict([*_marks("dataset", loader.dataset, seen), *_marks("collate_fn", loader.collate_fn, seen)])


def _marks(path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    parts: Iterable[tuple[str, Any]] = ()
    if isinstance(value, ATOMS):
        yield path, repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor) and value.is_shared():  # the workers see its changes
        yield path, id(value)
    elif isinstance(value, torch.Tensor | np.ndarray):
        is_cheap = isinstance(value, torch.Tensor) or snapshot.can_be_copied(value)
        yield path, (id(value), is_cheap and snapshot.mark_of(value))
    elif isinstance(value, list | tuple | dict) and len(value) > _MOST_ITEMS:
        yield path, hash(tuple(map(id, value.values() if isinstance(value, dict) else value)))
    elif isinstance(value, list | tuple | dict):
        parts = ((f"[{key!r}]", each) for key, each in (value.items() if isinstance(value, dict) else enumerate(value)))
    elif isinstance(value, Dataset) or can_hold_state(value):
        parts = ((f".{name}", each) for name, each in attributes_of(value).items())
    else:
        yield path, id(value)
    for part, each in parts:
        yield from _marks(path + part, each, seen)
