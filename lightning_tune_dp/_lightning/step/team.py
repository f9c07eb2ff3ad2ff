"""The ranks that work on one batch: all of them in training, and a single one in evaluation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.transport.hiding import group_in_sight


class Abandoned(BaseException):
    """Another rank has left the step, and will say why where the ranks meet next."""


class Form(NamedTuple):
    """Stands in a message for a tensor that travels on the cards."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Team:
    def __init__(self, call: Call, *, alone: bool) -> None:
        self.rank, self.size = (0, 1) if alone else (call.rank, call.world_size)
        self.device, self._channel = call.device, call.channel

    def gather(self, value: Any, name: str) -> list[Any]:
        return self._channel.gather(value, name) if self.size > 1 else [value]

    def meet_at(self, place: object, value: Any = None) -> list[Any] | None:
        """Each rank's value, or None unless all have come to this place. It waits for none that has gone on."""
        if self.size == 1:
            return [value]
        present = self._channel.gather_present((place, value), "a divided layer").values()
        is_complete = len(present) == self.size and all(theirs == place for theirs, _ in present)
        return [each for _, each in present] if is_complete else None

    def insist_on(self, place: object, value: Any = None) -> list[Any]:
        """Before a collective of torch, in which a missing rank would be waited for until the timeout."""
        if (everyone := self.meet_at(place, value)) is None:
            raise Abandoned
        return everyone

    @group_in_sight()
    def exchange(self, own: Sequence[torch.Tensor], forms: Sequence[Sequence[Form]]) -> list[list[torch.Tensor]]:
        """All ranks' tensors, by one collective that the host does not wait for."""
        if self.size == 1 or not any(forms):
            return [list(own) for _ in forms]
        starts = [[0] for _ in forms]
        for edges, theirs in zip(starts, forms, strict=True):
            for form in theirs:
                edges.append(edges[-1] + math.ceil(form.nbytes / 16) * 16)  # a view needs an aligned start
        table = torch.empty(self.size, max(16, *(edges[-1] for edges in starts)), dtype=torch.uint8, device=self.device)

        def views(row: torch.Tensor, rank: int) -> list[torch.Tensor]:
            pairs = zip(starts[rank], forms[rank], strict=False)
            return [row[start : start + form.nbytes].view(form.dtype).view(form.shape) for start, form in pairs]

        sent = torch.empty_like(table[0])
        for view, tensor in zip(views(sent, self.rank), own, strict=True):
            view.copy_(tensor.detach())
        dist.all_gather(list(table), sent)
        return [views(row, rank) for rank, row in enumerate(table)]

    @group_in_sight()
    def add_up(self, own: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """New tensors, by one collective for each type."""
        totals: dict[int, torch.Tensor] = {}
        for dtype in dict.fromkeys(each.dtype for each in own):
            alike = {at: each for at, each in enumerate(own) if each.dtype == dtype}
            flat = torch.cat([each.detach().reshape(-1).to(self.device) for each in alike.values()])
            if self.size > 1:
                dist.all_reduce(flat)
            parts = zip(alike.items(), flat.split([each.numel() for each in alike.values()]), strict=True)
            totals |= {at: part.view(each.shape).to(each.device) for (at, each), part in parts}
        return [totals[at] for at in range(len(own))]
