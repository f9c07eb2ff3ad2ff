"""A batch that is cut into pieces by index, each of which is collated by itself, with random numbers of its own."""

import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.collating import Collated, generators_in
from lightning_tune_dp._lightning.data.parcels import Parcel
from lightning_tune_dp._lightning.effects import record
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest

_PAIRS_TO_TRY = 6
_MOST_SENT_APART = 16
"""More pieces than that leave a worker as one parcel, which `pin_memory` still looks into."""


class Piece(NamedTuple):
    batch: Any
    samples: int
    """0 if it only stands in."""
    start: int
    """The place of its first sample in the batch, which names it on any number of ranks."""


@dataclass(frozen=True)
class Finished:
    """A training batch that every rank has whole, and of which nothing says where its samples are."""

    batch: Any

    @property
    def samples(self) -> int:
        return size_of(self.batch) or 1


class Samples(Parcel):
    """A stream's batch before it is collated."""

    @classmethod
    def or_their_batch(cls, collate: Callable[[Any], Any], samples: list[Any]) -> Any:
        """If a worker could not send them, the loader would wait for ever."""
        with suppress(Exception):
            own = cls(samples)
            if not get_worker_info() or own.packed:
                return own
        return collate(samples)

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
    is_for_a_rehearsal: bool = False


class PieceMaker(Dataset[Any]):
    """Stands in for a loader's dataset. The loader gives it an `Order` in place of a batch's indices."""

    def __init__(self, loader: DataLoader[Any], device: torch.device, *, pins_noise: bool) -> None:
        """Unless it `pins_noise`, a whole batch that is loaded without a worker draws what it would on one device."""
        self.is_certain = loader.collate_fn is default_collate
        """Whether each piece is just its samples, stacked."""
        self._loader = torch_internals.copy_of_loader(loader, sampler=None, batch_sampler=None, generator=None)
        self._is_batched, self._pins_noise = loader.batch_sampler is not None, pins_noise
        self.lists_samples = self._is_batched or isinstance(loader.sampler, torch.utils.data.BatchSampler)
        self._generators: dict[int, Any] | None = None
        self._has_drawn = False
        self.device = device
        """Whose generator loading may draw from."""

    def init_worker(self, worker_id: int) -> None:
        torch_internals.show_to_worker(self._loader.dataset)
        if self._loader.worker_init_fn is not None:
            self._loader.worker_init_fn(worker_id)
        self._generators = None  # the user's function may have made some
        self.device = randomness.CPU

    @property
    def generators(self) -> dict[int, Any]:
        if self._generators is None:
            self._generators = generators_in(self._loader)
        return self._generators

    def __getitems__(self, order: Order) -> list[Collated] | str:
        if order.is_for_a_rehearsal:
            return self._for_a_rehearsal(order)
        made = [self._load(order, span) for span in order.spans]
        return Parcel(made) if len(made) > _MOST_SENT_APART and get_worker_info() else made

    def _seeded(self, order: Order, span: range) -> Any:
        """A rehearsal compares the ranks' samples, and on each a dataset may have made a generator without a seed."""
        key = order.key, span.start
        return randomness.seeded(key, self.device, self.generators, by_the_key_alone=order.is_for_a_rehearsal)

    def _load(self, order: Order, span: range) -> Collated:
        is_whole = len(span) == len(order.items)
        if is_whole and not get_worker_info():
            with self._seeded(order, span) if self._pins_noise else nullcontext():
                samples = self._samples(order.items, span)
            return Collated(self._loader.collate_fn(samples))

        def load() -> Any:
            samples = self._samples(order.items, span)
            return self._loader.collate_fn(samples) if is_whole else self._collate_a_part(samples)

        if not self._has_drawn:  # seeding takes longer than loading a small piece
            before = RandomState.capture(self.device, self.generators)
            batch = load()
            if RandomState.capture(self.device, self.generators) == before:
                return Collated(batch)
            before.restore(self.device, self.generators)
            self._has_drawn = True
        with self._seeded(order, span):
            return Collated(load(), has_drawn=True)

    def _collate_a_part(self, samples: Any) -> Any:
        """What fails on a part is tried on the whole batch, and raises there if it is a real fault."""
        with suppress(Exception):
            return self._loader.collate_fn(samples)
        return None

    def _samples(self, items: Sequence[Any], span: range) -> Any:
        own, dataset = items[span.start : span.stop], self._loader.dataset
        if not (self._is_batched or isinstance(items, Samples)):
            return dataset[own if self.lists_samples else own[0]]
        if not isinstance(items, Samples):
            own = fetch(own) if (fetch := getattr(dataset, "__getitems__", None)) else [dataset[index] for index in own]
        return own if self.is_certain else _own_copy(own, is_deep=isinstance(items, Samples))

    def _for_a_rehearsal(self, order: Order) -> list[Collated] | str:
        """The first span is the others together. Its samples must have the same augmentation as theirs."""

        def fetch(span: range) -> tuple[Any, bool]:
            with self._seeded(order, span) as has_drawn:
                return self._samples(order.items, span), has_drawn()

        with record.of_data(dataset := {"dataset": self._loader.dataset}) as before:
            first = fetch(order.spans[0])
            if changes := before.results():
                with record.of_data(dataset) as later:
                    is_the_same = digest(first) == digest(fetch(order.spans[0]))
                    is_harmless = is_the_same and all(map(_is_a_note, later.results()))  # as a cache is
                if not is_harmless:
                    before.undo()
                    return f"loading a sample changes `{changes[0].place.name}`"
        samples, have_drawn = map(list, zip(first, *map(fetch, order.spans[1:]), strict=True))
        if any(have_drawn) and self._is_batched and isinstance(samples[0], list):
            samples[0] = [sample for span in order.spans[1:] for sample in fetch(span)[0]]
        if self.is_certain:
            return [Collated(self._collate_a_part(each), has_drawn=any(have_drawn)) for each in samples]
        with self._seeded(order, order.spans[0]) as has_drawn:
            is_sorted = self._sorts(samples[0])
            made, changed = self._collate_and_undo(samples)
            if has_drawn():
                return "`collate_fn` draws random numbers"
        if changed:
            return f"`collate_fn` changes `{changed}`"
        return [Collated(each, 0, any(have_drawn), is_sorted) for each in made]

    def _sorts(self, samples: Any) -> bool:
        """By chance a few samples are often in order, but two give the same batch both ways round only if it sorts."""

        def collated(*pair: Any) -> bytes:
            return digest(self._collate_a_part(list(map(_deep_copy, pair))))

        first, *rest = samples[: _PAIRS_TO_TRY + 1] if isinstance(samples, list) and samples else [None]
        with record.of_data({"collate_fn": self._loader.collate_fn}) as before:
            alike = (each for each in rest if collated(first, each) == collated(each, first))
            is_sorted = any(collated(first, each) != collated(first, first) for each in alike)
            before.undo()
        return is_sorted

    def _collate_and_undo(self, samples: list[Any]) -> tuple[list[Any], str]:
        """What only the first call changes, as a tokenizer's settings, does not count."""
        made, changes, function = [], list[record.Change](), {"collate_fn": self._loader.collate_fn}
        for each in samples:  # each from the same state, as on its own rank, or a vocabulary would pass for a cache
            with record.of_data(function) as at_first:
                again = _own_copy(each, is_deep=False)
                made.append(self._collate_a_part(each))
                if at_first.results():
                    with record.of_data(function) as later:
                        self._collate_a_part(again)
                        changes += later.results()
                at_first.undo()
        return made, changes[0].place.name if changes else ""


def _is_a_note(change: record.Change) -> bool:
    """A list that only grows, such as one of the indices that this rank has read."""
    return change.key is record.WHOLE and type(change.new) is list and len(change.new) > len(change.old)


def _own_copy(samples: Any, *, is_deep: bool) -> Any:
    """`collate_fn` may `pop`, or pad in place. A stream's samples cannot be read anew, so they are copied whole."""
    if not isinstance(samples, list):
        return samples
    return [
        _deep_copy(each) if is_deep else copy.copy(each) if isinstance(each, dict | list) else each for each in samples
    ]


def _deep_copy(value: Any) -> Any:
    """`copy.deepcopy` would copy all of the table that a tensor is a row of."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.clone() if isinstance(value, torch.Tensor) else value.copy()
    if type(value) in (list, tuple):
        return type(value)([each if type(each) in (int, float, str) else _deep_copy(each) for each in value])
    if isinstance(value, dict | UserDict):
        own = copy.copy(value)
        for key, each in value.items():
            own[key] = _deep_copy(each)
        return own
    return value


def as_made(pieces: list[Collated]) -> list[Collated]:
    return pieces


@dataclass
class Uncut:
    """What our loaders give Lightning in place of a batch. How it is cut may change until its step is over."""

    order: Order
    load: Callable[[Order], Any]
    maker: PieceMaker
    loaded: list[Collated] | None = None
    """The pieces of `order`, from a worker."""
    settings: Sequence[dict[str, Any]] = ()
    """The attributes with which it is loaded."""
    is_read_once: bool = False
    """The dataset takes its samples from an iterator, whatever their indices."""
    has_drawn: bool = False
    is_sorted: bool = False
    """As a rehearsal has shown."""
    _before_the_whole: RandomState | None = None

    @property
    def can_be_cut(self) -> bool:
        return self.maker.lists_samples

    @property
    def is_certain(self) -> bool:
        return self.maker.is_certain

    @property
    def samples(self) -> int:
        return len(self.order.items) if self.can_be_cut or not self.loaded else size_of(self.loaded[0].batch) or 1

    def whole(self) -> Any:
        """A second time it draws the same numbers, and leaves no trace of that."""
        sources = self.maker.device, self.maker.generators
        before, now = self._before_the_whole, RandomState.capture(*sources)
        self._before_the_whole = before or now
        if before is not None:
            before.restore(*sources)
        (batch,) = self.pieces([range(len(self.order.items))])
        if before is not None:
            now.restore(*sources)
        return batch

    def pieces(self, spans: list[range]) -> list[Any]:
        loaded, self.loaded = self.loaded, None
        if loaded is None or spans != self.order.spans:
            loaded = self.load(self.order._replace(spans=spans))
        self.has_drawn |= any(each.has_drawn for each in loaded)
        return [each.batch for each in loaded]

    def to_try(self, spans: list[range]) -> list[Any] | str:
        made = self.load(self.order._replace(spans=spans, is_for_a_rehearsal=True))
        if isinstance(made, str):
            return made
        self.has_drawn |= made[0].has_drawn
        self.is_sorted |= made[0].is_sorted
        return [each.batch for each in made]
