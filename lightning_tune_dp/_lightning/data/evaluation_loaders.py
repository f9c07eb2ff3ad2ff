"""Loaders for validation, test and prediction. Batch i, exactly as one device would see it, goes to rank i % N.

Every rank passes through every position, so that `batch_idx` and `limit_val_batches` mean what they do on one device.
"""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data import loaders, streams
from lightning_tune_dp._lightning.internals import lightning_internals
from lightning_tune_dp._ranks.call import Call

ELSEWHERE = object()
"""Stands for a batch that this rank has not loaded."""


def for_evaluation(loader: Any, call: Call, *, deal: bool, read_all: bool) -> loaders.RankLoader:
    """`read_all` is for loaders that Lightning zips together, whose own positions are not those of the steps."""
    deal = not loaders.shards_itself(loader, call) and deal
    if deal and not read_all and loaders.has_indices(loader) and streams.length_of(loader) is not None:
        return _IndexedLoader(loader, call)
    return _StreamedLoader(loader, call, deal=deal)


class _IndexedLoader(loaders.RankLoader):
    def __init__(self, loader: DataLoader[Any], call: Call) -> None:
        super().__init__(loader, call)
        self.dealt = True
        self._batches: list[Any] | None = None
        own = loaders.Indices(self._own, lambda: len(range(call.seat.rank, len(self), call.seat.world_size)), None)
        self.source = loaders.with_indices(loader, own)
        self.source.in_order = True

    def _agreed(self) -> list[Any]:
        """Made at first need, so that the sampler draws its random numbers when it would on one device."""
        if self._batches is None:
            indices = loaders.index_source(self.original)
            mine = list(islice(indices, len(self))) if self.call.seat.rank == 0 else []
            self._batches = self.call.channel.gather(mine)[0]
            lightning_internals.tell_prediction_writers(indices, self._batches)
        return self._batches

    def _own(self) -> Iterator[Any]:
        yield from self._agreed()[self.call.seat.rank :: self.call.seat.world_size]

    def __iter__(self) -> Iterator[Any]:
        self._batches = None
        return self._positions(iter(self.source))

    def _positions(self, own: Iterator[Any]) -> Iterator[Any]:
        for position in range(len(self._agreed())):
            yield next(own) if position % self.call.seat.world_size == self.call.seat.rank else ELSEWHERE


class _StreamedLoader(loaders.RankLoader):
    def __init__(self, loader: Any, call: Call, *, deal: bool) -> None:
        super().__init__(loader, call)
        self._untouched = not deal
        self.dealt = None if deal else False
        self.use_longest_length()

    def __iter__(self) -> Iterator[Any]:
        if self._untouched:
            self.repeated, batches = streams.starts_alike(iter(self.source), self.call.channel)
        else:
            batches = self.read_stream()
        if self.length is not None:
            return islice(chain(batches, repeat(ELSEWHERE)), self.length)
        # Lightning closes a loader's books only on ranks that have had something from it.
        return chain(list(islice(batches, 1)) or [ELSEWHERE], batches)
