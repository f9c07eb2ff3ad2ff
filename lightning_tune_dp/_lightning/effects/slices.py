"""Turning what was made for each rank's own samples into what one device makes for all of them."""

import copy
import math
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_tune_dp._ranks.transport.digests import digest

_ARRAYS = (torch.Tensor, np.ndarray)


class Origin(NamedTuple):
    """A slice."""

    samples: int
    loss: Any
    coefficient: float
    """Of its loss in the whole."""


Cell = list[tuple[Any, Origin]]
"""The values that the ranks appended at the same point of one step."""


class _UnknownError(Exception):
    """The values may be sums, means or anything else."""


def in_order(by_step: dict[int, dict[int, list[Any]]]) -> list[Any]:
    return [item for by_rank in by_step.values() for items in by_rank.values() for item in items]


def fuse(
    by_step: dict[int, dict[int, list[Any]]], slices: Mapping[int, Mapping[int, Origin]]
) -> tuple[list[Any], bool]:
    """The items, and whether they are one device's. If not, they are those of every slice, in order.

    `slices` holds, for each rank, the steps in which it had samples.
    """
    counts = [
        (len(items), slices[rank][step].samples) for step, part in by_step.items() for rank, items in part.items()
    ]
    from_some_samples = any(
        len(set(map(len, part.values()))) > 1 or len(part) < sum(step in theirs for theirs in slices.values())
        for step, part in by_step.items()
    )
    for_each_sample = all(count % samples == 0 for count, samples in counts)
    for_each_sample &= not all(
        any(_is_the_loss(item, slices[rank][step]) for item in items)
        for step, part in by_step.items()
        for rank, items in part.items()
    )
    if from_some_samples or (for_each_sample and any(samples > 1 for _, samples in counts)):
        return in_order(by_step), True
    columns: dict[int, dict[int, Cell]] = {}
    for step, part in by_step.items():
        for rank, items in part.items():
            for index, item in enumerate(items):
                columns.setdefault(index, {}).setdefault(step, []).append((item, slices[rank][step]))
    try:
        fused = [dict(zip(column, _fuse(list(column.values())), strict=True)) for column in columns.values()]
    except _UnknownError:
        return in_order(by_step), False
    return [column[step] for step in by_step for column in fused if step in column], True


def _fuse(cells: Sequence[Cell]) -> list[Any]:
    """A rule counts only if it holds in every step, so that no coincidence decides."""
    pairs = [pair for cell in cells for pair in cell]
    values = [[value for value, _ in cell] for cell in cells]
    first = pairs[0][0]
    if all(len(cell) == 1 for cell in cells):
        return [each[0] for each in values]
    if all(_is_number(value) and value == part.samples for value, part in pairs):
        return [sum(each[1:], each[0]) for each in values]
    if all(_is_the_loss(value, part) for value, part in pairs):
        return list(map(_mean, cells))
    alike = all(len(set(map(digest, each))) == 1 for each in values)
    if all(_has_rows(value, part.samples) for value, part in pairs) and not (alike and _has_fractions(first)):
        return list(map(_concatenate, values))
    if _keys(first) and all(_keys(value) == _keys(first) and type(value) is type(first) for value, _ in pairs):
        columns = [[[(_field(value, key), part) for value, part in cell] for cell in cells] for key in _keys(first)]
        fused = [_fuse(column) for column in columns]
        return [_like(each[0], parts) for each, parts in zip(values, zip(*fused, strict=True), strict=True)]
    if alike:
        return [each[0] for each in values]
    raise _UnknownError


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0)


def _is_the_loss(value: Any, part: Origin) -> bool:
    return part.loss is not None and _is_number(value) and _are_close(value, part.loss)


def _are_close(*pair: Any) -> bool:
    one, other = (each.item() if isinstance(each, torch.Tensor) else float(each) for each in pair)
    return math.isclose(one, other, rel_tol=1e-6) or (one != one and other != other)


def _mean(cell: Cell) -> Any:
    terms = [value * part.coefficient for value, part in cell if part.coefficient] or [cell[0][0]]
    return sum(terms[1:], terms[0])


def _has_rows(value: Any, samples: int) -> bool:
    """A list of arrays may as well be the fields of a batch, which then have a row for each sample themselves."""
    if not isinstance(value, list | tuple):
        return isinstance(value, _ARRAYS) and value.shape[:1] == (samples,)
    if len(value) != samples or hasattr(value, "_fields") or len(set(map(type, value))) > 1:
        return False
    is_plain = all(isinstance(item, Real | str) for item in value)
    return (is_plain and (isinstance(value, list) or isinstance(value[0], str))) or not (
        is_plain or any(_holds_rows(item, samples) for item in value)
    )


def _holds_rows(value: Any, samples: int) -> bool:
    if isinstance(value, _ARRAYS):
        return value.shape[:1] == (samples,)
    return any(_holds_rows(_field(value, key), samples) for key in _keys(value))


def _has_fractions(value: Any) -> bool:
    """Slices of labels can be equal by chance. Fractions that are equal in every step are, say, a copy of a weight."""
    is_float = isinstance(value, _ARRAYS) and "float" in str(value.dtype)
    return is_float and bool((value % 1 != 0).any())


def _concatenate(parts: list[Any]) -> Any:
    if isinstance(parts[0], list | tuple):
        return type(parts[0])(item for part in parts for item in part)
    if len({part.shape[1:] for part in parts}) > 1:
        raise _UnknownError
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)


def _keys(value: Any) -> list[Any]:
    if isinstance(value, MutableMapping):
        return list(value)
    if isinstance(value, tuple | list):
        return list(range(len(value)))
    return [each.name for each in fields(value)] if is_dataclass(value) and not isinstance(value, type) else []


def _field(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, MutableMapping | tuple | list) else getattr(value, key)


def _like(model: Any, parts: Sequence[Any]) -> Any:
    if isinstance(model, tuple | list):
        return type(model)(*parts) if hasattr(model, "_fields") else type(model)(parts)
    made = copy.copy(model)
    for key, part in zip(_keys(model), parts, strict=True):
        if isinstance(model, MutableMapping):
            made[key] = part
        else:
            object.__setattr__(made, key, part)
    return made
