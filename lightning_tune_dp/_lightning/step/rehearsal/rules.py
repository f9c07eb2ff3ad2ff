"""The rules by which a value of the whole batch follows from those of its parts, and which of them fit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch

from lightning_tune_dp._lightning.step.rehearsal import trees
from lightning_tune_dp._lightning.step.rehearsal.trees import Path
from lightning_tune_dp._ranks.transport.digests import digest

Rule = tuple[str, Any]
"""A mean names the path of its divisor, and rows name their axis."""
SAME: Rule = ("same", None)
SUM: Rule = ("sum", None)
MAX: Rule = ("max", None)
MIN: Rule = ("min", None)
FIRST: Rule = ("first", None)
MEAN, ROWS = "mean", "rows"
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
"""In float32, right rules have been seen off by up to 1e-5, and wrong ones by 2e-3 or more."""
_ARRAYS = (torch.Tensor, np.ndarray)


def tolerance_for(values: Iterable[Any]) -> float:
    kinds = {torch.float64, *(getattr(each, "dtype", None) for each in values)}
    return max(_TOLERANCES.get(torch.float32 if kind == np.float32 else kind, 0) for kind in kinds)  # type: ignore[arg-type]


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and not value.is_complex())


def is_a_number(value: Any) -> bool:
    return is_numeric(value) and getattr(value, "ndim", 0) == 0


def as_doubles(value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return torch.tensor(np.array(value, dtype=np.float64))
    return torch.view_as_real(value.detach()).double() if value.is_complex() else value.detach().double()


def largest_in(numbers: torch.Tensor) -> float:
    return float(numbers.nan_to_num(0, 0, 0).abs().max()) if numbers.numel() else 0.0


def _are_within(one: torch.Tensor, other: torch.Tensor, slack: float) -> bool:
    return one.shape == other.shape and torch.allclose(one, other.to(one.device), 0, slack, equal_nan=True)


def are_close(one: Any, other: Any, tolerance: float) -> bool:
    if all(is_numeric(each) or isinstance(each, torch.Tensor) for each in (one, other)):
        slack = max(tolerance, tolerance_for([one])) * largest_in(as_doubles(one)) if _has_fractions(one) else 0
        return _are_within(as_doubles(one), as_doubles(other), slack)
    ours, theirs = trees.children(one), trees.children(other)
    if one is other or ours is None or theirs is None:
        return one is other or (type(one) is type(other) and digest(one) == digest(other))
    if digest(one) == digest(other):
        return True
    return ours.keys() == theirs.keys() and all(are_close(ours[key], theirs[key], tolerance) for key in ours)


def _has_fractions(value: Any) -> bool:
    kind = str(getattr(value, "dtype", type(value).__name__))
    return "float" in kind or "complex" in kind


def fitting(
    whole: Any, parts: Sequence[Any], divisors: Mapping[Path, Sequence[float]], tolerance: float, path: Path = ()
) -> dict[Path, list[Rule]]:
    """For each value within `whole`, all the rules that give it from the `parts`."""
    if any(type(part) is not type(whole) and not (is_a_number(part) and is_a_number(whole)) for part in parts):
        return {path: []}
    is_a_run = type(whole) in (list, tuple) and len(whole) == sum(map(len, parts)) > 0
    if is_a_run and are_close(whole, join((ROWS, 0), parts), tolerance):
        return {path: [(ROWS, 0)]}
    if (inner := trees.children(whole)) is None or trees.is_too_deep(path):
        return {path: _fitting_a_leaf(whole, parts, divisors, tolerance)}
    others: list[Any] = list(map(trees.children, parts))
    if any(list(each) != list(inner) for each in others):
        return {path: []}
    found: dict[Path, list[Rule]] = {}
    for key, child in inner.items():
        found |= fitting(child, [each[key] for each in others], divisors, tolerance, trees.below(path, key))
    return found


def _fitting_a_leaf(
    whole: Any, parts: Sequence[Any], divisors: Mapping[Path, Sequence[float]], tolerance: float
) -> list[Rule]:
    if isinstance(whole, _ARRAYS) and any(getattr(part, "shape", ()) != whole.shape for part in parts):
        axes = [axis for axis in range(whole.ndim) if can_join((ROWS, axis), [whole, *parts])]
        return [(ROWS, axis) for axis in axes if are_close(whole, join((ROWS, axis), parts), tolerance)]
    if not is_numeric(whole) or "bool" in str(getattr(whole, "dtype", type(whole))):
        return [SAME] if all(are_close(whole, part, tolerance) for part in parts) else []
    wanted, numbers = as_doubles(whole), list(map(as_doubles, parts))
    slack = max(tolerance, tolerance_for([whole])) * max(map(largest_in, [wanted, *numbers])) * _has_fractions(whole)
    # Where the parts are nearly equal, a wrong rule is nearly right too. So it must explain their difference.
    slack = min(slack, max(slack / 30, largest_in(numbers[0] - numbers[-1]) / 1000))
    found = [SAME] if all(_are_within(wanted, each, slack) for each in numbers) else []
    for rule in (*((MEAN, path) for path in divisors if _has_fractions(whole)), SUM, MAX, MIN, FIRST):
        found += [rule] if _are_within(wanted, join(rule, numbers, divisors.get(rule[1], ())), slack) else []
    return found


def all_add(parts: Sequence[Any]) -> bool:
    """Whether there is an element in which none of them is zero."""
    return bool(torch.stack([as_doubles(part) != 0 for part in parts]).all(0).any())


def can_join(rule: Rule, parts: Sequence[Any]) -> bool:
    """By their shapes alone."""
    shapes = [tuple(getattr(part, "shape", ())) for part in parts]
    if rule[0] == ROWS:
        shapes = [(len(shape), *shape[: rule[1]], *shape[rule[1] + 1 :]) for shape in shapes]
    return len(set(shapes)) == 1


def join(rule: Rule, parts: Sequence[Any], weights: Sequence[Any] = ()) -> Any:
    """It reads no tensor's value. A part without weight may be NaN, as the mean of nothing."""
    (kind, axis), first = rule, parts[0]
    if rule in (SAME, FIRST):
        return first
    if kind == ROWS:
        if isinstance(first, _ARRAYS):
            return torch.cat(list(parts), axis) if isinstance(first, torch.Tensor) else np.concatenate(parts, axis)
        return type(first)(chain.from_iterable(parts))
    if isinstance(first, np.ndarray):
        return join(rule, [torch.tensor(part) for part in parts], weights).cpu().numpy()
    if device := next((each.device for each in (first, *weights[:1]) if isinstance(each, torch.Tensor)), None):
        return _join_tensors(kind, _stacked(parts, device), _stacked(weights, device) if weights else None)
    if kind == MEAN:
        terms = [part * weight for part, weight in zip(parts, weights, strict=True) if weight]
        return first if len(set(parts)) == 1 or not terms else sum(terms) / sum(weights)
    return math.nan if any(part != part for part in parts) else {"sum": sum, "max": max, "min": min}[kind](parts)  # type: ignore[operator]


def _stacked(values: Sequence[Any], device: torch.device) -> torch.Tensor:
    """`max(1, mask.sum())` is a number in one part, and a tensor on a card in another."""
    move = partial(torch.Tensor.to, device=device, non_blocking=device.type == "cuda")  # the host would read too early
    if not any(isinstance(each, torch.Tensor) for each in values):
        return move(torch.tensor(values, dtype=torch.float64))
    return torch.stack(
        [move(each) if isinstance(each, torch.Tensor) else _stacked([each], device)[0] for each in values]
    )


def _join_tensors(kind: str, parts: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    if weights is None:
        return parts.sum(0) if kind == "sum" else parts.amax(0) if kind == "max" else parts.amin(0)
    weights = weights.double().view(-1, *[1] * (parts.ndim - 1))
    return (parts * weights).masked_fill(weights == 0, 0).sum(0) / weights.sum()


def like(example: Any, value: Any) -> Any:
    """A joined value, with the type of one part's."""
    if isinstance(example, torch.Tensor):
        return value.to(example.dtype) if isinstance(value, torch.Tensor) else example.new_full((), value)
    if isinstance(example, np.ndarray) and is_numeric(example):
        return np.asarray(value, example.dtype)
    return type(example)(value) if isinstance(example, Real) else value  # type: ignore[call-arg]
