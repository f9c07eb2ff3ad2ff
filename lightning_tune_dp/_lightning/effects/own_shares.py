"""Hooks that gather by themselves find the containers as plain DDP would leave them, with this rank's entries only."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_tune_dp._lightning.effects import walk
from lightning_tune_dp._lightning.effects.merging import Merged
from lightning_tune_dp._lightning.effects.record import holds
from lightning_tune_dp._ranks.transport.channel import Channel

_ARRAYS = (torch.Tensor, np.ndarray)


class OwnShares:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._merged: dict[int, Merged] = {}

    def remember(self, merged: list[Merged]) -> None:
        self._merged = {id(each.container): each for each in [*self._still_whole(), *merged]}

    def _still_whole(self) -> list[Merged]:
        return [each for each in self._merged.values() if holds(each.container, each.whole)]

    @contextmanager
    def shown(self, *, to_torch: bool) -> Iterator[bool]:
        """Yields whether this rank has been lent entries, because `torch.cat` and its like refuse an empty list.

        Lightning's collectives leave such a rank out. torch's cannot, so for them it gets arrays without rows.
        """
        whole = self._still_whole()
        shares = [each.own or (_without_rows(each.example) if to_torch else each.example) or each.own for each in whole]
        for each, share in zip(whole, shares, strict=True):
            walk.fill(each.container, share)
        lists = [each for each in whole if each.example]
        yield bool(lists) and not any(each.own for each in lists)
        kept = [holds(each.container, share) for each, share in zip(whole, shares, strict=True)]
        everyone = self._channel.gather(kept, "the end of a hook that gathers")
        for index, each in enumerate(whole):
            if all(theirs[index] for theirs in everyone if len(theirs) == len(kept)):
                walk.fill(each.container, each.whole)
            elif kept[index]:
                walk.fill(each.container, each.own)


def _without_rows(items: list[Any]) -> list[Any]:
    """A single number has no rows to leave out, so it stays. Items that hold no array are left out whole."""
    arrays: list[Any] = []
    apply_to_collection(items, _ARRAYS, arrays.append)
    return apply_to_collection(items, _ARRAYS, lambda array: array[:0] if array.ndim else array) if arrays else []
