"""The rest of a pass over a training loader, which other ranks can take up without reading its sampler again."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.data.loader_copies import with_indices
from lightning_tune_dp._lightning.data.noise import Noise
from lightning_tune_dp._lightning.data.piece_loading import PieceLoading
from lightning_tune_dp._lightning.data.worker_copies import WorkerCopies
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState

T = TypeVar("T")
_END = object()


@dataclass
class Rest:
    done: int
    key: object
    """What the random numbers of its pieces follow from."""
    indices: Iterator[Any]
    """The live iterator of the user's sampler, which stays on rank 0."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Rest, (self.done, self.key, iter(()))


class PassLoader(loaders.IndexedLoader):
    """Keeps track of the batches of indices that have been read and not yet trained on."""

    def __init__(self, original: DataLoader[Any], call: Call, noise: Noise, piece_loading: PieceLoading | None) -> None:
        super().__init__(original, call, noise, piece_loading)
        self.lists_samples = original.batch_sampler is not None or isinstance(original.sampler, BatchSampler)
        self.largest_batch = 1
        self.latest_indices: Any = None
        self.name = f"loader {call.channel.new_topic()}"
        self.next_pass: Rest | None = None
        self.this_pass: Rest | None = None
        """If it was begun by other ranks."""
        self.workers: WorkerCopies | None = None
        self._done = 0
        self._unread: Iterator[Any] = iter(())
        self._untrained: deque[Any] = deque()

    def rest(self) -> Rest:
        indices = chain(list(self._untrained), self._unread)
        return Rest(self._done, self.piece_loading and self.piece_loading.key_of_the_pass, indices)

    def begin_pass(self) -> dict[str, Any]:
        """Returns what a copy of the loader needs for it."""
        self.this_pass, self.next_pass = self.next_pass, None
        self._done = self.this_pass.done if self.this_pass else 0
        self._untrained.clear()
        if self.workers is not None:
            self.workers.note(self.original)
        if self.this_pass is None:
            return {}
        return {"generator": torch.Generator().manual_seed(randomness.seed_from_torch())}  # its seed has been drawn

    def read_sampler(self) -> Iterator[Any]:
        rest = self.this_pass
        self._unread = rest.indices if rest else loaders.drain(iter(loaders.index_source(self.original)))
        indices = map(self._note, self._unread)
        is_for_all = rest is not None and self.noise.has_streams and self.call.world_size > 1
        return self._drawing_for_all(indices) if is_for_all else indices

    def _note(self, batch: Any) -> Any:
        self.latest_indices = copy.copy(batch)
        self._untrained.append(self.latest_indices)
        if self.lists_samples and hasattr(batch, "__len__"):
            self.largest_batch = max(self.largest_batch, len(batch))
        return batch

    def _drawing_for_all(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Where all ranks would read the sampler to keep their random numbers alike, rank 0 sends its own."""
        channel, topic = self.call.channel, f"what {self.name} has drawn"
        batch: Any = [0]
        device = self.call.device
        for step in count():
            if self.call.rank:
                ((has_ended, state),) = channel.take(topic, (step,))
                if state is not None:
                    state.restore(device)
            else:
                before, batch, after = RandomState.capture(device), next(indices, _END), RandomState.capture(device)
                channel.post(topic, (step,), (has_ended := batch is _END, None if after == before else after))
            if has_ended:
                return
            yield batch

    def counted(self, batches: Iterable[T]) -> Iterator[T]:
        def count_one(batch: T) -> T:
            self._done += 1
            if self._untrained:
                self._untrained.popleft()
            return batch

        return map(count_one, batches)


class UndividedLoader(PassLoader):
    """For one rank on which Lightning runs as it does on one device, until others join."""

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        attributes = self.begin_pass() | {"in_order": True}
        if self._source is None or not torch_internals.has_live_workers(self._source):
            indices = loaders.Indices(self.read_sampler)
            self._source = with_indices(self.as_lightning_left_it(), indices, **attributes)
        return self.counted(loaders.drain(iter(self._source)))
