"""What a fit has changed in the user's objects, which a Lightning file leaves out: noting it, and doing it again.

The record begins just before `on_fit_start`. A resumed fit has its own from the same point, and lets its hooks run as
ever. As its first epoch starts, it takes back what they have done, and makes the stored changes in their place.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, Sampler
from torch.utils.hooks import RemovableHandle

from lightning_tune_dp._lightning.effects import copies, kinds, record, walk
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.record import DEVICE, STATE, WHOLE, Change, Record
from lightning_tune_dp._lightning.effects.walk import ABSENT, Node
from lightning_tune_dp._lightning.effects.watch import Watch, held_by, is_kept_by_lightning
from lightning_tune_dp._lightning.internals import pruning
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume.optimizers import FirstOptimizers
from lightning_tune_dp._lightning.resume.packing import NOT_FOUND, Packed, Packing, memory_of
from lightning_tune_dp._lightning.resume.sources import can_be_rewound
from lightning_tune_dp._lightning.resume.start_values import StartValues
from lightning_tune_dp._lightning.resume.weights import FirstWeights
from lightning_tune_dp._ranks.process.ownership import is_users
from lightning_tune_dp._ranks.transport.digests import digest

_IN_LIGHTNINGS_FILE = ("state", "param_groups", "defaults", "step")
"""Of an optimizer's attributes."""
_BASES_OF_A_LOGGER = ("Logger", "ABC", "object")


class FitChanges:
    def __init__(self, trainer: Trainer, weights: FirstWeights) -> None:
        self._trainer, self.weights, self._in_the_file = trainer, weights, weights.tensors
        in_the_file = set(map(id, self._in_the_file.values()))
        # An optimizer or a schedule of the user's may keep more than its `state_dict` has.
        self._optimizers = [each for each in trainer.optimizers if kinds.can_hold_state(type(each))]
        schedules = [getattr(each.scheduler, "lr_lambdas", None) for each in trainer.lr_scheduler_configs]
        more = {"tickets": pruning.lottery_tickets(trainer), "lr_lambdas": schedules, "optimizers": self._optimizers}
        more |= {"loggers": [_histories_in(each) for each in trainer.loggers]}
        is_kept, own = is_kept_by_lightning(trainer), set(map(id, self._optimizers))
        self._watch = Watch(
            held_by(trainer) | more,
            lambda node: (is_kept(node) and id(node.obj) not in own) or self._is_in_lightnings_file(node),
            position=0,
        )
        self._record = Record(self._watch, lambda node: None if id(node.obj) in in_the_file else copies.mark_of(node))
        self._packing = Packing(trainer, self._watch, self._record)
        parameters = [node for node in self._record.nodes.values() if type(node.obj) is nn.Parameter]
        self._memory = {node: _stretch_of(node.obj) for node in parameters}
        self._devices = {node: node.obj.device for node in parameters if id(node.obj) not in in_the_file}
        self._start = StartValues(self._record, trainer.lightning_module, self._in_the_file)
        self._limits = trainer.max_epochs, trainer.max_steps
        self.first_optimizers = FirstOptimizers(trainer)

    def close(self) -> None:
        self._watch.close()

    def add_loaders(self, name: str, loaders: Any) -> None:
        """A resumed fit asks for them again, so they are not stored, but only what happens to them from here on."""
        root = {f"{name} loaders": getattr(loaders, "iterables", loaders)}
        self._record.forget(*root)
        self._watch.roots |= root
        self._record.enter(walk.roots(root))

    def keep_copies(self, among: Collection[int]) -> None:
        """In the place of digests, so that `rewind` can go back to the first values of these objects' arrays."""
        for node in self._record.saved:
            if id(node.obj) in among and can_be_rewound(node):
                self._record.saved[node] = copies.copy_of(node, on_the_host=True)

    def around_the_sanity_check(self) -> AbstractContextManager[None]:
        return self._start.leaving_out()

    def note_first_epoch(self) -> None:
        self._start.note()
        self._limits = self._trainer.max_epochs, self._trainer.max_steps
        self.first_optimizers.note_first_epoch()

    def _is_in_lightnings_file(self, node: Node) -> bool:
        return any(node.owner is each for each in self._optimizers) and node.key in _IN_LIGHTNINGS_FILE

    def _own_changes(self, among: Collection[int] | None = None) -> list[Change]:
        """`among` has the ids of objects."""
        known = self._record.nodes
        nodes = [known[key] for key in (known if among is None else among) if key in known]
        found = [*self._record.changes(nodes), *self._record.changes_of_state(nodes)]
        moved = (node for node in nodes if node in self._devices and node.obj.device != self._devices[node])
        found += [Change(node, DEVICE, self._devices[node], node.obj.device) for node in moved]
        return [each for each in found if not (each.is_of_a_handle or self._is_in_lightnings_file(each.place))]

    def _beyond_storing(self) -> Iterator[str]:
        if self._limits != (self._trainer.max_epochs, self._trainer.max_steps):
            yield "trainer.fit_loop"
        yield from self.first_optimizers.beyond_storing()
        for optimizer in (each for each in self._optimizers if type(each).load_state_dict is Optimizer.load_state_dict):
            # Loading gives the outer one new groups, which the inner one then lacks.
            yield from (f"optimizer.{name}" for name, each in vars(optimizer).items() if isinstance(each, Optimizer))

    def _changes(self) -> Iterator[Change]:
        yield from self._own_changes()
        still_held = set(map(id, self.weights.now().values()))
        for tensor in map(self._in_the_file.get, self.weights.replaced()):
            if id(tensor) in still_held and id(tensor) in self._record.nodes:  # under another key, as after pruning
                yield Change(self._record.nodes[id(tensor)], STATE, None, tensor)
        owners = {memory: node for node, memory in self._memory.items() if memory and memory == _stretch_of(node.obj)}
        for node, memory in self._memory.items():  # after `one.data = other.data`
            if memory != (now := _stretch_of(node.obj)) and now in owners:
                yield Change(node, "data", None, owners[now].obj)

    def pack(self, moment: str, among: Collection[int] | None = None) -> tuple[Packed, list[str]]:
        """With the names of what cannot be stored."""
        entries, unstored = [], []
        for change in self._changes() if among is None else self._own_changes(among):
            value = copies.copy_of(change.node, on_the_host=True).copy if change.key is STATE else change.new
            if value is None and change.key is STATE:
                unstored.append(change)
            else:
                mark = self._start.digest_at(change.node, change.key)
                entries.append((change, (change.node.address.keys, change.key, mark, value)))
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        settings = [
            {name: each for name, each in group.items() if name == "lr" or walk.is_constant(each)} for group in groups
        ]
        rest = RemovableHandle.next_id, settings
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
        with self._packing.loaded(packed) as (entries, next_hook, settings):
            values = self._values_in(entries, is_own=is_own)
            self._take_back(lambda place: values.get(place, None if is_own else NOT_FOUND) is not NOT_FOUND)
        if is_own:
            groups = (group for optimizer in self._trainer.optimizers for group in optimizer.param_groups)
            for group, stored in zip(groups, settings, strict=False):  # a hook at the start may have reset them
                group.update(stored)
        for (node, key), value in values.items():
            if value is not NOT_FOUND:
                record.assign(node, key, value)
        self.first_optimizers.point_to_the_new_groups(self._record.nodes.values())
        RemovableHandle.next_id = max(RemovableHandle.next_id, next_hook)  # or a new hook would replace a stored one

    def _take_back(self, is_to_go: Callable[[tuple[Node, Any]], bool]) -> None:
        """What the hooks have put on a card is freed on return."""
        for change in self._own_changes():
            if is_to_go((change.node, change.key)):
                record.put_back(change)

    def rewind(self, packed: Packed, among: Collection[int], *, is_own: bool) -> None:
        """To what was packed of some objects. A value that is equal stays, since others may hold it too."""
        with self._packing.loaded(packed) as (entries, *_):
            values = self._values_in(entries, is_own=is_own)
        for change in self._own_changes(among):
            if (change.node, change.key) not in values:
                record.put_back(change)
        for (node, key), value in values.items():
            now = None if key in (STATE, DEVICE) else node.read() if key is WHOLE else node.read().get(key, ABSENT)
            is_to_do = can_be_rewound(node) if key is STATE else digest(now) != digest(value)
            if value is not NOT_FOUND and is_to_do:
                record.assign(node, key, value)

    def _values_in(self, entries: list[Any], *, is_own: bool) -> dict[tuple[Node, Any], Any]:
        """From another trial's checkpoint, as under PBT, a value is taken only if both trials began with the same."""
        found = [
            (self._packing.find(keys), sys.intern(key) if type(key) is str else key, mark, value)
            for keys, key, mark, value in entries
        ]
        found.sort(key=lambda entry: entry[1] is not STATE)  # an assignment may replace the object that has the state
        held = [(node, key, mark, value) for node, key, mark, value in found if node]
        refused = {
            (node, key)
            for node, key, mark, value in held
            if not (is_own or self._start.lets_through(node, key, value, mark))
        }
        # What the other trial has done to an object before it took a new one must not reach this trial's.
        refused |= {
            (node, key) for node, key, *_ in held if any((at.parent, at.key) in refused for at in node.lineage())
        }
        self._start.restored |= {(node, key): mark for node, key, mark, _ in held if (node, key) not in refused}
        return {(node, key): NOT_FOUND if (node, key) in refused else value for node, key, _, value in held}


def _histories_in(logger: object) -> dict[str, Any]:
    """The containers of one that the user has written from scratch, unless it writes them out as the trial stops."""
    own = [cls for cls in type(logger).__mro__ if cls.__name__ not in _BASES_OF_A_LOGGER]
    is_own = all(is_users(cls) and vars(cls).keys().isdisjoint({"save", "finalize"}) for cls in own)
    return {
        name: each for name, each in vars(logger).items() if is_own and kinds.kind_of(type(each)) in kinds.CONTAINERS
    }


def _stretch_of(tensor: torch.Tensor) -> object:
    """Parameters may lie side by side in one memory, as cuDNN keeps those of an RNN."""
    return (memory := memory_of(tensor)) and (memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _is_read_again(place: Node) -> bool:
    """A resumed fit reads its loaders up to where they were, which makes their iterators anew. `Sources` checks."""
    return any(issubclass(type(node.obj), IterableDataset | Sampler) for node in place.lineage()) or (
        place.kind is Kind.ITERATOR and place.name.startswith(("train loaders", "val loaders"))
    )
