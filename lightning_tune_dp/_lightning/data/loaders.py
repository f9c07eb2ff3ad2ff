"""What stands between Lightning's loops and the user's loaders: the part common to training and evaluation."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from itertools import count, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_tune_dp._lightning.data import in_order
from lightning_tune_dp._lightning.data.collating import Collated, Collator
from lightning_tune_dp._lightning.data.loader_copies import with_indices
from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.piece_loading import PieceLoading
from lightning_tune_dp._lightning.data.pieces import Order
from lightning_tune_dp._lightning.data.uncut import Uncut
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.internals import torch_internals


def length_of(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None


def drain(iterator: Iterator[Any]) -> Iterator[Any]:
    """A `for` would call `iter` again, and a loader that is its own iterator starts over at that."""
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item


def read_within(batches: Iterator[Any], context_at: Callable[[int], AbstractContextManager[Any]]) -> Iterator[Any]:
    """Each batch is read in the context for its position, and handed on outside it."""
    for position in count():
        with context_at(position):
            taken = list(islice(batches, 1))
        if not taken:
            return
        yield taken[0]


def take(iterator: Iterator[Any], limit: float) -> Iterator[Any]:
    return iterator if limit == math.inf else islice(iterator, int(limit))


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def is_plain(loader: Any) -> bool:
    """Whether it yields what its `collate_fn` makes, and a copy of it can be read in its place."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__ and not is_stateful(loader)


def has_indices(loader: Any) -> bool:
    """Whether a rank can load some of the samples without reading the others."""
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def index_source(loader: DataLoader[Any]) -> Any:
    """With `batch_size=None` each index stands for a whole batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_joined_batches(given: Any, count: int) -> Any:
    """Copies of the loaders, whose batch is what `count` ranks take together under Lightning's DDP."""
    if type(given) is dict:
        return {name: with_joined_batches(each, count) for name, each in given.items()}
    if type(given) in (list, tuple) and all(isinstance(each, DataLoader) for each in given):
        return type(given)(with_joined_batches(each, count) for each in given)
    if (
        not has_indices(given)
        or type(batches := given.batch_sampler) is not BatchSampler
        or distributed_sampler_of(given)
    ):
        raise ValueError(
            f"The Trainer was written for {count} devices, and the batches of this {type(given).__name__} cannot be "
            f"joined to give the same steps on another number. Give each trial {count} devices."
        )
    size = batches.batch_size * count
    return with_indices(given, BatchSampler(batches.sampler, size, batches.drop_last), batch_size=size)


def distributed_sampler_of(loader: Any) -> DistributedSampler[Any] | None:
    sampler = getattr(loader, "sampler", None)
    samplers = (
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
        sampler,
        getattr(sampler, "sampler", None),
    )
    return next((each for each in samplers if isinstance(each, DistributedSampler)), None)


def shards_itself(loader: Any, call: Call) -> bool:
    """Whether the user has given the loader a DistributedSampler for several ranks. Every rank calls this."""
    if (sampler := distributed_sampler_of(loader)) is None or sampler.num_replicas == 1:
        return False
    ranks = call.channel.gather(sampler.rank, "comparing samplers")
    if len(set(ranks)) == 1 and sampler.num_replicas == call.world_size:
        sampler.rank = call.rank  # it was built before the call, where every rank is still rank 0
    return True


class RankLoader:
    """Lightning iterates over this, and reads the attributes of the user's loader through it."""

    def __init__(self, original: Any, call: Call, noise: Noise, piece_loading: PieceLoading | None) -> None:
        self.original, self.call, self.noise, self.piece_loading = original, call, noise, piece_loading
        self.dealt: bool | None = True
        """False if each rank has data of its own. None for a stream that has not been looked at yet."""

    def __getattr__(self, name: str) -> Any:
        if name in ("original", "_iterator"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def as_lightning_left_it(self) -> DataLoader[Any]:
        """It may have given us a `worker_init_fn`."""
        return torch_internals.copy_of_loader(self.original, worker_init_fn=self.worker_init_fn)

    def can_stand_for(self, loader: Any) -> bool:
        """When Lightning has asked for the loaders again."""
        return loader is self.original and bool(getattr(loader, "persistent_workers", False))

    def close(self) -> None:
        torch_internals.stop_workers(self.original)


def original_of(loader: Any) -> Any:
    return loader.original if isinstance(loader, RankLoader) else loader


class IndexedLoader(RankLoader):
    """Reads a copy of the user's DataLoader that is given this rank's indices."""

    def __init__(self, original: DataLoader[Any], call: Call, noise: Noise, piece_loading: PieceLoading | None) -> None:
        super().__init__(original, call, noise, piece_loading)
        self.depth = original.num_workers * (original.prefetch_factor or 0)
        """How many batches of indices the loader takes ahead of those that it has yielded."""
        self.deepest = max(call.channel.gather(self.depth, "comparing loaders"))
        self._source: DataLoader[Any] | None = None

    @cached_property
    def _tried(self) -> list[in_order.Tried]:
        return self.call.channel.gather(in_order.try_out(self.original, self.call.device), "trying a dataset")

    @property
    def must_be_read_in_order(self) -> bool:
        """Every rank asks this."""
        return any(each.must_be_read_in_order for each in self._tried)

    @property
    def differs_between_ranks(self) -> bool:
        """Every rank asks this. An index may stand for another sample on each, as after `list(set(names))`."""
        return len({each.samples for each in self._tried}) > 1

    def load(self, indices: Callable[[], Iterator[Any]], collator: Collator, **attributes: Any) -> Iterator[Collated]:
        if self._source is None or not torch_internals.has_live_workers(self._source):
            attributes |= {"collate_fn": collator, "worker_init_fn": collator.init_worker, "in_order": True}
            self._source = with_indices(self.original, Indices(indices), **attributes)
        with self.noise.shared():  # it draws a seed for its workers
            return drain(iter(self._source))

    def load_pieces(
        self, orders: Callable[[], Iterator[Order]], key: object = None, **attributes: Any
    ) -> Iterator[Uncut]:
        assert self.piece_loading is not None
        may_be_cut = (self.original.batch_size or math.inf) > self.piece_loading.never_cut
        whole = may_be_cut and self.must_be_read_in_order
        attributes |= self.piece_loading.start_pass(self.as_lightning_left_it(), key, whole=whole)
        if self._source is None or not torch_internals.has_live_workers(self._source):
            attributes |= {"batch_sampler": Indices(orders), "in_order": True}
            self._source = torch_internals.copy_of_loader(self.original, **attributes)
        return map(self.piece_loading.next_ordered, iter(self._source))

    def close(self) -> None:
        super().close()
        torch_internals.stop_workers(self._source)


class Indices:
    def __init__(self, iterate: Callable[[], Iterator[Any]]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()
