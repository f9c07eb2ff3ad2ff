"""What a run of steps can reach, and the records by which a single step of it is taken back."""

from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection

from lightning_tune_dp._lightning.effects import copies, walk
from lightning_tune_dp._lightning.effects.copies import Saved
from lightning_tune_dp._lightning.effects.kinds import Kind
from lightning_tune_dp._lightning.effects.record import STATE, Change, Record
from lightning_tune_dp._lightning.effects.walk import Address, Node
from lightning_tune_dp._lightning.effects.watch import Watch, held_by, is_kept_by_lightning
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._ranks.internals.autograd_internals import norms_of

_LOADERS = {
    "train": "train_dataloader",
    "validation": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}


@dataclass
class Habits:
    """What the steps of one stage have been seen to do, in one call."""

    grown: set[str] = field(default_factory=set)
    """The names of the containers that they add to."""
    appended: Set[str] = frozenset()
    """The attributes that they add to by the look of their code, which only spares a first try."""
    overwritten: dict[tuple[Address, str], None] = field(default_factory=dict)
    """The attributes that they assign to."""
    shared_batches: int = 0
    """How many of the first ones every rank runs, as when they set something up that the others use."""
    takes_stand_ins: bool = True
    rewritten: set[str] = field(default_factory=set)
    """The names of the arrays that a rehearsal or a failed try has changed, which are copied before each step."""

    def grows(self, node: Node) -> bool:
        return bool(self.grown) and node.name in self.grown

    def may_grow(self, node: Node) -> bool:
        return (type(node.key) is str and node.key in self.appended) or self.grows(node)


class Reach(Watch):
    """It notes the metrics, layers and parameters as it finds them."""

    def __init__(self, trainer: Trainer, stage: str, habits: Habits) -> None:
        loaders = {f"trainer.{_LOADERS[stage]}": getattr(trainer, _LOADERS[stage])}
        if isinstance(trainer.train_dataloader, DataLoader):  # a validation may write labels or weights into it
            loaders["trainer.train_dataloader"] = trainer.train_dataloader
        super().__init__(held_by(trainer) | loaders, is_kept_by_lightning(trainer))
        self.stage, self.habits = stage, habits
        self.metrics: dict[Address, Metric] = {}
        self.collections: dict[str, MetricCollection] = {}
        self.layers: dict[str, nn.Module] = {}
        self.parameters: dict[str, nn.Parameter] = {}
        self._has_fsdp = getattr(trainer.strategy, "shards", False)
        self._is_sharded = self._has_fsdp and trainer.world_size > 1
        self._seen: dict[int, Node] = {}
        self._marks: dict[str, tuple[Any, Saved]] = {}
        self._changing: set[str] = set()
        self._sightings: Counter[str] = Counter()
        self.followers.append(self._note)
        self._note(walk.roots(self.roots))

    def enter(self, obj: Any, parent: Node, key: Any) -> None:
        """It has been through the stand-in's container already, and must not keep what each step makes."""
        for follower in self.followers[1:] if walk.can_change(obj) else ():
            follower([Node(obj, parent, key)])

    def notice(self, nodes: list[Node]) -> None:
        is_new = (
            node for node in nodes if isinstance(node.obj, Metric | MetricCollection) and id(node.obj) not in self._seen
        )
        if new := [Node(node.obj, node.parent, node.key) for node in is_new]:
            self._note(new)
            self.after_waking()

    def _note(self, start: list[Node]) -> None:
        for node in self.walk(start, self._seen, self._holds_only_results, is_first=True):
            kind = type(obj := node.obj)
            if issubclass(kind, nn.Parameter):
                self.parameters[node.name] = obj
            elif issubclass(kind, nn.Module):
                self.layers[node.name] = obj
                self.metrics |= {node.address: obj} if isinstance(obj, Metric) else {}
                self.collections |= {node.name: obj} if isinstance(obj, MetricCollection) else {}

    def _holds_only_results(self, node: Node) -> bool:
        return walk.is_long(node) and (node.is_metric_state or self.habits.grows(node))

    def within_its_loaders(self) -> set[int]:
        """The ids of what the stage's loaders hold, apart from layers and from the entries of long containers."""

        def passes_over(node: Node) -> bool:
            is_of_the_fit = node.obj is self.roots["trainer"] or issubclass(type(node.obj), nn.Module)
            return is_of_the_fit or walk.is_code(node) or walk.is_long(node)

        start = walk.roots({"": self.roots[f"trainer.{_LOADERS[self.stage]}"]})
        return {id(node.obj) for node in walk.walk(start, {}, passes_over)}

    def is_a_shard(self, node: Node) -> bool:
        """FSDP swaps and frees those as it goes."""
        return self._is_sharded and isinstance(node.obj, nn.Parameter)

    def expect(self, changes: Iterable[Change]) -> None:
        """Later steps will make them too."""
        self.habits.rewritten |= {each.node.name for each in changes if each.key is STATE}

    def way_back(self, record: Record) -> Callable[[], list[str]]:
        """Its `undo`, which also names the trained weights that have changed. Of those it has only the norms."""
        nodes = () if self._has_fsdp else record.nodes.values()  # it frees weights, even on one rank
        unsaved = [node for node in nodes if node not in record.saved and _has_a_norm(node.obj)]
        record.saved |= {node: copies.copy_of(node) for node in unsaved if node.obj.numel() == 1}  # as a temperature
        weights = [node.obj for node in unsaved]
        before = norms_of(weights)

        def go_back() -> list[str]:
            self.expect(record.changes())
            lost, norms = record.undo(), zip(unsaved, before, norms_of(weights), strict=True)
            return lost + [node.name for node, old, new in norms if not old.allclose(new, 0, 0, equal_nan=True)]

        return go_back

    def record_step(self, trained: Set[int] | None, *, can_be_redone: bool = True) -> Record:
        """Without the parameters that are `trained`, which by default are those that can be.

        `can_be_redone` says that the step will be run again if it cannot take a stand-in.
        """

        def save(node: Node) -> Saved | None:
            if self.habits.rewritten and node.name in self.habits.rewritten and not self.is_a_shard(node):
                return copies.copy_of(node)
            if not isinstance(node.obj, nn.Parameter):
                return copies.copy_of(node) if copies.is_small(node) else self._save_if_it_changes(node)
            is_trained = node.obj.requires_grad and (trained is None or id(node.obj) in trained)
            return None if is_trained or self.is_a_shard(node) else self._save_if_it_changes(node)

        def stands_in(node: Node) -> bool:
            """Not for a setting or a list of names, which code may well pass to a library that checks its type."""
            return node.kind is Kind.ITERATOR or (
                walk.is_long(node) and (len(node.obj) > 1024 or self.habits.may_grow(node))
            )

        return Record(self, save, stands_in=stands_in if can_be_redone and self.habits.takes_stand_ins else None)

    def _save_if_it_changes(self, node: Node) -> Saved:
        """A large table or a frozen layer is mostly only read, and a copy in each step would cost more than the step.

        So it is compared in the steps 2, 4, 8 and so on, and is copied from the first change on. A change in between
        still shows when a step is to be undone, which is then refused.
        """
        name = node.name
        self._sightings[name] += 1
        sightings, (obj, steady) = self._sightings[name], self._marks.get(name, (node.obj, None))
        if obj is not node.obj:
            self._changing.add(name)
        if name not in self._changing and sightings.bit_count() == 1:
            mark = copies.mark_of(node)
            self._marks[name] = node.obj, mark
            if steady not in (None, mark):
                self._changing.add(name)
            elif sightings > 1 or copies.is_a_large_weight(node):
                return mark
            else:
                return copies.copy_of(node, on_the_host=True)
        return copies.copy_of(node) if name in self._changing else self._marks[name][1]


def _has_a_norm(obj: Any) -> bool:
    return type(obj) is nn.Parameter and obj.is_floating_point() and not obj.is_sparse
