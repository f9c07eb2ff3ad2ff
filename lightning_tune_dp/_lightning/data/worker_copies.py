"""A loader's workers keep its dataset as it was when they started. Those of other ranks would see it as it is now."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.effects import copies, walk
from lightning_tune_dp._lightning.effects.record import Record
from lightning_tune_dp._lightning.effects.watch import Watch


class WorkerCopies:
    def __init__(self) -> None:
        self._records: dict[DataLoader[Any], tuple[Watch, Record]] = {}

    def note(self, loader: Any) -> None:
        """As it is about to be read."""
        has_workers = isinstance(loader, DataLoader) and loader.num_workers
        if has_workers and not (loader.persistent_workers and loader in self._records):
            self.keep_only([each for each in self._records if each is not loader])
            watch = Watch({"dataset": loader.dataset, "collate_fn": loader.collate_fn}, walk.is_code, position=0)
            self._records[loader] = watch, Record(watch, _mark_of)

    def keep_only(self, loaders: Iterable[Any]) -> None:
        in_use = set(map(id, loaders))
        for loader in [each for each in self._records if id(each) not in in_use]:
            self._records.pop(loader)[0].close()

    def outdated(self) -> list[str]:
        """The attributes that have changed since."""
        return [change.place.name for _, record in self._records.values() for change in record.results()]


def _mark_of(node: walk.Node) -> copies.Saved | None:
    """The workers see the changes to shared memory, and draw their own random numbers."""
    is_shared = isinstance(node.obj, torch.Tensor) and node.obj.is_shared()
    return None if is_shared or node.kind is walk.Kind.GENERATOR or (mark := copies.mark_of(node)).is_blind else mark
