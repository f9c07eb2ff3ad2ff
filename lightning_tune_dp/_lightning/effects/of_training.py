"""What training steps leave behind. Each has run on all ranks, with a slice of its batch on each."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_tune_dp._lightning.effects import copies, slices, walk
from lightning_tune_dp._lightning.effects.appends import Appends
from lightning_tune_dp._lightning.effects.collected import Collected, names_in
from lightning_tune_dp._lightning.effects.hooks import Hooks
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.metric_objects import MetricObjects
from lightning_tune_dp._lightning.effects.reach import Reach
from lightning_tune_dp._lightning.effects.record import STATE, Change, Record, holds
from lightning_tune_dp._lightning.effects.stand_ins import Write
from lightning_tune_dp._lightning.effects.walk import Address, Node
from lightning_tune_dp._ranks.transport.channel import Channel
from lightning_tune_dp._ranks.transport.digests import digest


class _Details(NamedTuple):
    slices: dict[int, slices.Origin]
    counting_samples: set[str]


class OfTraining(Collected):
    def __init__(self, reach: Reach, hooks: Hooks, metrics: MetricObjects, channel: Channel) -> None:
        def save(node: Node) -> copies.Saved | None:
            if isinstance(node.obj, torch.nn.Parameter) or (saved := copies.mark_of(node)).is_blind:
                return None
            return copies.copy_of(node) if node.kind is Kind.ARRAY and walk.elements_in(node.obj) == 1 else saved

        super().__init__(reach, Record(reach, save, is_append_only=reach.habits.grows), hooks, metrics, channel)
        self.by_slice: list[str] = []
        """After `merge`: the lists that have an entry for each slice, where one device has one for all."""
        self._appends, self._batches = Appends(reach, reach.habits.grows), 0
        self._added: defaultdict[Node, dict[int, list[Any]]] = defaultdict(dict)
        self._slices: dict[int, slices.Origin] = {}
        self._understood: dict[Address, Node] = {}

    def end_batch(self, position: int, samples: int, loss: torch.Tensor | None, coefficient: float) -> None:
        self.samples, self._batches = self.samples + samples, self._batches + 1
        self._metrics.end_batch(position)
        if self._batches == 1 and samples > 1 and loss is not None:
            self._metrics.look_for(loss)
        grown = list(self._appends.take())
        for node, entries in grown:
            self._added[node][position] = entries
        self._slices[position] = slices.Origin(samples, loss if grown else None, coefficient)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """For a batch that is not this rank's own. What it collects is taken out again."""
        sets = {node: node.read() for node in self._appends.nodes if node.kind is Kind.SET}
        with self._metrics.not_counting():
            yield
        for node, entries in list(self._appends.take()):
            if node.kind is Kind.SET:
                node.obj &= sets[node] if node in sets else self._before(node)
            for entry in entries:
                node.obj.pop(*[entry] if node.kind is Kind.MAPPING else [])
        self._appends.skip()

    def _before(self, node: Node) -> Any:
        saved = self.record.nodes.get(id(node.obj))
        return type(node.read())() if saved is None else saved.content

    def _writes_to(self, node: Node, keys: tuple[Any, ...] = ()) -> list[Write] | None:
        """None if its new entries were not simply left there."""
        now, before, added = node.read(), self._before(node), self._added.get(node, {})
        if node.kind is Kind.SET:
            return [Write(0, keys, "update", (now - before,))] if before <= now else None
        entries = [entry for each in added.values() for entry in each]
        if node.kind is Kind.SEQUENCE:
            writes = [Write(position, keys, "extend", (each,)) for position, each in added.items()]
            return writes if holds(now, before + entries) else None
        if not (holds(now, before | {key: now.get(key) for key in entries}) and walk.is_constant(tuple(entries))):
            return None
        writes = []
        for position, key in ((position, key) for position, each in added.items() for key in each):
            inner = self._appends.node_of(now[key])
            if inner is None or inner.parent is not node or (within := self._writes_to(inner, (*keys, key))) is None:
                writes.append(Write(position, keys, "__setitem__", (key, now[key])))
                continue
            (empty := copy.copy(now[key])).clear()
            writes.append(Write(position, keys, "setdefault", (key, empty)))
            writes += [each._replace(position=max(position, each.position)) for each in within]
        return writes

    def _own_work(self) -> tuple[dict[Address, list[Write]], list[Change], _Details]:
        found = {node: self._writes_to(node) for node in self._added if id(node.obj) in self.record.nodes}
        writes = {node.address: each for node, each in found.items() if each}
        self._understood = {node.address: node for node, each in found.items() if each}
        understood = {id(node.obj) for node in self._understood.values()}
        changes = [
            each for each in self.record.results() if not (id(each.node.obj) in understood or each.is_of_batch_norm)
        ]
        counting = {each.place.name.partition("[")[0] for each in changes if self._counts_samples(each)}
        return writes, changes, _Details(self._slices, counting)

    def _counts_samples(self, change: Change) -> bool:
        """Ranks with equal slices agree on such a count, though each has seen only a part."""
        old = change.old.copy if change.key is STATE else change.old
        if old is walk.ABSENT and (owner := change.place.owner) is not None:
            old = getattr(type(owner), change.key, 0)
        old, new = _as_number(old), _as_number(change.new)
        return self.samples > self._batches and new > old and (new - old) % self.samples == 0

    def _conflicts(self, changed: set[Address]) -> set[Address]:
        counting = {name for each in self._reports for name in each.details.counting_samples if len(self._reports) > 1}
        changed = {each for each in changed if not self._changed_alike(each) or each.name.partition("[")[0] in counting}
        is_read = [each for each in self._written if names_in(each) & self._code.measured and each.name[-1] != "]"]
        return changed | {*is_read, *filter(self._has_rival_values, self._written)}

    def _has_rival_values(self, address: Address) -> bool:
        """Under one key of a dict. Whole numbers that agree may still be each slice's count."""
        by_key = defaultdict(list)
        for write in (each for theirs in self._writes for each in theirs.get(address, ())):
            if write.method in ("__setitem__", "setdefault"):
                by_key[write.keys, write.args[0]].append(write.args[1])
        rivals = (values for values in by_key.values() if len(values) > 1)
        return any(type(values[0]) is int or len(set(map(digest, values))) > 1 for values in rivals)

    def _prepare_replay(self) -> list[Any]:
        for address in self._writes[self._channel.rank]:
            walk.fill(self._understood[address].obj, self._before(self._understood[address]))
        whole: dict[Address, list[Write]] = {address: [] for address in self._written}
        origins = {rank: report.details.slices for rank, report in enumerate(self._reports)}
        for address, writes in whole.items():
            self.reach.habits.grown.add(address.name)
            lists: dict[Any, dict[int, dict[int, list[Any]]]] = defaultdict(lambda: defaultdict(dict))
            for rank, theirs in enumerate(self._writes):
                for write in theirs.get(address, ()):
                    if write.method == "extend":
                        lists[write.keys][int(write.position)][rank] = write.args[0]
                    else:
                        writes.append(write)
            for keys, by_step in lists.items():
                items, is_exact = slices.fuse(dict(sorted(by_step.items())), origins)
                writes.append(Write(max(by_step), keys, "extend", (items,)))
                self.by_slice += [] if is_exact or self._is_gathered_by_hand(address) else [address.name]
        return [whole]


def _as_number(value: Any) -> float:
    if isinstance(value, torch.Tensor | np.ndarray) and walk.elements_in(value) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else 0.0
