"""What a fit has changed in the user's objects, which a Lightning file leaves out: noting it, and doing it again.

The record begins just before `on_fit_start`. A resumed fit has its own from the same point, and lets its hooks run as
ever. As its first epoch starts, it takes back what they have done, and makes the stored changes in their place.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, Sampler
from torch.utils.hooks import RemovableHandle

from lightning_tune_dp._lightning.effects import copies, kinds, record, walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.record import STATE, Change, Record
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.effects.watch import Watch, held_by, is_kept_by_lightning
from lightning_tune_dp._lightning.internals import pruning
from lightning_tune_dp._lightning.internals.namespaces import Trainer, namespace_of
from lightning_tune_dp._lightning.resume.packing import NOT_FOUND, Packed, Packing, memory_of
from lightning_tune_dp._lightning.resume.start_values import StartValues

_IN_LIGHTNINGS_FILE = ("state", "param_groups", "defaults", "step")
"""Of an optimizer's attributes."""


class FitChanges:
    def __init__(self, trainer: Trainer, *, is_resumed: bool) -> None:
        self._trainer, self._in_the_file = trainer, _saved_by_lightning(trainer)
        in_the_file = set(map(id, self._in_the_file.values()))
        # An optimizer or a schedule of the user's may keep more than its `state_dict` has.
        self._optimizers = [each for each in trainer.optimizers if kinds.can_hold_state(type(each))]
        schedules = [getattr(each.scheduler, "lr_lambdas", None) for each in trainer.lr_scheduler_configs]
        more = {"tickets": pruning.lottery_tickets(trainer), "lr_lambdas": schedules, "optimizers": self._optimizers}
        is_kept, own = is_kept_by_lightning(trainer), set(map(id, self._optimizers))
        self._watch = Watch(
            held_by(trainer) | more,
            lambda node: (is_kept(node) and id(node.obj) not in own) or self._is_in_lightnings_file(node),
            position=0,
        )
        self._record = Record(self._watch, lambda node: None if id(node.obj) in in_the_file else copies.mark_of(node))
        self._packing = Packing(trainer, self._watch, self._record)
        self._memory = {
            node: memory_of(node.obj) for node in self._record.nodes.values() if type(node.obj) is nn.Parameter
        }
        self._start = StartValues(self._record, trainer.lightning_module, self._in_the_file)
        self._limits = trainer.max_epochs, trainer.max_steps
        self._made_at_the_start = {each: _form_of(each) for each in trainer.optimizers}
        weights = (Node(each, None, "") for each in self._in_the_file.values() if is_resumed)
        self._trained = [
            (node, copies.copy_of(node, on_the_host=True).copy) for node in weights if copies.has_state(node)
        ]
        """The weights as they were restored. A hook at the start may load pretrained ones over them."""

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

    def note_first_epoch(self, *, is_own: bool) -> None:
        self._start.note()
        while self._trained:
            node, copy = self._trained.pop()
            if is_own or isinstance(node.obj, nn.Parameter):  # a buffer may have been set from the new config
                copies.put_back(node, copy)
        self._limits = self._trainer.max_epochs, self._trainer.max_steps
        if list(self._made_at_the_start) != list(self._trainer.optimizers):
            self._made_at_the_start = {}  # the hook that has replaced them would do so again, after they are restored

    def _is_in_lightnings_file(self, node: Node) -> bool:
        return any(node.owner is each for each in self._optimizers) and node.key in _IN_LIGHTNINGS_FILE

    def _own_changes(self) -> list[Change]:
        found = self._record.changes()
        return [each for each in found if not (each.is_of_a_handle or self._is_in_lightnings_file(each.place))]

    def _beyond_storing(self) -> Iterator[str]:
        if self._limits != (self._trainer.max_epochs, self._trainer.max_steps):
            yield "trainer.fit_loop"
        if not self._optimizers_can_be_restored():
            yield "trainer.optimizers"
        for optimizer in (each for each in self._optimizers if type(each).load_state_dict is Optimizer.load_state_dict):
            # Loading gives the outer one new groups, which the inner one then lacks.
            yield from (f"optimizer.{name}" for name, each in vars(optimizer).items() if isinstance(each, Optimizer))

    def _optimizers_can_be_restored(self) -> bool:
        """Lightning loads their state into those from `configure_optimizers`. Its finetuning callbacks add groups."""
        trainer: Any = self._trainer
        before, now = self._made_at_the_start, {each: _form_of(each) for each in trainer.optimizers}
        if list(before) != list(now):
            return list(before.values()) == list(now.values())
        finetunes = any(isinstance(each, namespace_of(trainer).callbacks.BaseFinetuning) for each in trainer.callbacks)
        return finetunes or all(list(map(len, before[each][1])) == list(map(len, now[each][1])) for each in now)

    def replaced_weights(self) -> list[str]:
        """The keys of the state dict that a new model would lack, or would have for another tensor."""
        before, now = self._in_the_file, _saved_by_lightning(self._trainer)
        return [key for key in before | now if before.get(key) is not now.get(key)]

    def _changes(self) -> Iterator[Change]:
        yield from self._own_changes()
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
                mark = self._start.digest_at(change.node, change.key)
                entries.append((change, (change.node.address.keys, change.key, mark, value)))
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        rest = (
            RemovableHandle.next_id,
            [{name: each[name] for name in each.keys() & {"lr", "momentum", "betas"}} for each in groups],
        )
        try:
            packed = self._packing.dumps(moment, ([entry for _, entry in entries], *rest))
        except Exception:
            stored = []
            for change, entry in entries:
                if self._packing.can_dump(entry):
                    stored.append(entry)
                elif self._start.is_as_hooks_made_it(change):  # such as a dict of writers, which they will make again
                    stored.append((*entry[:3], NOT_FOUND))
                else:
                    unstored.append(change)
            packed = self._packing.dumps(moment, (stored, *rest))
        return packed, [
            *(each.place.name for each in unstored if not _is_read_again(each.place)),
            *self._beyond_storing(),
        ]

    def restore(self, packed: Packed, *, is_own: bool) -> None:
        """From another trial's checkpoint, as under PBT, a value is taken only if both trials began with the same."""
        entries, next_hook, settings = self._packing.loads(packed)
        found = [
            (self._packing.find(keys), sys.intern(key) if type(key) is str else key, mark, value)
            for keys, key, mark, value in entries
        ]
        if is_own:
            left = [(node, key) for node, key, _, value in found if value is NOT_FOUND]
            for change in self._own_changes():
                if (change.node, change.key) not in left:
                    record.put_back(change)
            groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
            for group, stored in zip(groups, settings, strict=False):  # a scheduler that a hook has made resets them
                group.update(stored)
        found.sort(key=lambda entry: entry[1] is not STATE)  # an assignment may replace the object that has the state
        for node, key, mark, value in found:
            if node and value is not NOT_FOUND and (is_own or self._start.lets_through(node, key, value, mark)):
                record.assign(node, key, value)
        RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)  # or a new hook would replace a stored one


def _form_of(optimizer: Optimizer) -> tuple[type, list[list[int]]]:
    """One optimizer can take the state of another that is alike in this."""
    return type(optimizer), [list(map(id, group["params"])) for group in optimizer.param_groups]


def _saved_by_lightning(trainer: Trainer) -> dict[str, torch.Tensor]:
    state = trainer.lightning_module.state_dict(keep_vars=True)
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def _is_read_again(place: Node) -> bool:
    """A resumed fit reads its loaders up to where they were, which makes their iterators anew."""
    return any(issubclass(type(node.obj), IterableDataset | Sampler) for node in place.lineage()) or (
        place.kind is Kind.ITERATOR and place.name.startswith(("train loaders", "val loaders"))
    )
