"""Makes what a run of steps has left on the user's objects the same as on one device.

What the steps have written to containers is done again in one device's order, and metric objects are added up. Other
changes are only found and named, since nobody can tell a sum from a maximum from a last value.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_tune_dp._lightning.effects import merging
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.effects.metric_objects import MetricObjects, Share
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.record import Change, Record
from lightning_tune_dp._lightning.effects.stand_ins import Write
from lightning_tune_dp._lightning.effects.user_code import Reading
from lightning_tune_dp._lightning.effects.walk import Address, Node
from lightning_tune_dp._ranks.transport import unpicklable
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest


@dataclass
class Report:
    """What the steps have changed on one rank."""

    changed: dict[Address, bytes]
    """A digest of the new value."""
    metrics: dict[Address, Share]
    details: Any
    writes: bytes = b""
    """In one pickle, since an entry may be in several containers."""


class Collected:
    """One run of steps: those of an epoch between two validations, or those of one loader in evaluation."""

    def __init__(self, reach: Reach, record: Record, hooks: Hooks, metrics: MetricObjects, channel: Channel) -> None:
        self.reach, self.record, self.samples = reach, record, 0
        self.merged: list[merging.Merged] = []
        self._code = hooks.in_steps(reach.stage)
        self._later = [code for _, _, code in hooks.between_steps if code.gathers]
        self._gathering: list[Reading] = self._later
        self._metrics, self._channel = metrics, channel
        self._reports: list[Report] = []
        self._writes: list[dict[Address, list[Write]]] = []
        self._unmerged: set[Address] = set()
        metrics.divide(reach.metrics, reach.collections, in_training=reach.stage == "train")
        reach.followers.append(metrics.take_in_new)

    def _own_work(self) -> tuple[dict[Address, list[Write]], list[Change], Any]:
        """What can be merged, what else has changed, and what `_conflicts` needs to know of this rank."""
        raise NotImplementedError

    def _conflicts(self, changed: set[Address]) -> set[Address]:
        raise NotImplementedError

    def _prepare_replay(self) -> list[Any]:
        """Takes this rank's own writes back, and returns the ranks' writes that are to take their place."""
        raise NotImplementedError

    def compare(self) -> list[str]:
        """Every rank calls this. Returns what the steps have changed and cannot be merged."""
        for theirs in self._channel.gather(self.reach.woken, "comparing what the steps have touched"):
            for address in list(theirs):  # so that a metric counts on a rank whose steps have not come to it
                with suppress(LookupError):
                    self.record.find(address.keys)
        writes, changes, details = self._own_work()
        places = {place.address: place.obj for place in _places_of(changes)}
        own = Report({address: digest(new) for address, new in places.items()}, self._metrics.own_shares(), details)
        try:
            own.writes = self._channel.pack(writes)
        except Exception:  # what cannot be pickled cannot be merged
            for address in [address for address, entries in writes.items() if not unpicklable.pickles(entries)]:
                own.changed[address] = digest((self._channel.rank, len(writes.pop(address))))
            own.writes = self._channel.pack(writes)
        self._reports = self._channel.gather(own, "comparing what the steps have changed")
        self._writes = [writes if each is own else self._channel.unpack(each.writes) for each in self._reports]
        changed = {address for report in self._reports for address in report.changed}
        self._unmerged = self._conflicts(changed) | self._metrics.inexact([each.metrics for each in self._reports])
        self._leave_out(changed | self._unmerged)
        return sorted(each.name for each in self._unmerged if not self._is_gathered_by_hand(each))

    def _leave_out(self, addresses: set[Address]) -> None:
        self._writes = [{key: each for key, each in theirs.items() if key not in addresses} for theirs in self._writes]

    @property
    def _written(self) -> list[Address]:
        return list({address: None for theirs in self._writes for address in theirs})

    def _changed_alike(self, address: Address) -> bool:
        return len({report.changed.get(address) for report in self._reports}) == 1

    @property
    def is_gathered_by_hand(self) -> bool:
        """After `compare`: whether the user's code counts on each rank holding a part."""
        return self._code.is_written_for_ddp or any(map(self._is_gathered_by_hand, [*self._unmerged, *self._written]))

    @property
    def unmerged_names(self) -> set[str]:
        return {name for address in self._unmerged for name in names_in(address)}

    def _is_gathered_by_hand(self, address: Address) -> bool:
        return any(names_in(address) & code.names for code in self._gathering)

    def merge(self) -> None:
        """After `compare`."""
        writes = self._prepare_replay() if len(self._reports) > 1 else []
        self.close()
        written = merging.replay(self.record, writes, keeps_copies=bool(self._later))
        self.merged = list(merging.shares(written, self._writes, self._channel.rank)) if written else []
        self._metrics.combine([report.metrics for report in self._reports])
        self._reports, self._writes = [], []

    def close(self) -> None:
        self.record.close()
        with suppress(ValueError):
            self.reach.followers.remove(self._metrics.take_in_new)


def _places_of(changes: Iterable[Change]) -> Iterator[Node]:
    """A dict with many new entries is one place."""
    for change in changes:
        is_an_entry = isinstance(change.node.obj, dict) and not (
            change.node.is_namespace or change.node.is_of_every_module
        )
        yield change.node if is_an_entry else change.place


def names_in(address: Address) -> set[str]:
    """Its attributes, or else its variable."""
    return set(re.findall(r"\.(\w+)", address.name) or re.findall(r"^\w+", address.name))
