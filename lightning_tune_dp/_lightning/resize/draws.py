"""Whether a fit's steps or loaders draw random numbers, which on other ranks would be others."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_tune_dp._lightning.data import loaders
from lightning_tune_dp._lightning.data.collating import generators_among
from lightning_tune_dp._lightning.data.loader_copies import for_one_use
from lightning_tune_dp._lightning.data.passes import PassLoader
from lightning_tune_dp._lightning.effects.of_data import record_of_data
from lightning_tune_dp._lightning.internals import data as lightning_data
from lightning_tune_dp._lightning.internals.position import Position
from lightning_tune_dp._lightning.step.parts import Parts
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest


class Draws:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._has_seen_some = parts, False

    @property
    def _loaders(self) -> list[Any]:
        return [
            each for each in lightning_data.loaders_of(self._parts.trainer.fit_loop) if isinstance(each, PassLoader)
        ]

    @cached_property
    def _generators(self) -> dict[int, Any]:
        return generators_among([(each.original.dataset, each.original.collate_fn) for each in self._loaders])

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Around a step. An epoch's first also shuffles, so it counts only if it is the only one."""
        trainer, device = self._parts.trainer, self._parts.call.device
        is_telling = not self._has_seen_some and (Position(trainer).batches_done or trainer.num_training_batches == 1)
        before = RandomState.capture(device, self._generators) if is_telling else None
        yield
        self._has_seen_some |= before is not None and RandomState.capture(device, self._generators) != before

    def are_there_any(self) -> bool:
        parts, draws = self._parts, partial(_draws, self._parts.call.device)
        if self._has_seen_some or parts.noise.has_drawn or parts.plans["train"].has_dropout:
            return True
        if any(draws(each.original, each.latest_indices) for each in self._loaders if each.original.num_workers):
            return True
        held_out = lightning_data.loaders_of(Position(parts.trainer).loops["val"])
        return any(map(draws, filter(loaders.has_indices, map(loaders.original_of, held_out))))


def _draws(device: torch.device, loader: DataLoader[Any], indices: Any = None) -> bool:
    """Loads a batch twice, by default the first. It leaves no trace."""
    held = [loader.dataset, loader.collate_fn, source := loaders.index_source(loader)]
    with randomness.seeded("a test", device, generators_among(held)), record_of_data({"loader": held}) as before:
        batches = list(islice(source, 1)) if indices is None else [indices]
        digests = set(map(digest, for_one_use(loader, batches * 2)))
        before.undo()
    return len(digests) > 1
