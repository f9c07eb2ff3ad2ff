"""One value from the ranks' values: on the host for an epoch, and on the device for a step."""

import math
from collections.abc import Sequence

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


class DevicePool:
    """`pool` for many values at once. They travel beside the gradients, and the host never reads them."""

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
