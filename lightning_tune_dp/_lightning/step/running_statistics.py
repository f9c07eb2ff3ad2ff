"""Gives every rank the running statistics that BatchNorm would have after seeing all pieces of a step in order.

An update is linear: k of them turn r into a * r + c, with a = (1 - momentum) ** k. All ranks start from the same r and
have consecutive pieces, so their results can be chained. It takes one collective, and no read on the host.
"""

from typing import Any

import torch

from lightning_tune_dp._lightning.step.team import Team


class RunningStatistics:
    def __init__(self, layers: list[Any]) -> None:
        """Made before the pieces."""
        self._updated = [each for each in layers if each.training and each.track_running_stats]
        self._before = self._current() if self._updated else torch.empty(0)

    def _current(self) -> torch.Tensor:
        """All statistics, and then the counts."""
        statistics = [each for layer in self._updated for each in (layer.running_mean, layer.running_var)]
        counts = torch.stack([layer.num_batches_tracked for layer in self._updated])
        return torch.cat([torch.cat(statistics).double(), counts.double()])

    @torch.no_grad()
    def merge(self, team: Team) -> None:
        """Every rank calls this after the pieces."""
        if not (layers := self._updated):
            return
        own, before = self._current(), self._before
        self._lay_out(own.device)
        table = own.new_zeros(team.size, len(own))
        table[team.rank] = own
        (table,) = team.add_up([table])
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
        self._sizes = [size for size, _ in layout for _ in range(2)]
        self._owners = (
            torch.arange(len(layout))
            .repeat_interleave(torch.tensor([2 * size for size, _ in layout]))
            .to(device, non_blocking=True)
        )
        kept = torch.tensor([1 - (momentum or 0) for _, momentum in layout], dtype=torch.float64)
        self._kept = kept.to(device, non_blocking=True)[self._owners]
        self._is_cumulative = torch.tensor([momentum is None for _, momentum in layout]).to(device, non_blocking=True)[
            self._owners
        ]
