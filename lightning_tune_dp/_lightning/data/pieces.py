"""A batch that is cut into pieces by index, each of which is collated by itself, with random numbers of its own."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lightning_tune_dp._lightning.data import dealing
from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.collating import Collated, Collator, generators_in
from lightning_tune_dp._lightning.data.parcels import Parcel
from lightning_tune_dp._lightning.data.piece_size import WHOLE
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.transport.channel import Channel

_MOST_SENT_APART = 16
"""More pieces than that leave a worker as one parcel, which `pin_memory` still looks into."""


class Piece(NamedTuple):
    batch: Any
    samples: int
    """0 if it only stands in."""
    start: int
    """The place of its first sample in the batch, which names it on any number of ranks."""


class Pieces(NamedTuple):
    """One rank's part of a batch."""

    own: list[Piece]
    """Empty on all ranks if `collate_fn` has dropped the batch, and otherwise on none."""
    sizes: list[list[int]]
    """The samples in each rank's pieces."""
    can_be_cut: bool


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
    watches: bool = False


class PieceMaker(Dataset[Any]):
    """Stands in for a loader's dataset. The loader gives it an `Order` in place of a batch's indices."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.is_certain = not Collator(loader, slices=False, counts=False, watched=None, noise_of=0).is_custom
        """Whether each piece has as many samples as indices."""
        self._loader = torch_internals.copy_of_loader(loader, sampler=None, batch_sampler=None, generator=None)
        self._is_batched = loader.batch_sampler is not None
        self.lists_samples = self._is_batched or isinstance(loader.sampler, torch.utils.data.BatchSampler)
        self._collate_part, self._collate_whole = (
            Collator(loader, slices=slices, counts=True, watched=None, noise_of=0) for slices in (True, False)
        )
        self._generators: dict[int, Any] | None = None

    def init_worker(self, worker_id: int) -> None:
        torch_internals.show_to_worker(self._loader.dataset)
        self._collate_whole.init_worker(worker_id)
        self._generators = None  # the user's function may have made some

    def __getitems__(self, order: Order) -> list[Collated]:
        if self._generators is None:
            self._generators = generators_in(self._loader)
        made = []
        for span in order.spans:
            collate = self._collate_whole if len(span) == len(order.items) else self._collate_part
            with randomness.seeded((order.key, span.start), generators=self._generators) as seeding:
                collated = collate(self._samples(order.items, span))
                made.append(collated._replace(has_drawn=order.watches and seeding.has_drawn()))
        return Parcel(made) if len(made) > _MOST_SENT_APART and get_worker_info() else made

    def _samples(self, items: Sequence[Any], span: range) -> Any:
        own, dataset = items[span.start : span.stop], self._loader.dataset
        if isinstance(items, Samples):  # `collate_fn` may `pop`, and the batch may be cut again
            return [copy.copy(each) if isinstance(each, dict | list) else each for each in own]
        if not self._is_batched:
            return dataset[own if self.lists_samples else own[0]]
        return fetch(own) if (fetch := getattr(dataset, "__getitems__", None)) else [dataset[index] for index in own]


def as_made(pieces: list[Collated]) -> list[Collated]:
    return pieces


@dataclass
class Uncut:
    """What our loaders give Lightning in place of a batch. The size of the pieces may change until its step begins."""

    order: Order
    load: Callable[[Order], list[Collated]]
    dealer: dealing.Dealer
    """Of one rank, if the batch is this rank's alone."""
    is_certain: bool
    can_be_cut: bool = True
    loaded: list[Collated] | None = None
    """The pieces of `order`."""
    has_drawn: bool = False
    is_this_ranks_alone: bool = False
    """In training, where the loader shards itself."""

    @property
    def samples(self) -> int:
        return len(self.order.items) if self.can_be_cut or not self.loaded else size_of(self.loaded[0].batch) or 1

    def cut(self, size: int | None, channel: Channel) -> Pieces:
        """Every rank that has a part in the batch calls this."""
        rank = channel.rank if self.dealer.ranks > 1 else 0
        plan = self.dealer.pieces(len(self.order.items), size)
        own = self._pieces(dealing.own_or_stand_in(plan, rank))
        sizes = [list(map(len, spans)) for spans in plan]
        if not (self.is_certain and self.can_be_cut):
            counted = [piece.samples for piece in own if plan[rank]]
            sizes = channel.gather(counted, "loading a batch in pieces") if self.dealer.ranks > 1 else [counted]
        if any(0 in theirs for theirs in sizes):
            return self._without_the_empty(own, plan, sizes, rank)
        return Pieces(own if plan[rank] else [own[0]._replace(samples=0)], sizes, self.can_be_cut)

    def _without_the_empty(
        self, own: list[Piece], plan: list[list[range]], sizes: list[list[int]], rank: int
    ) -> Pieces:
        """A piece has come to nothing. The whole batch tells whether `collate_fn` has only filtered its samples out."""
        (whole,) = self._pieces(self.dealer.pieces(len(self.order.items), WHOLE)[0])
        if not whole.samples:
            return Pieces([], [[] for _ in sizes], False)
        if whole.samples != sum(map(sum, sizes)):
            sizes = [[whole.samples], *([] for _ in sizes[1:])]
            return Pieces([whole._replace(samples=0) if rank else whole], sizes, False)
        if not any(sizes[rank]):
            spans = (span for pair in zip(plan, sizes, strict=True) for span, size in zip(*pair, strict=True) if size)
            own = [self._pieces([next(spans)])[0]._replace(samples=0)]
        own = [piece for piece in own if piece.batch is not None]
        return Pieces(own, [list(filter(None, theirs)) for theirs in sizes], True)

    def _pieces(self, spans: list[range]) -> list[Piece]:
        """Each time anew, since a step may change its batch in place."""
        loaded, self.loaded = self.loaded, None
        if loaded is None or spans != self.order.spans:
            loaded = self.load(self.order._replace(spans=spans))
        self.has_drawn |= any(each.has_drawn for each in loaded)
        return [
            Piece(each.batch, self._count(each, span), span.start) for each, span in zip(loaded, spans, strict=True)
        ]

    def _count(self, collated: Collated, span: range) -> int:
        if collated.batch is None:
            return 0
        return len(span) - collated.left_out if self.can_be_cut else size_of(collated.batch) or 1
