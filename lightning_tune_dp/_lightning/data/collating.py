"""Stands in for a loader's `collate_fn` and `worker_init_fn`, and so sees what happens inside its workers."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate, get_worker_info

from lightning_tune_dp._lightning.data import dealing
from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState


class Collated(NamedTuple):
    batch: Any
    """None if `collate_fn` has dropped it."""
    left_out: int = 0
    """How many of its samples `collate_fn` has filtered out."""
    has_drawn: bool = False


class WholeAndSlice(NamedTuple):
    whole: Any
    own: Collated
    samples: int
    """Of this rank's slice. It has none if `own` is only a stand-in."""


def generators_in(loader: Any) -> dict[int, Any]:
    return generators_among([loader.dataset, loader.collate_fn] if isinstance(loader, DataLoader) else [loader])


def generators_among(objects: list[Any]) -> dict[int, Any]:
    return dict(enumerate(node.obj for node in walk.walk_data({"": objects}) if node.kind is walk.Kind.GENERATOR))


class Collator:
    def __init__(
        self, loader: DataLoader[Any], *, slices: bool, counts: bool, watched: dict[int, Any] | None, noise_of: int
    ) -> None:
        """
        Args:
            loader: The user's own, or what stands for it.
            slices: Whether it is given parts of batches, on which the user's function may fail.
            counts: Whether to find out how many samples the user's function leaves out.
            watched: The dataset's own generators, or None not to find out whether it draws random numbers.
            noise_of: The rank whose random numbers the workers draw.
        """
        self.is_custom = loader.collate_fn is not default_collate
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._init_worker = loader.worker_init_fn
        self._slices, self._watches, self._rank = slices and self.is_custom, watched is not None, noise_of
        self._has_a_row_for_each = counts and self.is_custom and loader.batch_sampler is not None
        self._generators = watched or {}
        self._unused = self._random_state()

    def init_worker(self, worker_id: int) -> None:
        if self._init_worker is not None:
            self._init_worker(worker_id)
        if self._rank:
            randomness.diverge(self._rank)
        self._unused = self._random_state()

    def _random_state(self) -> object:
        """Outside a worker the process's generators are watched along with the steps."""
        if not (self._watches and (self._generators or get_worker_info())):
            return None
        states = RandomState.capture(generators=self._generators).states
        return states if get_worker_info() else list(map(states.get, self._generators))

    def __call__(self, samples: Any) -> Collated:
        batch = self._try(samples) if self._slices else self._collate(samples)
        return Collated(batch, self._left_out(samples, batch), self._random_state() != self._unused)

    def _try(self, samples: Any) -> Any:
        """What fails on a slice is tried on the whole batch, and raises there if it is a real fault."""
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


class Slicer:
    """Collates a stream's batch as one device would, and this rank's slice of its samples beside that."""

    def __init__(self, loader: DataLoader[Any], dealer: dealing.Dealer, rank: int) -> None:
        self._collate = loader.collate_fn
        self._collate_slice = Collator(loader, slices=True, counts=True, watched=None, noise_of=0)
        self._dealer, self._rank = dealer, rank

    def __call__(self, samples: list[Any]) -> WholeAndSlice:
        parts = dealing.split(samples, self._dealer.ranks, self._dealer.smallest)
        share = dealing.share_of(parts, self._rank)
        own = [copy.copy(each) if isinstance(each, dict | list) else each for each in share.indices]  # it may `pop`
        before = RandomState.capture()
        collated = self._collate_slice(own)._replace(has_drawn=RandomState.capture() != before)
        before.restore()  # the stream must go on alike on all ranks
        return WholeAndSlice(self._collate(samples), collated, share.samples)
