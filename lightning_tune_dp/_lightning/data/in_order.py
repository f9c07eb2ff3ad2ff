"""Whether a batch depends on those that were loaded before it, as with a cursor or a vocabulary that grows."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.data.attributes import Attributes
from lightning_tune_dp._lightning.data.collating import generators_in
from lightning_tune_dp._lightning.effects.of_data import record_of_data
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.transport.digests import digest


def must_be_loaded_in_order(loader: DataLoader[Any], device: torch.device) -> bool:
    """It leaves no trace. A dataset for workers is not tried, since it may open its files at the first sample."""
    if loader.num_workers:
        return False
    if Attributes(loader).has_an_iterator:
        return True
    with suppress(Exception):  # its keys are no numbers, or a real fault comes again in the evaluation
        size = min(loader.batch_size or 8, len(loader.dataset) // 2)  # type: ignore[arg-type]
        first, second = (0, 1) if loader.batch_sampler is None else ([*range(size)], [*range(size, 2 * size)])
        alone, has_changed = _last_of(loader, device, [second])
        return has_changed and _last_of(loader, device, [first, second])[0] != alone
    return False


def _last_of(loader: DataLoader[Any], device: torch.device, batches: list[Any]) -> tuple[bytes, bool]:
    """Its digest, and whether loading has changed anything."""
    generators = generators_in(loader)
    with record_of_data({"dataset": loader.dataset, "collate_fn": loader.collate_fn}) as before:
        try:
            for indices in batches:
                with randomness.seeded("a test", device, generators):
                    (batch,) = loaders.for_a_test(loader, [indices])
            return digest(batch), bool(before.results())
        finally:
            before.undo()
