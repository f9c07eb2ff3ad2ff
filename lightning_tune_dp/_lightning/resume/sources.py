"""The user's samplers and streams, whose state decides the batches of a pass over the data.

To go on in mid-epoch, a resumed fit puts them back to where the pass began, and reads past the batches that are done.
That gives other batches if they draw on something that the training has changed since, as in reinforcement learning.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.effects import copies, kinds, record, walk
from lightning_tune_dp._lightning.effects.kinds import Kind, kind_of
from lightning_tune_dp._lightning.effects.of_data import record_of_data
from lightning_tune_dp._lightning.effects.walk import Node
from lightning_tune_dp._lightning.effects.watch import held_by
from lightning_tune_dp._lightning.internals.namespaces import Trainer
from lightning_tune_dp._lightning.resume import lasting
from lightning_tune_dp._ranks.transport.digests import digest


class Sources:
    """As they are when this is made."""

    def __init__(self, trainer: Trainer, train_loaders: Iterable[Any]) -> None:
        self._trainer, self._loaders = trainer, list(map(loaders.original_of, train_loaders))
        self._sources = [each for loader in self._loaders for each in _sources_of(loader)]
        drawn_on = self._reach({"sources": self._sources}, _is_an_indexed_dataset)
        copied = [each.dataset for each in self._loaders if isinstance(each, DataLoader) and each.num_workers]
        self.parts = drawn_on.keys() | self._reach({"datasets": copied}, lambda obj: obj is trainer.lightning_module)
        """The ids of what to put back. That includes a dataset of which workers take a copy as they start."""
        own = set(map(id, self._sources))
        held = self._reach(held_by(trainer), lambda obj: id(obj) in own or _is_data(obj)) if own else {}
        self._shared = [node for key, node in held.items() if key in drawn_on]
        for node in self._shared:
            node.content = node.read()
        arrays = (node for node in self._shared if node.kind is Kind.ARRAY and copies.has_state(node))
        self._marks = {node: copies.mark_of(node) for node in arrays if copies.is_small(node)}

    def _reach(self, roots: Mapping[str, object], ends_at: Callable[[Any], bool]) -> dict[int, Node]:
        """The entries of a container that is as long as a dataset are left out."""
        found: dict[int, Node] = {}

        def passes_over(node: Node) -> bool:
            if walk.is_long(node) and len(node.obj) > 1000:
                found.setdefault(id(node.obj), node)
                return True
            is_code = node.kind in (Kind.CLASS, Kind.MODULE) or node.key is walk.GLOBALS
            return is_code or node.obj is self._trainer or _is_a_tokenizer(node.obj) or ends_at(node.obj)

        return {id(node.obj): node for node in walk.walk(walk.roots(roots), {}, passes_over)} | found

    def changed_by_the_training(self) -> list[str]:
        """What the model, the data module or a callback shares with them, and is no longer as it was."""
        names = [node.name for node, mark in self._marks.items() if not mark.holds_for(node)]
        return names + [change.place.name for change in record.changes_among(self._shared)]

    def lasting(self, *, loaders_are_new: bool) -> list[str]:
        of_loaders = (name for each in self._loaders for name in lasting.in_loader(each, is_new=loaders_are_new))
        return [*of_loaders, *lasting.among(self._reach({"sources": self._sources}, _is_an_indexed_dataset).values())]

    @contextmanager
    def read_again(self) -> Iterator[None]:
        """What loading the batches does has been restored already, with what the steps have done since."""
        indexed = [(each.dataset, each.collate_fn) for each in self._loaders if loaders.has_indices(each)]
        with record_of_data({"datasets": indexed, "sources": self._sources}, can_be_rewound) as before:
            yield
            for change in list(before.changes()):
                # An iterator may also hold on to an equal value.
                is_live = kind_of(type(change.new)) is Kind.ITERATOR or kinds.is_a_file_to_read(change.new)
                if not (is_live or (change.key is not record.STATE and digest(change.old) == digest(change.new))):
                    record.put_back(change)


def can_be_rewound(node: Node) -> bool:
    """That takes a copy."""
    return node.kind is Kind.ARRAY and walk.elements_in(node.obj) <= 2**24


def may_draw_in_mid_pass(loader: Any) -> bool:
    return not loaders.has_indices(original := loaders.original_of(loader)) or bool(_sources_of(original))


def _sources_of(loader: Any) -> list[Any]:
    if loaders.is_stateful(loader):  # Lightning puts it where it was
        return []
    found = [loader]
    if isinstance(loader, DataLoader):
        found = [loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
        found += [loader.dataset] if isinstance(loader.dataset, IterableDataset) else []
    return [each for each in found if isinstance(each, IterableDataset | Iterator) or kinds.can_hold_state(type(each))]


def _is_an_indexed_dataset(obj: Any) -> bool:
    return issubclass(type(obj), Dataset) and not issubclass(type(obj), IterableDataset)


def _is_data(obj: Any) -> bool:
    return issubclass(type(obj), Dataset | DataLoader)


def _is_a_tokenizer(obj: Any) -> bool:
    """It fills a cache as it goes, and learns nothing from the training."""
    return kinds.home_of(type(obj)).startswith("transformers.") and not issubclass(type(obj), nn.Module)
