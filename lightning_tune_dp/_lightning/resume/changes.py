"""What a fit has changed in the user's objects, which a Lightning file leaves out: noting it, and doing it again.

The record begins just before `on_fit_start`. A resumed fit has its own from the same point, and lets its hooks run as
ever. As its first epoch starts, it takes back what they have done, and makes the stored changes in their place.
"""

import sys
from collections.abc import Iterator
from itertools import compress
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset, Sampler
from torch.utils.hooks import RemovableHandle

from lightning_tune_dp._lightning.effects import copies, kinds, record, walk
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._lightning.effects.record import STATE, WHOLE, Change, Record
from lightning_tune_dp._lightning.effects.walk import ABSENT, Node
from lightning_tune_dp._lightning.effects.watch import Watch, held_by, is_kept_by_lightning
from lightning_tune_dp._lightning.internals import pruning
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume.packing import NOT_FOUND, Packed, Packing, memory_of
from lightning_tune_dp._ranks.transport.digests import digest

_ANY_CONFIG, _ONLY_THIS_CONFIG = b"any", b"only"
"""In the place of a mark."""


class FitChanges:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._in_the_file = trainer, _saved_by_lightning(trainer)
        in_the_file = set(map(id, self._in_the_file.values()))
        self._watch = Watch(
            held_by(trainer) | {"tickets": pruning.lottery_tickets(trainer)}, is_kept_by_lightning(trainer), position=0
        )
        self._record = Record(self._watch, lambda node: None if id(node.obj) in in_the_file else copies.mark_of(node))
        self._packing = Packing(trainer, self._watch, self._record)
        self._memory = {
            node: memory_of(node.obj) for node in self._record.nodes.values() if type(node.obj) is nn.Parameter
        }
        self._marks: dict[tuple[Node, Any], bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A rank that joins in mid-fit has no record, and is resumed from rank 0's."""
        return type(None), ()

    def close(self) -> None:
        self._watch.close()

    def add_loaders(self, name: str, loaders: Any) -> None:
        """A resumed fit asks for them again, so they are not stored, but only what happens to them from here on."""
        self._record.forget(name)
        self._watch.roots[name] = loaders
        self._record.enter(walk.roots({name: loaders}))

    def note_first_epoch(self) -> None:
        """What has been set by now follows from the config."""
        for change in self._record.changes():
            is_code = kind_of(type(change.new)) in (Kind.FUNCTION, Kind.WRAPPER)  # it may hold a value of the config
            mark = _ONLY_THIS_CONFIG if is_code else self._mark(change.node, change.key, change.new)
            self._marks[change.node, change.key] = mark

    def _mark_at_first_epoch(self, node: Node, key: Any) -> bytes:
        if isinstance(node.obj, nn.Parameter) if key in (STATE, "data") else node.key in ("_parameters", "_buffers"):
            return _ANY_CONFIG
        if (node, key) not in self._marks:
            if key is STATE:
                return self._record.saved[node].digest() if node in self._record.saved else b""
            old = node.content if key is WHOLE else node.content.get(key, ABSENT)
            if kind_of(type(old)) in kinds.CONTAINERS and id(old) in self._record.nodes:
                old = self._record.nodes[id(old)].content
            self._marks[node, key] = self._mark(node, key, old)
        return self._marks[node, key]

    def _mark(self, node: Node, key: Any, value: Any) -> bytes:
        """Of a layer only its settings count, since each trial has its own first weights."""
        if key is STATE:
            return copies.mark_of(node).digest()
        if type(value) is dict:
            return digest([(_plain(name), _plain(each)) for name, each in value.items()])
        return digest(list(map(_plain, value)) if type(value) is list else _plain(value))

    def replaced_weights(self) -> list[str]:
        """The keys of the state dict that a new model would lack, or would have for another tensor."""
        before, now = self._in_the_file, _saved_by_lightning(self._trainer)
        return [key for key in before | now if before.get(key) is not now.get(key)]

    def _changes(self) -> Iterator[Change]:
        yield from (each for each in self._record.changes() if not each.is_of_a_handle)
        still_held = set(map(id, _saved_by_lightning(self._trainer).values()))
        for tensor in map(self._in_the_file.get, self.replaced_weights()):
            if id(tensor) in still_held and id(tensor) in self._record.nodes:  # under another key, as after pruning
                yield Change(self._record.nodes[id(tensor)], STATE, None, tensor)
        owners = {memory: node for node, memory in self._memory.items() if memory and memory == memory_of(node.obj)}
        for node, memory in self._memory.items():  # after `one.data = other.data`
            if memory != (now := memory_of(node.obj)) and now in owners:
                yield Change(node, "data", None, owners[now].obj)

    def pack(self, moment: str) -> tuple[Packed, list[str]]:
        """With the names of what cannot be stored."""
        entries, unstored = [], []
        for change in self._changes():
            value = copies.copy_of(change.node, on_the_host=True).copy if change.key is STATE else change.new
            if value is None and change.key is STATE:
                unstored.append(change)
            else:
                mark = self._mark_at_first_epoch(change.node, change.key)
                entries.append((change, (change.node.address.keys, change.key, mark, value)))
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        rest = (
            RemovableHandle.next_id,
            [{name: each[name] for name in each.keys() & {"lr", "momentum", "betas"}} for each in groups],
        )
        try:
            packed = self._packing.dumps(moment, ([entry for _, entry in entries], *rest))
        except Exception:
            fits = [self._packing.can_dump(entry) for _, entry in entries]
            unstored += [change for (change, _), fit in zip(entries, fits, strict=True) if not fit]
            packed = self._packing.dumps(moment, ([entry for _, entry in compress(entries, fits)], *rest))
        return packed, [each.place.name for each in unstored if not _is_read_again(each.place)]

    def restore(self, packed: Packed, *, is_own: bool) -> None:
        """From another trial's checkpoint, as under PBT, a value is taken only if both trials began with the same."""
        entries, next_hook, settings = self._packing.loads(packed)
        if is_own:
            for change in list(self._record.changes()):
                record.put_back(change)
            groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
            for group, stored in zip(groups, settings, strict=False):  # a scheduler that a hook has made resets them
                group.update(stored)
        for keys, key, mark, value in entries:
            key = sys.intern(key) if type(key) is str else key
            if value is not NOT_FOUND and (node := self._packing.find(keys)) is not None:
                is_alike = mark != _ONLY_THIS_CONFIG and self._mark_at_first_epoch(node, key) == mark
                if is_own or is_alike:
                    record.assign(node, key, value)
        RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)  # or a new hook would replace a stored one


def _saved_by_lightning(trainer: Trainer) -> dict[str, torch.Tensor]:
    state = trainer.lightning_module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def _plain(value: Any) -> Any:
    if issubclass(type(value), nn.Module):
        return repr(value)
    return getattr(value, "__name__", "") if kind_of(type(value)) is Kind.WRAPPER else value


def _is_read_again(place: Node) -> bool:
    """A resumed fit reads its loaders up to where they were, which makes their iterators anew."""
    return any(issubclass(type(node.obj), IterableDataset | Sampler) for node in place.lineage()) or (
        place.kind is Kind.ITERATOR and place.name.startswith(("train loaders", "val loaders"))
    )
