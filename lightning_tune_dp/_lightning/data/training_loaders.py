"""Loaders that give every rank the same number of training steps, each with a shared batch or one of its own."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, count, islice, repeat
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader

from lightning_tune_dp._lightning.data import dealing, loaders
from lightning_tune_dp._lightning.data.batches import Slice, size_of
from lightning_tune_dp._lightning.data.collating import Collated, Collator
from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.passes import PassLoader
from lightning_tune_dp._lightning.data.piece_loading import PieceLoading
from lightning_tune_dp._lightning.data.pieces import Finished, Samples
from lightning_tune_dp._lightning.data.streams import Stream
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.transport.channel import Channel


def for_training(
    loader: Any,
    call: Call,
    noise: Noise,
    dealer: dealing.Dealer,
    piece_loading: PieceLoading | None,
    *,
    deal: bool,
) -> loaders.RankLoader:
    deal = not loaders.shards_itself(loader, call) and deal
    sampler = loaders.index_source(loader) if isinstance(loader, DataLoader) else None
    size = getattr(sampler, "batch_size", None)
    if isinstance(size, int):
        # Code that is used to several samples, as with `squeeze()`, must not meet a single one at the end.
        dealer = replace(dealer, smallest=min(size, 2))
    if not (deal and loaders.has_indices(loader)):
        return _StreamedLoader(loader, call, noise, dealer, piece_loading if deal else None, deal=deal)
    if loader.batch_sampler is not None or isinstance(sampler, BatchSampler):
        drop_last = bool(getattr(sampler, "drop_last", False))
        dealer = replace(dealer, may_regroup=type(sampler) is BatchSampler, drop_last=drop_last)
    return _IndexedLoader(loader, call, noise, dealer, piece_loading)


class _Loaded(NamedTuple):
    """What a rank tells the others, where the indices alone do not say what each has."""

    samples: int
    has_batch: bool
    has_ended: bool = False


def _agree(batch: Any, own: _Loaded, channel: Channel) -> Slice | None:
    """Every rank calls this. None once all have run out."""
    everyone = channel.gather(own, "loading a training batch")
    if all(each.has_ended for each in everyone):
        return None
    samples = [each.samples for each in everyone]
    if not any(samples):
        return Slice(None, 0, 0)
    if not all(each.has_batch for each in everyone):
        donor = next(rank for rank, size in enumerate(samples) if size)
        lent = channel.gather(batch if channel.rank == donor else None, "lending a batch")[donor]
        batch = lent if batch is None else batch
    return Slice(batch, samples[channel.rank], sum(samples))


def _size(batch: Any) -> int:
    return 0 if batch is None else size_of(batch) or 1


class _IndexedLoader(PassLoader):
    """Rank 0 reads the user's own sampler, just when one device would, and posts each step's indices to the others."""

    def __init__(
        self,
        loader: DataLoader[Any],
        call: Call,
        noise: Noise,
        dealer: dealing.Dealer,
        piece_loading: PieceLoading | None,
    ) -> None:
        super().__init__(loader, call, noise, piece_loading)
        self._dealer = dealer
        self._topic = f"the indices of {self.name}"
        self._passes = self._read = 0
        self._everyone_reads = False
        self._steps: Iterator[Any] = iter(())
        self._ahead: deque[Any] = deque()
        """On rank 0: the steps that it has posted and not yet asked for itself."""
        self._loading: deque[Any] = deque()
        """The steps whose batches have not come out of the loader yet."""

    def __len__(self) -> int:
        return self._dealer.count_steps(len(self.original))

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        self.noise.has_streams |= self.piece_loading is not None
        self._read, self._everyone_reads = 0, self.noise.has_streams
        self._ahead.clear()
        self._loading.clear()
        attributes = self.begin_pass()
        if self.piece_loading is not None:
            uncut = self.load_pieces(self._start_sampler, self.this_pass and self.this_pass.key, **attributes)
            self._read_up_to(self.deepest)
            return self.counted(uncut)
        collator = Collator(self, counts=True, noise_of=self.call.rank)  # type: ignore[arg-type]
        batches = self.load(self._start_sampler, collator, **attributes)
        self._read_up_to(self.deepest)
        is_certain = self.lists_samples and (not collator.is_custom or self.original.batch_sampler is None)
        return self.counted(self._slice(each, self._loading.popleft(), is_certain) for each in batches)

    def _start_sampler(self) -> Iterator[Any]:
        if self.call.rank == 0 or self._everyone_reads:
            indices = self.read_sampler()
            self._steps = self._dealer.steps(list(each) if self.lists_samples else [each] for each in indices)
        return self._own_indices()

    def _read_up_to(self, steps: int) -> None:
        while self._read < steps and (self.call.rank == 0 or self._everyone_reads):
            with self.noise.shared() if self._everyone_reads else nullcontext():
                parts = next(self._steps, None)
            if self.call.rank == 0:
                self.call.channel.post(self._topic, (self._passes, self._read), parts)
                self._ahead.append(parts)
            self._read += 1

    def _own_indices(self) -> Iterator[Any]:
        call, done = self.call, self.this_pass.done if self.this_pass else 0
        for step in count():
            self._read_up_to(step + 1 + self.deepest - self.depth)  # no rank ever waits for a step that is not due
            parts = call.channel.take(self._topic, (self._passes, step))[0] if call.rank else self._ahead.popleft()
            if parts is None:
                return
            if self.piece_loading is not None:
                whole = [index for part in parts for index in part]
                yield self.piece_loading.order(whole if self.lists_samples else whole[0], done + step)
                continue
            self._loading.append(parts)
            own = dealing.share_of(parts, call.rank).indices
            yield own if self.lists_samples else own[0]

    def _slice(self, collated: Collated, parts: list[Sequence[Any]], is_certain: bool) -> Slice:
        batch, samples = collated.batch, dealing.share_of(parts, self.call.rank).samples
        if is_certain:
            return Slice(batch, samples, sum(map(len, parts)))
        if samples:
            samples = samples - collated.left_out if self.lists_samples and batch is not None else _size(batch)
        own_slice = _agree(batch, _Loaded(samples, batch is not None), self.call.channel)
        assert own_slice is not None
        return own_slice


class _StreamedLoader(Stream):
    """Each rank reads by itself, and all go on until the last has run out."""

    def __init__(
        self,
        loader: Any,
        call: Call,
        noise: Noise,
        dealer: dealing.Dealer,
        piece_loading: PieceLoading | None,
        *,
        deal: bool,
    ) -> None:
        super().__init__(loader, call, noise, piece_loading, deal=deal)
        self._dealer = dealer
        self._started: Iterator[Any] | None = None

    def load_state(self, state: Any) -> None:
        self._started = None
        super().load_state(state)

    def __len__(self) -> int:
        batches = super().__len__()
        if self.dealt is None and not self._dealer.split_batches:  # the number of steps depends on the first batch
            self._started = self.look_at(self.read())
        return self._dealer.count_steps(batches) if self.dealt else batches

    def __iter__(self) -> Iterator[Any]:
        started, self._started = self._started, None
        return self._batches(started or self.read_uncut())

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        batches, loading = self.look_at(batches), self.piece_loading
        if loading is not None and self.dealt:
            yield from (loading.of_samples(each) if isinstance(each, Samples) else Finished(each) for each in batches)
            return
        if loading is not None:
            batches = (
                loading.of_samples(each, self.call.rank).whole() if isinstance(each, Samples) else each
                for each in batches
            )
        ended = repeat((None, _Loaded(0, has_batch=False, has_ended=True)))
        for batch, own in chain(self._own_batches(batches), ended):
            if (own_slice := _agree(batch, own, self.call.channel)) is None:
                return
            yield own_slice

    def _own_batches(self, batches: Iterator[Any]) -> Iterator[tuple[Any, _Loaded]]:
        rank = self.call.rank
        while turn := list(islice(batches, self.call.world_size if self.dealt else 1)):
            batch = turn[min(rank, len(turn) - 1)]
            yield batch, _Loaded(_size(batch) if rank < len(turn) or not self.dealt else 0, batch is not None)
