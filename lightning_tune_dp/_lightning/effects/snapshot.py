"""The state of the user's objects at one moment: what has changed since, and the way back."""

import copy
import operator
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_tune_dp._lightning.effects.inventory import ATOMS, Inventory, Path, attributes_of
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.transport.digests import digest

_LARGEST_COPY = 2**26
"""Bytes. Of a larger array only a mark is kept, which shows a change but cannot undo it."""
ABSENT = object()
Change = tuple[Any, Any]
"""The old value and the new one."""


class Snapshot:
    """Parameters and the states of metric objects are not part of it."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.contents = {path: content_of(container) for path, container in inventory.containers.items()}
        self._attributes = {path: attributes_of(obj) for path, obj in inventory.objects.items()}
        self._generators = {path: randomness.state_of(each) for path, each in inventory.generators.items()}
        self._tables = {path: _mark_of_table(table) for path, table in inventory.tables.items()}
        self._copies: dict[Path, Any] = {}
        self._marks: dict[Path, Any] = {}
        for path, array in inventory.arrays.items():
            if can_be_copied(array):
                self._copies[path] = array.detach().clone() if isinstance(array, torch.Tensor) else array.copy()
            else:
                self._marks[path] = mark_of(array)

    def changes(self) -> dict[Path, Change]:
        """Other than entries that were added at the end of a container."""
        return dict(self._changes())

    def _changes(self) -> Iterator[tuple[Path, Change]]:
        inventory = self.inventory
        for path, before in self._attributes.items():
            obj, now = inventory.objects[path], attributes_of(inventory.objects[path])
            for name in {**before, **now}:
                old = before[name] if name in before else getattr(type(obj), name, ABSENT)
                if not _same(old, new := now.get(name, ABSENT)):
                    yield (*path, f".{name}"), (old, new)
        for path, content in self.contents.items():
            if not starts_with(container := inventory.containers[path], content):
                yield path, (content, container)
        for path, saved in self._copies.items():
            if not _equal_arrays(saved, inventory.arrays[path]):
                yield path, (saved, inventory.arrays[path])
        for path in self.beyond_restoring():
            yield path, (ABSENT, {**inventory.arrays, **inventory.tables}[path])
        for path, state in self._generators.items():
            if digest(state) != digest(now := randomness.state_of(inventory.generators[path])):
                yield path, (state, now)

    def beyond_restoring(self) -> list[Path]:
        """What has changed, and was a table or too large to keep a copy of."""
        arrays = [path for path, mark in self._marks.items() if mark_of(self.inventory.arrays[path]) != mark]
        return arrays + [
            path for path, mark in self._tables.items() if _mark_of_table(self.inventory.tables[path]) != mark
        ]

    def restore(self) -> None:
        inventory = self.inventory
        for path, before in self._attributes.items():
            obj, now = inventory.objects[path], attributes_of(inventory.objects[path])
            for name in now.keys() - before.keys():
                delattr(obj, name)
            for name, value in before.items():
                if now.get(name, ABSENT) is not value:
                    setattr(obj, name, value)
        for path, content in self.contents.items():
            if not holds(container := inventory.containers[path], content):
                fill(container, content)
        for path, saved in self._copies.items():
            put_back(inventory.arrays[path], saved)
        for path, state in self._generators.items():
            randomness.set_state(inventory.generators[path], state)


def can_be_copied(array: Any) -> bool:
    return _is_plain(array) and array.nbytes <= _LARGEST_COPY


def put_back(array: Any, saved: Any) -> None:
    if _equal_arrays(saved, array):
        return
    if isinstance(array, torch.Tensor):
        array.data.resize_as_(saved).copy_(saved)
    else:
        array[...] = saved


def content_of(container: Any) -> Any:
    return (
        dict(container)
        if isinstance(container, dict)
        else copy.copy(container)
        if isinstance(container, set)
        else list(container)
    )


def fill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in content.items():  # a Counter's `update` would add
            container[key] = value
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)


def starts_with(container: Any, content: Any) -> bool:
    if isinstance(container, set):
        return bool(content <= container)
    if len(container) < len(content):
        return False
    sides = [(container, content)] + ([(container.values(), content.values())] if isinstance(container, dict) else [])
    return all(all(map(operator.is_, *side)) or all(map(_same, *side)) for side in sides)


def holds(container: Any, content: Any) -> bool:
    return len(container) == len(content) and starts_with(container, content)


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, ATOMS):
        return bool(old == new)
    return isinstance(old, torch.Tensor | np.ndarray) and _is_plain(old) and _is_plain(new) and _equal_arrays(old, new)


def _is_plain(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not isinstance(array, np.memmap) and not array.dtype.hasobject
    return type(array) is torch.Tensor and array.layout == torch.strided and not (array.is_meta or array.is_nested)


def _equal_arrays(one: Any, other: Any) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if isinstance(one, np.ndarray):
        return bool(one.tobytes() == other.tobytes())
    return one.device == other.device and (torch.equal(one, other) or digest(one) == digest(other))  # NaN


def _mark_of_table(table: Any) -> Any:
    return table.shape, digest(table.to_numpy()) if 8 * table.shape[0] * table.shape[1] <= _LARGEST_COPY else None


def mark_of(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        with suppress(RuntimeError, ValueError):  # one from inference mode has no version, nor can it change here
            return None if nn.parameter.is_lazy(array) else torch_internals.version_of(array)
    elif _is_plain(array):
        return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
    return None
