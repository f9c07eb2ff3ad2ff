"""The user's objects as they are before a step, cheaply enough to be noted in every step."""

from collections import deque
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from lightning_tune_dp._lightning.effects import snapshot
from lightning_tune_dp._lightning.effects.inventory import CONTAINERS, Inventory, can_hold_state, name_of
from lightning_tune_dp._ranks.internals import torch_internals

_ARRAYS = (torch.Tensor, np.ndarray)
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {torch_internals.BUFFERS}
_MOST_LOOKED_INTO = 256
_LONGEST_COPY = 2**14
"""A longer list can only be cut back to its length."""
_ALWAYS_COPIED = 2**16
"""Bytes. A larger tensor is copied again only when it has changed."""


class Seen(NamedTuple):
    """A list or a deque at one moment."""

    name: str
    items: Any
    length: int
    last: Any


class Holders:
    """The objects of an inventory that can hold state. What they hold is looked up anew each time."""

    def __init__(self, inventory: Inventory, names_in_code: Set[str]) -> None:
        self.generators = list(inventory.generators.values())
        self.objects = {name_of(path): obj for path, obj in inventory.objects.items() if can_hold_state(obj)}
        roots = (*inventory.containers.items(), *inventory.arrays.items())
        self._roots = {path[0]: value for path, value in roots if len(path) == 1}
        self._names = names_in_code
        self._copies: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def contents(self, *, of_metrics: bool = True) -> Iterator[tuple[str, Any]]:
        """Containers and arrays."""
        waiting, seen = deque(self._roots.items()), set()
        for owner, obj in self.objects.items():
            for name in vars(obj).keys() - _OF_EVERY_MODULE if of_metrics or not isinstance(obj, Metric) else ():
                value = vars(obj)[name]
                if isinstance(value, (*CONTAINERS, torch.Tensor)) or name in self._names:
                    waiting.append((f"{owner}.{name}", value))
        while waiting:
            name, value = waiting.popleft()
            if id(value) in seen or not isinstance(value, (*CONTAINERS, *_ARRAYS)):
                continue
            seen.add(id(value))
            yield name, value
            if isinstance(value, dict) and len(value) <= _MOST_LOOKED_INTO:
                waiting += ((f"{name}[{key!r}]", each) for key, each in value.items())
            elif isinstance(value, list) and 0 < len(value) <= _MOST_LOOKED_INTO and isinstance(value[0], list):
                waiting += ((f"{name}[{index}]", each) for index, each in enumerate(value))

    def lists(self) -> dict[int, Seen]:
        found = ((name, each) for name, each in self.contents(of_metrics=False) if isinstance(each, list | deque))
        return {id(each): Seen(name, each, len(each), each[-1] if each else None) for name, each in found}

    def copy_of(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array.copy()
        if array.nbytes <= _ALWAYS_COPIED or array.is_inference():
            return array.detach().clone()
        version = torch_internals.version_of(array)
        original, copied_at, _ = self._copies.get(id(array), (None, None, None))
        if original is not array or copied_at != version:
            self._copies[id(array)] = array, version, array.detach().clone()
        return self._copies[id(array)][2]

    def keep_copies_of(self, arrays: Set[int]) -> None:
        self._copies = {key: entry for key, entry in self._copies.items() if key in arrays}


class Bookmark:
    """Metric objects are part of it, and parameters are not."""

    def __init__(self, holders: Holders) -> None:
        self._attributes = [(vars(obj), dict(vars(obj))) for obj in holders.objects.values()]
        self._contents: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[list[Any], int]] = []
        self._copies: list[tuple[Any, Any]] = []
        self._marks: list[tuple[str, Any, Any]] = []
        for name, value in holders.contents():
            if isinstance(value, list) and len(value) > _LONGEST_COPY:
                self._lengths.append((value, len(value)))
            elif not isinstance(value, _ARRAYS):
                self._contents.append((value, snapshot.content_of(value)))
            elif snapshot.can_be_copied(value):
                self._copies.append((value, holders.copy_of(value)))
            elif isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
                self._marks.append((name, value, snapshot.mark_of(value)))
        holders.keep_copies_of({id(array) for array, _ in self._copies})

    def beyond_restoring(self) -> list[str]:
        return [name for name, array, mark in self._marks if mark is not None and snapshot.mark_of(array) != mark]

    def restore(self) -> None:
        for attributes, before in self._attributes:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)
        for container, content in self._contents:
            if not snapshot.holds(container, content):
                snapshot.fill(container, content)
        for container, length in self._lengths:
            del container[length:]
        for array, saved in self._copies:
            snapshot.put_back(array, saved)
