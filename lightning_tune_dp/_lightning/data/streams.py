"""Data that can only be read from start to end: iterable datasets, and loaders that iterate in a way of their own.

Every rank reads all of it, with the same random numbers, so that a stream that shuffles does so alike on all.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from torch.utils.data import DataLoader, default_collate, get_worker_info

from lightning_tune_dp._lightning.data import loaders, probes, sharding_streams
from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.piece_loading import PieceLoading
from lightning_tune_dp._lightning.data.pieces import Samples
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._upstream import replaced


class _Uncollated:
    """Stands in for a stream's `collate_fn`, and leaves that to the rank's own process wherever it can be left."""

    def __init__(self, collate: probes.Collate) -> None:
        self._collate = collate
        self._needs_its_worker = False if collate is default_collate else None

    def __call__(self, samples: list[Any]) -> Any:
        if not get_worker_info():
            return Samples(samples)
        if self._needs_its_worker is None:
            self._needs_its_worker = probes.needs_its_worker(self._collate, samples)
        with suppress(Exception):  # if a worker could not send them, the loader would wait for ever
            if not self._needs_its_worker and (own := Samples(samples)).packed:
                return own
        return self._collate(samples)


class Stream(loaders.RankLoader):
    def __init__(
        self, original: Any, call: Call, noise: Noise, piece_loading: PieceLoading | None, *, deal: bool
    ) -> None:
        """Without `deal` it is left alone: each rank takes what it reads, with random numbers of its own."""
        super().__init__(original, call, noise, piece_loading)
        lengths = call.channel.gather(loaders.length_of(original), "comparing loaders")
        self.length = None if None in lengths else max(length or 0 for length in lengths)
        self.dealt = None if deal and len(set(lengths)) == 1 else False
        self.left_alone, self._follows_rank_0 = not deal, False
        self.source = torch_internals.copy_of_loader(original) if loaders.is_plain(original) else original
        batches_samples = isinstance(original, DataLoader) and original.batch_sampler is not None
        self.collates = batches_samples and type(original).__iter__.__module__.startswith(("torch.", "torchdata."))
        self._changes = ExitStack()
        noise.has_streams |= deal
        if loaders.is_stateful(original):  # Lightning looks for these without calling `__getattr__`
            self.state_dict, self.load_state_dict = original.state_dict, self.load_state

    def load_state(self, state: Any) -> None:
        self.original.load_state_dict(state)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("this loader has no length")
        return self.length

    def read(self, collate_fn: Callable[..., Any] | None = None) -> Iterator[Any]:
        """Starts the loader now, and reads nothing before it is asked to."""
        self._changes.close()
        if self.source is not self.original and not torch_internals.has_live_workers(self.source):
            self.source = torch_internals.copy_of_loader(self.original)  # a hook may have replaced its `collate_fn`
        if (seeding := vars(self).get("worker_init_fn")) is not None:  # Lightning has set it
            seeding = seeding if self.left_alone else lightning_data.as_on_rank_0(seeding)
            self._changes.enter_context(replaced(self.source, "worker_init_fn", seeding))
        with self.noise.shared(), replaced(self.source, "collate_fn", collate_fn) if collate_fn else nullcontext():
            batches = loaders.drain(iter(self.source))
        return self._with_noise(batches)

    def read_uncut(self) -> Iterator[Any]:
        """`Samples`, if there are to be pieces and it can give them."""
        if self.piece_loading is None or not self.collates:
            return self.read()
        self.piece_loading.start_pass(self.original)
        return self.read(_Uncollated(self.original.collate_fn))

    def _with_noise(self, batches: Iterator[Any]) -> Iterator[Any]:
        is_apart = self.left_alone and self.call.world_size > 1
        apart = partial(self.noise.apart, "reading", self.call.rank)
        return loaders.read_within(batches, apart if is_apart else lambda _: self.noise.shared())

    def look_at(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Settles whether the batches are to be dealt out, and returns them all."""
        if self.dealt is not None:
            return self._of_rank_0(batches) if self._follows_rank_0 else batches
        self.dealt, batches = self.starts_alike(batches)
        name = type(getattr(self.original, "dataset", self.original)).__name__
        if self.dealt:
            how = "is the same on every rank, so each rank reads all of it and keeps its own part"
        elif sharding_streams.shards_itself(self.original, self.call):
            how = "asks for its rank, so it is assumed to shard itself and is not divided further"
        else:
            how = "draws random numbers that the global seed does not control, so all ranks take what rank 0 reads"
            self.dealt = self._follows_rank_0 = True
            batches = self._of_rank_0(batches)
        if self.call.rank == 0 and self.call.world_size > 1 and isinstance(self.original, DataLoader):
            log.info("%s %s.", name, how)
        return batches

    def _of_rank_0(self, batches: Iterator[Any]) -> Iterator[Any]:
        while taken := self.call.channel.broadcast(list(islice(batches, 1)), "sending a stream's batch"):
            yield taken[0]

    def starts_alike(self, batches: Iterator[Any]) -> tuple[bool, Iterator[Any]]:
        first = list(islice(batches, 1))
        own = digest([list(each) if isinstance(each, Samples) else each for each in first])
        return len(set(self.call.channel.gather(own, "comparing first batches"))) == 1, chain(first, batches)

    def close(self) -> None:
        super().close()
        self._changes.close()
        torch_internals.stop_workers(self.source)
