"""A batch that is cut into pieces by index: what is ordered from a loader, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.parcels import Parcel


class Piece(NamedTuple):
    batch: Any
    samples: int
    """0 if it only stands in."""
    start: int
    """The place of its first sample in the batch, which names it on any number of ranks."""
    outline: frozenset[str] = frozenset()
    """As in `Collated`."""


@dataclass(frozen=True)
class Finished:
    """A training batch that every rank has whole, and of which nothing says where its samples are."""

    batch: Any

    @property
    def samples(self) -> int:
        return size_of(self.batch) or 1


class Samples(Parcel):
    """A stream's batch before it is collated."""

    def pin_memory(self) -> "Samples":
        """Collating would copy them anyway."""
        return self


class Order(NamedTuple):
    """Which pieces of which batch to load."""

    items: Sequence[Any]
    """The whole batch: its indices, or its samples."""
    spans: list[range]
    key: tuple[Any, ...]
    """Names the batch's random numbers."""
    tried: frozenset[str]
    """What need not be told of the pieces' outlines."""
    is_for_a_rehearsal: bool = False
