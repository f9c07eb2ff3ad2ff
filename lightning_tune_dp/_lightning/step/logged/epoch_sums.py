"""The arithmetic of one logged value over an epoch, which other ranks or other processes may have begun.

Its sums are plain tuples, since checkpoints hold them: the value, its weight, and the first three of `EqualSteps`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_tune_dp._lightning.internals import results as lightning_results
from lightning_tune_dp._lightning.internals.results import Entry
from lightning_tune_dp._lightning.step.logged.pooling import Part

_COMBINE = {"max": torch.maximum, "min": torch.minimum}


@dataclass
class EqualSteps:
    """A mean in which all steps weigh the same, as they do when `batch_size` is a constant of the user's."""

    total: Any = 0.0
    shares: float = 0.0
    sizes: set[tuple[int, int, int]] = field(default_factory=set)
    """Each `batch_size` that was logged, with the samples that the slice or the piece really had, and the batch's."""
    before: tuple[Any, Any] = (0.0, 0.0)
    """The weighted sum and the weight of the epoch's earlier steps, as one device has counted them."""

    def part(self, batch_size: int) -> Part:
        shares = self.shares + float(self.before[1]) / batch_size
        return (float(self.total) + float(self.before[0]) / batch_size) / shares, shares


def sums_of(entry: Entry, reduction: str, mean: EqualSteps) -> list[Any]:
    weight = entry.cumulated_batch_size.item() if reduction == "mean" else 0
    earlier, earlier_weight = map(float, mean.before)
    since = entry.value.item() - earlier, weight - earlier_weight
    sums: list[Any] = [(earlier, earlier_weight, 0.0, 0.0, [])] if earlier_weight else []
    return [*sums, (*since, float(mean.total), mean.shares, sorted(mean.sizes))]


def add_sums(entry: Entry, reduction: str, sums: Sequence[Any]) -> EqualSteps:
    """The result matters only for a mean."""
    mean = EqualSteps()
    for value, weight, total, shares, sizes in sums:
        entry.value = _COMBINE.get(reduction, torch.add)(entry.value, entry.value.new_full((), value))
        if reduction == "mean":
            entry.cumulated_batch_size = entry.cumulated_batch_size + weight
            before = mean.before if shares else (mean.before[0] + value, mean.before[1] + weight)
            mean = EqualSteps(mean.total + total, mean.shares + shares, mean.sizes.union(sizes), before)
    return mean


def set_as_on_one_device(entry: Entry, reduction: str, parts: Sequence[Any]) -> None:
    """`parts` are those of `sums_of`."""
    if batch_size := constant_in({size for *_, sizes in parts for size in sizes}):
        parts = [(each[2] * batch_size, each[3] * batch_size) if each[3] else each for each in parts]
    combine: Any = {"max": max, "min": min}.get(reduction, sum)
    entry.value = entry.value.new_full((), combine(each[0] for each in parts))
    if reduction == "mean":
        entry.cumulated_batch_size = entry.cumulated_batch_size.new_full((), round(sum(each[1] for each in parts)))
    lightning_results.set_epoch_value(entry, None)


def constant_in(sizes: set[tuple[int, int, int]]) -> int | None:
    """The logged `batch_size`, if it never changed and does not simply go with the samples, as tokens do."""
    if len({logged for logged, _, _ in sizes}) != 1:
        return None
    logged, real, _ = next(iter(sizes))
    goes_with_them = len({each for _, each, _ in sizes}) == 1 and logged % real == 0
    return logged if not goes_with_them or real != logged == max(batch for _, _, batch in sizes) else None
