"""One call of `self.log` for the batch, from those that its pieces have made."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch

_OTHER_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


class Held(NamedTuple):
    """A call that has not reached Lightning."""

    record: Callable[..., None]
    hook: str
    name: str
    value: Any
    options: dict[str, Any]
    reduction: str
    number: torch.Tensor | None
    """The value, or what a metric object's `forward` has last returned."""


class Logged(NamedTuple):
    """By one piece."""

    samples: int
    loss: Any
    coefficient: float
    """Of its loss in the rank's."""
    calls: list[Held]
    rows: int
    """What Lightning would take for the piece's `batch_size`."""
    weight: float | None
    """By `loss_weight`."""


def log_once(pieces: Sequence[Logged], loss_factor: float) -> None:
    """`loss_factor` makes this rank's loss one that can be pooled by samples."""
    for pairs in _same_calls(pieces):
        call = pairs[-1][0]
        sizes = [piece.rows if (told := each.options["batch_size"]) is None else told for each, piece in pairs]
        value, step_value = _merged(pairs, sizes, loss_factor) if call.number is not None else (None, None)
        call.record(
            value if isinstance(call.value, torch.Tensor) else call.value,
            call.options | {"batch_size": sum(sizes)},
            step_value,
            [(size, piece.samples) for size, (_, piece) in zip(sizes, pairs, strict=True)],
        )


def _same_calls(pieces: Sequence[Logged]) -> Iterator[list[tuple[Held, Logged]]]:
    found: dict[object, list[tuple[Held, Logged]]] = {}
    for piece in pieces:
        repeats: Counter[object] = Counter()
        for call in piece.calls:
            repeats[call.hook, call.name] += 1
            found.setdefault((call.hook, call.name, repeats[call.hook, call.name]), []).append((call, piece))
    return iter(found.values())


def _merged(pairs: list[tuple[Held, Logged]], sizes: list[int], loss_factor: float) -> tuple[Any, Any]:
    """The value for the epoch, and that for the step."""
    call, values = pairs[-1][0], [each.number for each, _ in pairs if each.number is not None]
    if len(values) < len(pairs):
        return values[-1], values[-1]
    if call.reduction != "mean":
        total = reduce(_OTHER_REDUCTIONS[call.reduction], values)
        return total, total
    are_told = call.options["batch_size"] is not None
    weights = sizes if are_told and len(set(sizes)) > 1 else [piece.samples for _, piece in pairs]
    mean = _combined(values, [weight / sum(weights) for weight in weights])
    if pairs[0][1].weight is None or not isinstance(call.value, torch.Tensor):
        return mean, mean
    as_a_loss = _combined(values, [piece.coefficient for _, piece in pairs])
    if are_told and all(each.options["batch_size"] == piece.weight for each, piece in pairs):
        return as_a_loss, as_a_loss * loss_factor
    if "loss" in call.name.lower():
        return as_a_loss * loss_factor, as_a_loss * loss_factor
    losses = [(value, piece.loss) for value, (_, piece) in zip(values, pairs, strict=True)]
    if any(loss is None for _, loss in losses):
        return mean, mean
    is_the_loss = torch.stack([((one == loss) | (one.isnan() & loss.isnan())).all() for one, loss in losses]).all()
    chosen = torch.where(is_the_loss, as_a_loss * loss_factor, mean)
    return chosen, chosen


def _combined(values: list[Any], factors: Sequence[Any]) -> torch.Tensor:
    """A value with no weight may be NaN, as the mean of nothing."""
    first = values[0]
    if list(factors) == [1]:
        return first  # type: ignore[no-any-return]
    terms = (value.double() * factor for value, factor in zip(values, factors, strict=True) if factor)
    total = sum(terms, first.new_zeros((), dtype=torch.float64))
    return total if first.dtype == torch.float64 else total.to(torch.get_default_dtype())  # type: ignore[no-any-return]
