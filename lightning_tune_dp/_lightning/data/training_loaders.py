"""Loaders that give every rank the same number of training steps, and each step's weight."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from lightning_tune_dp._lightning.data import dealing, loaders, streams
from lightning_tune_dp._ranks.call import Call


@dataclass(frozen=True)
class Step:
    batch: Any
    weight: float
    """0 if the batch is only a stand-in."""


def for_training(loader: Any, call: Call, *, deal: bool, split_batches: bool, smallest: int) -> loaders.RankLoader:
    deal = not loaders.shards_itself(loader, call) and deal
    ranks = call.seat.world_size
    size = batch_size_of(loader)
    smallest = min(smallest, size or smallest)
    if deal and split_batches and size is not None and size < ranks:
        raise ValueError(
            f"`split_batches=True` divides each batch among {ranks} ranks, but the training loader has "
            f"`batch_size={size}`. Pass `batch_size={ranks}` or more, use fewer devices, or leave out `split_batches`."
        )
    if deal and loaders.has_indices(loader) and loader.batch_sampler is not None:
        plain = type(loader.batch_sampler) is BatchSampler
        drop_last = bool(getattr(loader.batch_sampler, "drop_last", False))
        return _IndexedLoader(loader, call, dealing.Dealer(ranks, split_batches, smallest, plain, drop_last))
    if deal and loaders.has_indices(loader) and not split_batches:
        return _IndexedLoader(loader, call, dealing.Dealer(ranks, split_batches=False))
    return _StreamedLoader(loader, call, dealing.Dealer(ranks, split_batches, smallest), deal=deal)


def batch_size_of(loader: Any) -> int | None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", getattr(loader, "batch_size", None))
    return size if isinstance(size, int) else None


class _IndexedLoader(loaders.RankLoader):
    """Rank 0 reads the user's own sampler, just when one device would, and tells the others each step's indices."""

    def __init__(self, loader: DataLoader[Any], call: Call, dealer: dealing.Dealer) -> None:
        super().__init__(loader, call)
        self.dealt = True
        self._dealer = dealer
        self._weights: deque[float] = deque()
        self.length = None if self.length is None else dealer.count_steps(self.length)
        self.source = loaders.with_indices(loader, loaders.Indices(self._agreed, self.__len__, loader.sampler))
        self.source.in_order = True  # the weights queue up in that order
        self.visible = loaders.with_indices(loader, loaders.Indices(self._alone, self.__len__, loader.sampler))

    def _steps(self) -> Iterator[Any]:
        indices = loaders.index_source(self.original)
        return self._dealer.steps([index] if self.original.batch_sampler is None else list(index) for index in indices)

    def _mine(self, parts: Any) -> tuple[Any, float]:
        share = dealing.share_of(parts, self.call.seat.rank, self.call.seat.world_size)
        return share.samples[0] if self.original.batch_sampler is None else share.samples, share.weight

    def _alone(self) -> Iterator[Any]:
        return (self._mine(parts)[0] for parts in self._steps())

    def _agreed(self) -> Iterator[Any]:
        steps = self._steps() if self.call.seat.rank == 0 else iter(())
        while (parts := self.call.channel.broadcast(next(steps, None))) is not None:
            indices, weight = self._mine(parts)
            self._weights.append(weight)
            yield indices

    def __iter__(self) -> Iterator[Step]:
        self._weights.clear()
        return (Step(batch, self._weights.popleft()) for batch in self.source)


class _StreamedLoader(loaders.RankLoader):
    """Each rank reads by itself, and all go on until the last has run out."""

    def __init__(self, loader: Any, call: Call, dealer: dealing.Dealer, *, deal: bool) -> None:
        super().__init__(loader, call)
        self._dealer = dealer
        self._untouched = not deal
        self._started: Iterator[Any] | None = None
        self.dealt = None if deal else False
        self.use_longest_length()

    def __len__(self) -> int:
        batches = super().__len__()
        if self.dealt is None:  # Lightning asks before it iterates, and the answer depends on the first batch
            self._started = self.read_stream()
        return self._dealer.count_steps(batches) if self.dealt else batches

    def __iter__(self) -> Iterator[Step]:
        batches, self._started = self._started or (iter(self.source) if self._untouched else self.read_stream()), None
        return self._in_lockstep(self._deal(batches) if self.dealt else ((batch, 1) for batch in batches))

    def _deal(self, batches: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        """This rank's batch for each step, and its number of samples: 0 for a stand-in."""
        rank, ranks = self.call.seat.rank, self.call.seat.world_size
        if not self._dealer.split_batches:
            while turn := list(islice(batches, ranks)):
                yield (turn[rank], streams.size_of(turn[rank]) or 1) if rank < len(turn) else (turn[-1], 0)
            return
        for batch in batches:
            if (size := streams.size_of(batch)) is None:
                raise TypeError(
                    f"`split_batches=True` divides a stream's batches by the rows of their tensors, but a "
                    f"{type(batch).__name__} has none. Yield tensors or arrays, or leave out `split_batches`."
                )
            share = dealing.share_of(dealing.split(range(size), ranks, self._dealer.smallest), rank, ranks)
            assert isinstance(share.samples, range)
            yield streams.rows_of(batch, share.samples, size), len(share.samples) if share.weight else 0

    def _in_lockstep(self, own: Iterator[tuple[Any, int]]) -> Iterator[Step]:
        channel, stand_in = self.call.channel, None
        for position, (batch, size) in enumerate(chain(own, iter(lambda: (None, 0), None))):
            sizes = channel.gather(size)
            if not any(sizes):
                return
            if position == 0 and not all(sizes):
                donor = next(rank for rank, other in enumerate(sizes) if other)
                stand_in = channel.gather(batch if channel.rank == donor else None)[donor]
            if size:
                stand_in = batch
            yield Step(stand_in, size * len(sizes) / sum(sizes))
