"""One value from the ranks' values: on the host, or for a step on cards there."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

Part = tuple[float, float]
"""One rank's value, and its weight. A weight of 0 means that the rank had no data for it."""


def pool(parts: Sequence[Part], reduction: str) -> float:
    counted = [part for part in parts if part[1]] or parts[:1]
    values = [value for value, _ in counted]
    if reduction == "sum":
        return sum(values)
    if any(map(math.isnan, values)):
        return math.nan
    if reduction != "mean" or len(set(values)) == 1:
        return max(values) if reduction == "max" else min(values)
    return sum(value * weight for value, weight in counted) / sum(weight for _, weight in counted)


def as_numbers(values: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """With one read."""
    flat = [value.detach().reshape(1).double() for value in values.values()]
    return dict(zip(values, torch.cat(flat).tolist(), strict=True)) if flat else {}


class HostPool:
    """`pool` for many values at once, from each rank's numbers and weight."""

    def __init__(self, keys: Sequence[str], everyone: Sequence[tuple[Mapping[str, float], float]]) -> None:
        self._parts = [[(numbers[key], weight) for numbers, weight in everyone if key in numbers] for key in keys]

    def results(self, reductions: Sequence[str]) -> list[torch.Tensor]:
        pooled = [pool(parts, how) if parts else math.nan for parts, how in zip(self._parts, reductions, strict=True)]
        return list(torch.tensor(pooled, dtype=torch.float64).unbind())


class DevicePool:
    """The same on cards. The values travel beside the gradients, and the host never reads them."""

    def __init__(self, values: Sequence[torch.Tensor | None], weight: float, device: torch.device) -> None:
        """Every rank calls this, with None for the values that it lacks."""
        count = len(values)
        self._table = torch.zeros(dist.get_world_size(), 2, count, dtype=torch.float64, device=device)
        own_values, own_weights = self._table[dist.get_rank()]
        own_weights.fill_(weight)
        for index, value in enumerate(values):
            if value is None:
                own_weights[index].zero_()
            else:
                own_values[index].copy_(value.detach().reshape(()), non_blocking=True)
        self._work = dist.all_reduce(self._table, async_op=True)

    def results(self, reductions: Sequence[str]) -> list[torch.Tensor]:
        assert self._work is not None
        self._work.wait()
        values, weights = self._table.unbind(1)
        lacking = weights == 0
        most, least = values.masked_fill(lacking, -math.inf).amax(0), values.masked_fill(lacking, math.inf).amin(0)
        mean = torch.where(most == least, most, (values * weights).sum(0) / weights.sum(0))
        pooled = {"mean": mean, "max": most, "min": least} | ({"sum": values.sum(0)} if "sum" in reductions else {})
        return [pooled[reduction][index] for index, reduction in enumerate(reductions)]
