"""Turning what each rank appended for its slice of a training batch into what one device appends for the batch."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_tune_dp._lightning.state.growth import in_order
from lightning_tune_dp._ranks.transport.digests import digest


class Slice(NamedTuple):
    """One rank's part in one training step."""

    samples: int
    loss: Any


_Cell = list[tuple[Any, Slice]]
"""The values that the ranks appended at the same point of one step."""


class _UnknownError(Exception):
    """The values may be sums, means or anything else."""


def fuse(by_step: dict[int, dict[int, list[Any]]], slices: Mapping[int, Mapping[int, Slice]]) -> tuple[list[Any], bool]:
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
    columns: dict[int, dict[int, _Cell]] = {}
    for step, part in by_step.items():
        for rank, items in part.items():
            for index, item in enumerate(items):
                columns.setdefault(index, {}).setdefault(step, []).append((item, slices[rank][step]))
    try:
        fused = [dict(zip(column, _fuse(list(column.values())), strict=True)) for column in columns.values()]
    except _UnknownError:
        return in_order(by_step), False
    return [column[step] for step in by_step for column in fused if step in column], True


def _fuse(cells: Sequence[_Cell]) -> list[Any]:
    """A rule counts only if it holds in every step, so that no coincidence decides."""
    pairs = [pair for cell in cells for pair in cell]
    values = [[value for value, _ in cell] for cell in cells]
    first = pairs[0][0]
    if all(len(cell) == 1 for cell in cells):
        return [each[0] for each in values]
    if all(_is_number(value) and value == part.samples for value, part in pairs):
        return [sum(each[1:], each[0]) for each in values]
    if all(_is_the_loss(value, part) for value, part in pairs):
        return [_mean(cell) for cell in cells]
    alike = all(len(set(map(digest, each))) == 1 for each in values)
    if all(_has_rows(value, part.samples) for value, part in pairs) and not (alike and _has_fractions(first)):
        return list(map(_concatenate, values))
    if alike:
        return [each[0] for each in values]
    if isinstance(first, dict | tuple | list) and all(_fields(value) == _fields(first) for value, _ in pairs):
        keys = _fields(first)[1]
        fields = [_fuse([[(value[key], part) for value, part in cell] for cell in cells]) for key in keys]
        return [_like(first, keys, parts) for parts in zip(*fields, strict=True)]
    raise _UnknownError


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0)


def _is_the_loss(value: Any, part: Slice) -> bool:
    if not _is_number(value) or (loss := part.loss) is None:
        return False
    one, other = (each.item() if isinstance(each, torch.Tensor) else float(each) for each in (value, loss))
    return bool(one == other or (one != one and other != other))


def _mean(cell: _Cell) -> Any:
    total = sum(part.samples for _, part in cell)
    terms = [value * (part.samples / total) for value, part in cell]
    return sum(terms[1:], terms[0])


def _has_rows(value: Any, samples: int) -> bool:
    if isinstance(value, list):
        return len(value) == samples and all(isinstance(item, Real | str | list) for item in value)
    return isinstance(value, torch.Tensor | np.ndarray) and value.shape[:1] == (samples,)


def _has_fractions(value: Any) -> bool:
    """Slices of labels can be equal by chance. Equal fractions are something else, such as a copy of a weight."""
    return not isinstance(value, list) and "float" in str(value.dtype) and bool((value % 1 != 0).any())


def _concatenate(parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    if len({part.shape[1:] for part in parts}) > 1:
        raise _UnknownError
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)


def _fields(value: Any) -> tuple[type, list[Any]]:
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, tuple | list) else ()
    return type(value), list(keys)


def _like(model: Any, keys: list[Any], parts: Sequence[Any]) -> Any:
    if isinstance(model, dict):
        return dict(zip(keys, parts, strict=True))
    return type(model)(*parts) if hasattr(model, "_fields") else type(model)(parts)
