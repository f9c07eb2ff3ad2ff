"""A test batch of a loader: what it holds, and whether it changes later ones, as with a cursor or a new word."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data.attributes import Attributes
from lightning_tune_dp._lightning.data.collating import generators_in
from lightning_tune_dp._lightning.data.loader_copies import for_one_use
from lightning_tune_dp._lightning.data.probes import collated_or_none
from lightning_tune_dp._lightning.effects.of_data import record_of_data
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.transport.digests import digest

REASON = "loading a batch changes what the later ones are"


class Tried(NamedTuple):
    must_be_read_in_order: bool
    samples: bytes = b""
    """A digest, under a seed that is always the same."""


def try_out(loader: DataLoader[Any], device: torch.device) -> Tried:
    """The samples reach to both ends of the dataset, where one that reshuffles itself does so. That is then undone."""
    if Attributes(loader).has_an_iterator:
        return Tried(True)
    with suppress(Exception):  # its keys are no numbers, or a real fault comes again when it is read
        last = (length := len(loader.dataset)) - 1  # type: ignore[arg-type]
        size = max(min(loader.batch_size or 8, length // 3), 1)
        between, second = (last * each // (size - 1) for each in range(1, size - 1)), [*range(size, 2 * size)]
        ends = [0, *(each for each in between if each not in second), last]  # a `collate_fn` may use a sample up
        earlier, later = (ends, second[0]) if loader.batch_sampler is None else ([ends], second)
        if not loader.num_workers:
            return _try_here(loader, device, earlier, later)
        here = for_one_use(loader, [], num_workers=0, timeout=0, sampler=None, generator=None)
        batched = torch_internals.copy_of_loader(loader, batch_sampler=[])
        (tried,) = for_one_use(batched, [[]], collate_fn=partial(_in_a_worker, here, earlier, later))
        return Tried(*tried)
    return Tried(False)


def _in_a_worker(loader: DataLoader[Any], earlier: list[Any], later: Any, _: object) -> Tried:
    return _try_here(loader, randomness.CPU, earlier, later)


def _try_here(loader: DataLoader[Any], device: torch.device, earlier: list[Any], later: Any) -> Tried:
    samples, has_changed = _last_of(loader, device, earlier)
    depends = has_changed and _last_of(loader, device, [*earlier, later])[0] != _last_of(loader, device, [later])[0]
    return Tried(depends, samples)


def _last_of(loader: DataLoader[Any], device: torch.device, batches: list[Any]) -> tuple[bytes, bool]:
    """Its digest, and whether loading has changed anything."""
    generators = generators_in(loader)

    def collate(samples: Any) -> Any:
        """Images of different sizes may never meet in a real batch."""
        return samples if (batch := collated_or_none(loader.collate_fn, samples)) is None else batch

    with record_of_data({"dataset": loader.dataset, "collate_fn": loader.collate_fn}) as before:
        try:
            for indices in batches:
                with randomness.seeded("a test", device, generators):
                    (batch,) = for_one_use(loader, [indices], collate_fn=collate)
            return digest(batch), bool(before.results())
        finally:
            before.undo()
