"""Gives every rank the running statistics that BatchNorm would have after seeing all pieces of a step in order.

An update is linear: k of them turn r into a * r + c, with a = (1 - momentum) ** k. All ranks start from the same r and
have consecutive pieces, so their results can be chained. It takes one collective, and no read on the host.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightning_tune_dp._ranks.internals import torch_internals


class RunningStatistics:
    def __init__(self, module: nn.Module) -> None:
        layers: list[Any] = list(filter(torch_internals.is_batch_norm, module.modules()))
        self._layers = [each for each in layers if not isinstance(each, nn.SyncBatchNorm) and each.track_running_stats]
        self._updated: list[Any] = []
        self._before = torch.empty(0)
        self._layout: object = None

    def _current(self) -> torch.Tensor:
        """All statistics, and then the counts."""
        statistics = [each for layer in self._updated for each in (layer.running_mean, layer.running_var)]
        counts = torch.stack([layer.num_batches_tracked for layer in self._updated])
        return torch.cat([torch.cat(statistics).double(), counts.double()])

    def note(self) -> None:
        """Before the pieces. A lazy layer has no statistics yet, and so starts from their defaults."""
        self._updated = [layer for layer in self._layers if layer.training]
        is_lazy = any(nn.parameter.is_lazy(layer.running_mean) for layer in self._updated)
        self._before = self._current() if self._updated and not is_lazy else torch.empty(0)

    @torch.no_grad()
    def merge(self, *, counts: bool) -> None:
        """Every rank calls this after the pieces. A stand-in does not count."""
        self._updated = [layer for layer in self._updated if not nn.parameter.is_lazy(layer.running_mean)]
        if not (layers := self._updated):
            return
        own = self._current()
        self._lay_out(own.device)
        before = self._before if len(self._before) else self._defaults
        table = own.new_zeros(dist.get_world_size(), len(own))
        table[dist.get_rank()] = own if counts else before
        dist.all_reduce(table)
        start, start_counts = before[: -len(layers)], before[-len(layers) :]
        earlier = start_counts[self._owners]
        chained, total, seen = start, earlier * start, earlier
        for row in table:
            theirs, updates = row[: -len(layers)], row[-len(layers) :][self._owners] - earlier
            chained = theirs + self._kept**updates * (chained - start)
            total, seen = total + (earlier + updates) * theirs - earlier * start, seen + updates
        merged = torch.where(self._is_cumulative & (seen > 0), total / seen, chained).split(self._sizes)
        new_counts = start_counts + (table[:, -len(layers) :] - start_counts).sum(0)
        for layer, mean, variance, count in zip(layers, merged[::2], merged[1::2], new_counts, strict=True):
            layer.running_mean.data.copy_(mean)
            layer.running_var.data.copy_(variance)
            layer.num_batches_tracked.data.copy_(count)

    def _lay_out(self, device: torch.device) -> None:
        """For each number in the statistics: its layer, and that one's settings."""
        layout = [(len(layer.running_mean), layer.momentum) for layer in self._updated]
        if layout == self._layout:
            return
        self._layout, self._sizes = layout, [size for size, _ in layout for _ in range(2)]
        self._owners = (
            torch.arange(len(layout)).repeat_interleave(torch.tensor([2 * size for size, _ in layout])).to(device)
        )
        kept = torch.tensor([1 - (momentum or 0) for _, momentum in layout], dtype=torch.float64, device=device)
        self._kept = kept[self._owners]
        self._is_cumulative = torch.tensor([momentum is None for _, momentum in layout], device=device)[self._owners]
        defaults = [torch.full((size,), float(index % 2)) for index, size in enumerate(self._sizes)]
        self._defaults = torch.cat([*defaults, torch.zeros(len(layout))]).to(device, torch.float64)
