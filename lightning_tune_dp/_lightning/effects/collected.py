"""Makes what a run of steps has left on the model and the callbacks the same as on one device.

Entries added to containers are put in one device's order, and metric objects are added up. Any other change cannot be
merged, since nobody can tell a sum from a maximum from a last value. Those are only found, and named.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from lightning_tune_dp._lightning.effects import growth, joining
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.effects.inventory import Path, names_in
from lightning_tune_dp._lightning.effects.metric_objects import MetricObjects, Share
from lightning_tune_dp._lightning.effects.snapshot import Snapshot
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest


@dataclass(frozen=True)
class _Report:
    """What the steps have changed on one rank."""

    added: dict[Path, bytes]
    """Each a packed `growth.Added`."""
    changed: dict[Path, bytes]
    """A digest of the new value."""
    counting_samples: set[Path]
    metrics: dict[Path, Share]
    slices: dict[int, joining.Origin]


class Collected:
    """One run of steps: those of an epoch between two validations, or those of one loader in evaluation."""

    def __init__(
        self, stage: str, hooks: Hooks, metrics: MetricObjects, channel: Channel, *, can_be_redone: bool = False
    ) -> None:
        inventory = hooks.inventory(stage)
        self.before = Snapshot(inventory)
        self.merged: list[growth.Merged] = []
        self.samples = 0
        self._in_training = stage == "train"
        self._code = hooks.in_steps(stage)
        # Lightning's collectives are also right on what an undivided run leaves, and torch's are not.
        later = [code for _, _, code in hooks.between_steps]
        self._gathering = [code for code in later if (code.is_written_for_ddp if can_be_redone else code.gathers)]
        self._metrics, self._channel = metrics, channel
        self._journal = growth.Journal(self.before)
        self._slices: dict[int, joining.Origin] = {}
        self._batches = 0
        self._reports: list[_Report] = []
        self._parts: dict[Path, dict[int, growth.Added]] = {}
        self._unmerged: set[Path] = set()
        metrics.divide(inventory.metrics, inventory.collections, in_training=self._in_training)

    def end_batch(
        self, position: int, samples: int, loss: torch.Tensor | None = None, coefficient: float | None = None
    ) -> None:
        self.samples += samples
        self._batches += 1
        self._metrics.end_batch(position)
        if self._batches == 1 and samples > 1 and loss is not None:
            self._metrics.look_for(loss)
        has_grown = self._journal.note(position)
        if self._in_training:
            self._slices[position] = joining.Origin(samples, loss if has_grown else None, coefficient)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """For a batch that is not this rank's own. What it collects is taken out again."""
        with self._metrics.not_counting():
            yield
        self._journal.undo()

    def compare(self) -> list[Path]:
        """Every rank calls this. Returns what the steps have changed and cannot be merged."""
        own_added = self._journal.added()
        own = self._report(own_added)
        self._reports = self._channel.gather(own, "comparing what the steps have changed")
        changed = {path for report in self._reports for path in report.changed}
        self._parts = {}
        for path in dict.fromkeys(path for report in self._reports for path in report.added if path not in changed):
            parts: dict[int, Any] = {
                rank: own_added[path] if report is own else self._channel.unpack(report.added[path])
                for rank, report in enumerate(self._reports)
                if path in report.added
            }
            if not self._in_training and self._code.is_written_for_ddp and self._are_gathered_already(parts):
                continue
            if growth.can_merge(parts, in_training=self._in_training):
                self._parts[path] = parts
            else:
                changed.add(path)
        if self._in_training or self._code.is_written_for_ddp:  # all ranks ran every step, so they may have done alike
            changed = {path for path in changed if not self._changed_alike(path)}
        changed |= {path for path in self._parts if names_in(path[-1:]) & self._code.measured}
        self._unmerged = changed | self._metrics.inexact([report.metrics for report in self._reports])
        return sorted(path for path in self._unmerged if not self._is_gathered_by_hand(path))

    @property
    def is_gathered_by_hand(self) -> bool:
        """After `compare`: whether the user's code counts on each rank holding a part."""
        return self._code.is_written_for_ddp or any(map(self._is_gathered_by_hand, [*self._unmerged, *self._parts]))

    @property
    def unmerged_names(self) -> set[str]:
        return {name for path in self._unmerged for name in names_in(path)}

    def merge(self) -> list[Path]:
        """After `compare`. Returns the lists that have an entry for each slice where one device has one for all."""
        by_slice: set[Path] = set()
        for path, parts in self._parts.items():
            if path in self.before.contents:  # a global of a warm rank may have another shape than rank 0's
                fuse = partial(self._fuse, path, by_slice) if self._in_training else growth.in_order
                container, before = self.before.inventory.containers[path], self.before.contents[path]
                self.merged += growth.merge(container, before, parts, self._channel.rank, fuse)
        self._metrics.combine([report.metrics for report in self._reports])
        self._reports, self._parts = [], {}
        return sorted(path for path in by_slice if not self._is_gathered_by_hand(path))

    def _fuse(self, path: Path, by_slice: set[Path], by_step: dict[int, dict[int, list[Any]]]) -> list[Any]:
        items, exact = joining.fuse(by_step, {rank: report.slices for rank, report in enumerate(self._reports)})
        if not exact:
            by_slice.add(path)
        return items

    def _report(self, added: dict[Path, growth.Added | None]) -> _Report:
        changes = {path: change for path, change in self.before.changes().items() if not self._is_expected(path)}
        changed = {path: digest(new) for path, (_, new) in changes.items()}
        packed = {}
        for path in added:
            with suppress(Exception):  # what cannot be pickled cannot be merged
                if added[path] is not None and path not in changed:
                    packed[path] = self._channel.pack(added[path])
            if path not in packed:
                changed[path] = digest(self.before.inventory.containers[path])
        counting = {path for path, (old, new) in changes.items() if self._counts_samples(old, new)}
        return _Report(packed, changed, counting, self._metrics.own_shares(), self._slices)

    def _is_expected(self, path: Path) -> bool:
        """BatchNorm's statistics have their own warning."""
        return self._in_training and torch_internals.is_batch_norm(self.before.inventory.objects.get(path[:-1]))

    def _counts_samples(self, old: Any, new: Any) -> bool:
        """Ranks with equal slices agree on such a count, though each has seen only a part."""
        if isinstance(new, dict) and isinstance(old, dict):
            return any(self._counts_samples(old.get(key, 0), value) for key, value in new.items())
        old, new = (_as_number(value) for value in (old, new))
        return self.samples > self._batches and new > old and (new - old) % self.samples == 0

    def _changed_alike(self, path: Path) -> bool:
        digests = {report.changed.get(path) for report in self._reports}
        counts_samples = len(self._reports) > 1 and any(path in report.counting_samples for report in self._reports)
        return len(digests) == 1 and None not in digests and not counts_samples

    def _are_gathered_already(self, parts: dict[int, growth.Added]) -> bool:
        return len(parts) > 1 and len({digest(list(part.batches.values())) for part in parts.values()}) == 1

    def _is_gathered_by_hand(self, path: Path) -> bool:
        return any(names_in(path) & code.names for code in self._gathering)


def _as_number(value: Any) -> float:
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim <= 1 and len(value.reshape(-1)) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else 0.0
