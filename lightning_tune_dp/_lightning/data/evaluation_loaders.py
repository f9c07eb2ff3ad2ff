"""Loaders for validation, test and prediction. Batch i, exactly as one device would see it, goes to rank i % N.

Every rank passes through every position, so that `batch_idx` and `limit_val_batches` mean what they do on one device.
"""

import copy
import math
from collections import deque
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data import collating, loaders
from lightning_tune_dp._lightning.data.attributes import Attributes
from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.piece_loading import PieceLoading
from lightning_tune_dp._lightning.data.pieces import Samples
from lightning_tune_dp._lightning.data.streams import Stream
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process.randomness import RandomState

ELSEWHERE = object()
"""Stands for a batch that this rank has not loaded."""


def for_evaluation(
    loader: Any,
    call: Call,
    noise: Noise,
    piece_loading: PieceLoading | None,
    *,
    deal: bool,
    zipped: bool,
) -> "Loader":
    """The positions of loaders that Lightning zips together are not those of the steps, so all ranks read them all."""
    deal = not loaders.shards_itself(loader, call) and deal
    if deal and not zipped and loaders.has_indices(loader) and loaders.length_of(loader) is not None:
        return _IndexedLoader(loader, call, noise, piece_loading)
    return _StreamedLoader(loader, call, noise, piece_loading, deal=deal)


class _IndexedLoader(loaders.IndexedLoader):
    repeated = is_used_up_by_reading = False

    def __init__(self, loader: DataLoader[Any], call: Call, noise: Noise, piece_loading: PieceLoading | None) -> None:
        super().__init__(loader, call, noise, piece_loading)
        self.limit = math.inf
        self.wants_shared = self.shared = 0.0
        """How many of the first batches every rank is to load from the next pass on, and does in this one."""
        self._sampler: Iterator[Any] = iter(())
        self._batches: list[Any] | None = None
        self._passes, self._is_rewound = 0, False

    def __len__(self) -> int:
        return len(self.original)

    def prepare(self, limit: float, *, shared: float) -> None:
        self.limit, self.wants_shared = limit, shared

    def rewind(self) -> bool:
        """Make the next pass repeat this one. Returns whether this one has drawn all that one device would."""
        self._is_rewound = True
        return True

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        self.shared, again, self._is_rewound = self.wants_shared, self._is_rewound, False
        if not again:
            self._batches = None
        own = self._load_own(**({"generator": torch.Generator()} if again else {}))
        if self.deepest:
            self._agreed()
        return self._positions(own, self._passes)

    def _load_own(self, **attributes: Any) -> Iterator[Any]:
        if self.piece_loading is not None:
            return self.load_pieces(self._start_sampler, **attributes)
        collator = collating.Collator(self, counts=False, noise_of=0 if self.shared == math.inf else self.call.rank)  # type: ignore[arg-type]
        return (each.batch for each in self.load(self._start_sampler, collator, **attributes))

    def _start_sampler(self) -> Iterator[Any]:
        if self._batches is None:
            self._sampler = loaders.drain(iter(loaders.index_source(self.original)))
        return self._own_indices()

    def _agreed(self) -> list[Any]:
        """Read at first need and no further than on one device, so that the sampler draws the same random numbers."""
        if self._batches is None:
            wanted = len(self) if self.limit == math.inf else int(self.limit)
            with self.noise.shared():
                batches = map(copy.copy, self._sampler)  # it may refill one list
                own = list(islice(batches, wanted + self.deepest))[:wanted]
            self._batches = self.call.channel.broadcast(own, "dealing out an evaluation")
            lightning_data.tell_prediction_writers(loaders.index_source(self.original), self._batches)
        return self._batches

    def _own_indices(self) -> Iterator[Any]:
        for position, indices in enumerate(self._agreed()):
            if self._is_mine(position):
                yield indices if self.piece_loading is None else self.piece_loading.order(indices, position)

    def _is_mine(self, position: int) -> bool:
        return position < self.shared or position % self.call.world_size == self.call.rank

    def _positions(self, own: Iterator[Any], this_pass: int) -> Iterator[Any]:
        for position in range(len(self._agreed())):
            yield next(own) if self._is_mine(position) and this_pass == self._passes else ELSEWHERE


class _StreamedLoader(Stream):
    shared = wants_shared = math.inf
    must_be_read_in_order = differs_between_ranks = False
    """It is read in order in any case, and its first batch settles whose samples count."""

    def __init__(
        self, loader: Any, call: Call, noise: Noise, piece_loading: PieceLoading | None, *, deal: bool
    ) -> None:
        super().__init__(loader, call, noise, piece_loading, deal=deal)
        self.limit = math.inf
        self.repeated = False
        """Whether it is left alone, although every rank has the same data."""
        self._generators = collating.generators_among([loader, getattr(loader, "generator", None)])
        self._at_start: RandomState | None = None
        self._at_first_batch: RandomState | None = None
        """The hooks at the start may have drawn some numbers in between."""
        self._is_rewound = False
        self._passes, self._is_read, self._had_workers = 0, False, False
        self._first_pass = 1
        """Of this evaluation. Zipped with a longer one, a loader may be read several times."""

    @property
    def is_used_up_by_reading(self) -> bool:
        """As far as shows. A loader that keeps an iterator and has a length, as timm's does, comes round again."""
        if isinstance(self.original, Iterator):
            return True
        held = Attributes(self.original)
        return (self.collates or not self.length) and (held.has_an_iterator or held.has_a_file_or_a_queue)

    def prepare(self, limit: float, *, shared: float) -> None:
        self.limit, self._first_pass = limit, self._passes + 1

    def rewind(self) -> bool:
        """Make the next pass repeat this one. Returns whether this one has drawn all that one device would."""
        assert self._at_start is not None
        own = {} if self.collates or loaders.is_plain(self.original) else getattr(self.original, "__dict__", {})
        if self.length and any(isinstance(each, Iterator) for each in own.values()):  # it comes round to this start
            deque(islice(self._unread, self.length), maxlen=0)
        self._attributes.rewind()
        self._at_start.restore(self.call.device, self._generators)
        if not self._had_workers:
            torch_internals.stop_workers(self.source)
        self._is_rewound, self._first_pass = True, self._passes + 1
        return self._is_read

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        if self._passes == self._first_pass:
            self._had_workers = loaders.is_plain(self.source) and torch_internals.has_live_workers(self.source)
            self._attributes = Attributes(self.original)
            with self.noise.shared():
                self._at_start = RandomState.capture(self.call.device, self._generators)
        self._is_read = False
        with self._attributes.loading():
            self._unread = loaders.read_within(self.read_uncut(), lambda _: self._attributes.loading())
        return self._positions(self._unread, self._passes)

    def _positions(self, batches: Iterator[Any], this_pass: int) -> Iterator[Any]:
        with self.noise.shared():
            if self._is_rewound and self._at_first_batch is not None:
                self._at_first_batch.restore(self.call.device)
            if this_pass == self._first_pass:
                self._at_first_batch, self._is_rewound = RandomState.capture(self.call.device), False
        if self.left_alone:
            self.repeated, batches = self.starts_alike(batches)
        batches, position = self.look_at(batches), 0
        while this_pass == self._passes and (taken := list(islice(batches, 1))):
            position += 1
            self._is_read = position >= self.limit
            yield (
                self.piece_loading.of_samples(taken[0])
                if self.piece_loading and isinstance(taken[0], Samples)
                else taken[0]
            )
        self._is_read = True
        # Lightning closes a loader's books only on ranks that have had something from it.
        missing = (self.length or 1) - position if this_pass != self._passes or not self.dealt else 0
        yield from repeat(ELSEWHERE, missing)


Loader = _IndexedLoader | _StreamedLoader
