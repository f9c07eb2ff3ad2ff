"""Stands in for a loader's `collate_fn` and `worker_init_fn`, and so sees what happens inside its workers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate

from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._ranks.process import randomness


class Collated(NamedTuple):
    batch: Any
    """None if `collate_fn` has dropped it."""
    left_out: int = 0
    """How many of its samples `collate_fn` has filtered out."""
    has_drawn: bool = False
    is_sorted: bool = False
    outline: frozenset[str] = frozenset()
    """How a `collate_fn` of the user's has gone about a piece, as by which branches of its code."""


def makers_of_batches(loader: Any) -> list[Any]:
    return [loader.dataset, loader.collate_fn] if isinstance(loader, DataLoader) else [loader]


def generators_in(loader: Any) -> dict[int, Any]:
    return generators_among(makers_of_batches(loader))


def generators_among(objects: list[Any]) -> dict[int, Any]:
    return dict(enumerate(node.obj for node in walk.walk_data({"": objects}) if node.kind is walk.Kind.GENERATOR))


class Collator:
    """For whole batches that only one rank has."""

    def __init__(self, loader: DataLoader[Any], *, counts: bool, noise_of: int) -> None:
        """If it `counts`, it finds out how many samples the user's function leaves out. `noise_of` is a rank."""
        self.is_custom = loader.collate_fn is not default_collate
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._init_worker, self._rank = loader.worker_init_fn, noise_of
        self._has_a_row_for_each = counts and self.is_custom and loader.batch_sampler is not None

    def init_worker(self, worker_id: int) -> None:
        if self._init_worker is not None:
            self._init_worker(worker_id)
        if self._rank:
            randomness.diverge(self._rank)

    def __call__(self, samples: Any) -> Collated:
        batch = self._collate(samples)
        return Collated(batch, self._left_out(samples, batch))

    def _try(self, samples: Any) -> Any:
        with suppress(Exception):
            return self._collate(samples)
        return None

    def _left_out(self, samples: Sequence[Any], batch: Any) -> int:
        """A batch with fewer rows than samples may also be one whose first axis is time. Single samples tell."""
        if not self._has_a_row_for_each or (size := size_of(batch)) in (None, len(samples)):
            return 0
        kept = 0
        for sample in samples:
            kept += (rows := size_of(self._try([sample])) or 0)
            if rows > 1:
                break
        self._has_a_row_for_each = kept == size and rows <= 1
        return len(samples) - kept if self._has_a_row_for_each else 0
