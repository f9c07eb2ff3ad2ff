"""What stands between Lightning's loops and the user's loaders: the part common to training and evaluation."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_tune_dp._lightning.data import streams
from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.internals import torch_internals


def has_indices(loader: Any) -> bool:
    """Whether a rank can load some of the samples without reading the others."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def index_source(loader: DataLoader[Any]) -> Any:
    """With `batch_size=None` each index stands for a whole batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_indices(loader: DataLoader[Any], indices: Iterable[Any]) -> DataLoader[Any]:
    return torch_internals.copy_of_loader(
        loader, **{"sampler" if loader.batch_sampler is None else "batch_sampler": indices}
    )


def distributed_sampler_of(loader: Any) -> DistributedSampler[Any] | None:
    samplers = (getattr(getattr(loader, "batch_sampler", None), "sampler", None), getattr(loader, "sampler", None))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def shards_itself(loader: Any, call: Call) -> bool:
    """Whether the user has given the loader a DistributedSampler. Every rank calls this."""
    if (sampler := distributed_sampler_of(loader)) is None:
        return False
    if len(set(call.channel.gather(sampler.rank))) == 1 and sampler.num_replicas == call.seat.world_size:
        sampler.rank = call.seat.rank  # it was built before the call, where every rank is still rank 0
    return True


class Indices:
    """A sampler made of two functions."""

    def __init__(self, iterate: Callable[[], Iterator[Any]], length: Callable[[], int], sampler: Any) -> None:
        self._iterate, self._length = iterate, length
        self.sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()

    def __len__(self) -> int:
        return self._length()


class RankLoader:
    """Lightning iterates over this. It still reads and sets the attributes of the user's loader."""

    def __init__(self, original: Any, call: Call) -> None:
        self.original = original
        self.source = original
        """What is really read: the original, or a copy of it with this rank's indices."""
        self.visible = original
        """What `trainer.train_dataloader` and its like show. A rank may read it alone."""
        self.call = call
        self.dealt: bool | None = None
        """False if each rank has data of its own. None for a stream that has not been looked at yet."""
        self.repeated = False
        """Whether it is left alone, although every rank has the same data."""
        self.length = streams.length_of(original)
        self._own_worker_init_fn = getattr(original, "worker_init_fn", None)

    def __getattr__(self, name: str) -> Any:
        if name in ("original", "source", "_iterator"):
            raise AttributeError(name)
        return getattr(self.source if name in ("state_dict", "load_state_dict") else self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "worker_init_fn":
            # Lightning's seeds each rank's workers apart, but all ranks must find the same order in a stream.
            if self.dealt is None:
                value.keywords["rank"] = 0
            self.source.worker_init_fn = value
        else:
            super().__setattr__(name, value)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("this loader has no length")
        return self.length

    def use_longest_length(self) -> None:
        lengths = self.call.channel.gather(self.length)
        self.length = None if None in lengths else max(length or 0 for length in lengths)
        if len(set(lengths)) > 1:
            self.dealt = False

    def read_stream(self) -> Iterator[Any]:
        """The batches of a loader without indices. Settles whether they are to be dealt out."""
        batches = streams.read_in_step(self.source, self.call.channel)
        if self.dealt is None:
            self.dealt, batches = streams.starts_alike(batches, self.call.channel)
            name = type(getattr(self.original, "dataset", self.original)).__name__
            if self.call.seat.rank == 0 and not self.dealt:
                log.info(
                    "%s starts with a different batch on each rank, so it is taken to shard itself and is left alone. "
                    "If it only shuffles with a generator that is not seeded, each sample is seen %d times an epoch.",
                    name,
                    self.call.seat.world_size,
                )
            elif self.call.seat.rank == 0 and isinstance(self.original, DataLoader):
                log.info("%s is the same on every rank, so each rank reads all of it and keeps its own part.", name)
        return batches

    def close(self) -> None:
        torch_internals.stop_workers(self.source)
        torch_internals.stop_workers(self.visible)
        if getattr(self.original, "worker_init_fn", None) is not self._own_worker_init_fn:
            self.original.worker_init_fn = self._own_worker_init_fn
