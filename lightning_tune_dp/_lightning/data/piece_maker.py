"""Loads and collates each piece of a batch by itself, with random numbers of its own. It may do so in a worker."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from lightning_tune_dp._lightning.data import probes, sample_copies
from lightning_tune_dp._lightning.data.batches import size_of
from lightning_tune_dp._lightning.data.collating import Collated, generators_in
from lightning_tune_dp._lightning.data.parcels import Parcel
from lightning_tune_dp._lightning.data.pieces import Order, Samples
from lightning_tune_dp._lightning.effects.branches import Branches
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState

_MOST_SENT_APART = 16
"""More pieces than that leave a worker as one parcel, which `pin_memory` still looks into."""


class PieceMaker(Dataset[Any]):
    """Stands in for a loader's dataset. The loader gives it an `Order` in place of a batch's indices."""

    def __init__(self, loader: DataLoader[Any], device: torch.device, *, pins_noise: bool, loads_once: bool) -> None:
        """Unless it `pins_noise`, a whole batch that is loaded without a worker draws what it would on one device."""
        self.is_certain = loader.collate_fn is default_collate
        """Whether each piece is just its samples, stacked."""
        self._loader = torch_internals.copy_of_loader(loader, sampler=None, batch_sampler=None, generator=None)
        self._is_batched, self._pins_noise = loader.batch_sampler is not None, pins_noise
        self.lists_samples = self._is_batched or isinstance(loader.sampler, torch.utils.data.BatchSampler)
        self._generators: dict[int, Any] | None = None
        self._loads_once, self._has_drawn, self._branches = loads_once, False, Branches()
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
        self._branches.accept(order.tried)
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

        def load() -> Collated:
            samples = self._samples(order.items, span)
            return Collated(self._loader.collate_fn(samples)) if is_whole else self._collate_a_part(order, samples)

        if not (self._has_drawn or self._loads_once):  # seeding takes longer than loading a small piece
            before = RandomState.capture(self.device, self.generators)
            made = load()
            if RandomState.capture(self.device, self.generators) == before:
                return made
            before.restore(self.device, self.generators)
            self._has_drawn = True
        with self._seeded(order, span) as has_drawn:
            return load()._replace(has_drawn=self._has_drawn or has_drawn())

    def _collate_a_part(self, order: Order, samples: Any) -> Collated:
        if self.is_certain:
            return Collated(probes.collated_or_none(self._loader.collate_fn, samples))
        listed = list(samples) if isinstance(samples, list) else []
        with self._branches.entered() as outline:
            batch = probes.collated_or_none(self._loader.collate_fn, samples)
        outline |= {f"samples of {type(each).__name__}" for each in listed}
        outline.add(f"a row for each: {size_of(batch) == len(listed)}")
        return Collated(batch, outline=frozenset(outline - order.tried))

    def _samples(self, items: Sequence[Any], span: range) -> Any:
        own, dataset = items[span.start : span.stop], self._loader.dataset
        if not (self._is_batched or isinstance(items, Samples)):
            return dataset[own if self.lists_samples else own[0]]
        if not isinstance(items, Samples):
            own = fetch(own) if (fetch := getattr(dataset, "__getitems__", None)) else [dataset[index] for index in own]
        if self.is_certain:
            return own
        return sample_copies.deep(own) if isinstance(items, Samples) else sample_copies.shallow(own)  # read only once

    def _for_a_rehearsal(self, order: Order) -> list[Collated] | str:
        """The first span is the others together. Its samples must have the same augmentation as theirs."""

        def fetch(span: range) -> tuple[Any, bool]:
            with self._seeded(order, span) as has_drawn:
                return self._samples(order.items, span), has_drawn()

        collate = self._loader.collate_fn
        first, changed = probes.loaded_and_changed(self._loader.dataset, lambda: fetch(order.spans[0]))
        if changed:
            return f"loading a sample changes `{changed}`"
        samples, have_drawn = map(list, zip(first, *map(fetch, order.spans[1:]), strict=True))
        if any(have_drawn) and self._is_batched and isinstance(samples[0], list):
            samples[0] = [sample for span in order.spans[1:] for sample in fetch(span)[0]]
        if self.is_certain:
            return [Collated(probes.collated_or_none(collate, each), has_drawn=any(have_drawn)) for each in samples]
        with self._seeded(order, order.spans[0]) as has_drawn:
            is_sorted = probes.sorts(collate, samples[0])
            made, changed = probes.collated_and_changed(collate, samples)
            if has_drawn():
                return "`collate_fn` draws random numbers"
        if changed:
            return f"`collate_fn` changes `{changed}`"
        return [Collated(each, 0, any(have_drawn), is_sorted) for each in made]


def as_made(pieces: list[Collated]) -> list[Collated]:
    return pieces
