"""What `self.all_gather`, `strategy.reduce` and their like do, so that each sample counts once.

Where each rank has samples of its own, they combine those. Everywhere else the code is to see what one device would,
so there is nothing to combine, and they give what they give on one rank.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.transport.digests import digest
from lightning_tune_dp._ranks.transport.hiding import group_in_sight
from lightning_tune_dp._upstream import replaced

_LARGEST_FOR_THE_CHANNEL = 4096
_ROUNDING = 1e-3
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.sum,
    "AVG": torch.sum,
    "MAX": torch.amax,
    "MIN": torch.amin,
    "PRODUCT": torch.prod,
}


class Collectives:
    def __init__(self, call: Call) -> None:
        self.standing_in = False
        """Whether this rank's data are only a stand-in, which must not show in a result."""
        self.ranks_are_alike = False
        """Whether each rank holds the outputs of all, so that equal values are one value."""
        self.log_dir: str | None = None
        """Rank 0's as the call began, so that any rank can ask for it alone."""
        self._call = call
        self._in_evaluation_batch = False
        self._alone = call.world_size == 1

    @contextmanager
    def in_evaluation_batch(self, *, alone: bool) -> Iterator[None]:
        """Ranks that have run out of batches are not waited for. Code that counts the ranks is not `alone`."""
        before = self._in_evaluation_batch, self._alone, self.ranks_are_alike
        self._in_evaluation_batch, self._alone, self.ranks_are_alike = True, alone, False
        try:
            yield
        finally:
            self._in_evaluation_batch, self._alone, self.ranks_are_alike = before

    def alone(self) -> AbstractContextManager[None]:
        return replaced(self, "_alone", True)

    @property
    def is_in_a_batch_for_ddp(self) -> bool:
        """Of an evaluation whose code counts the ranks."""
        return self._in_evaluation_batch and not self._alone

    def exchange(self, value: Any, name: str) -> dict[int, Any]:
        if self._in_evaluation_batch:
            return self._call.channel.gather_present(value, name)
        return dict(enumerate(self._call.channel.gather(value, name)))

    def wait_for_the_checkpoint(self) -> None:
        """A script for one device may save under `if trainer.is_global_zero`, or by the clock."""
        if self._in_evaluation_batch:
            self.exchange(None, "barrier")
        else:
            self._call.channel.follow_rank_0()

    def _is_whole(self, tensor: Tensor, name: str) -> bool:
        if self._alone or not self.ranks_are_alike:
            return self._alone
        if len(set(self.exchange(digest(tensor), name).values())) == 1:
            return True
        return tensor.is_floating_point() and are_one_value(list(self.exchange(_compact(tensor), name).values()))

    def broadcast(self, value: Any, source: int) -> Any:
        return self.exchange(value if self._call.rank == source else None, "broadcast").get(source, value)

    @group_in_sight()
    def reduce(self, tensor: Tensor, group: Any, operation: Any) -> Tensor:
        """Out of place, and a mean of integers is a float. Lightning's own rounds it down."""
        name = "SUM" if operation is None else str(getattr(operation, "name", operation)).upper().replace("MEAN", "AVG")
        small = self._in_evaluation_batch or tensor.numel() <= _LARGEST_FOR_THE_CHANNEL
        if _is_world(group) and self._is_whole(tensor, "reduce"):
            result, ranks = tensor.detach().clone(), 1
        elif _is_world(group) and name in _REDUCTIONS and small:
            sent = self.exchange(None if self.standing_in else _compact(tensor), "reduce")
            parts = [part for part in sent.values() if part is not None] or [tensor.detach()]
            result, ranks = _REDUCTIONS[name](torch.stack(parts), dim=0).to(tensor.device, tensor.dtype), len(parts)
        else:
            result, ranks = tensor.detach().clone(), dist.get_world_size(group)
            if _is_world(group) and name in _REDUCTIONS:
                ranks = self._leave_out_stand_ins(result, name)
            dist.all_reduce(result, getattr(dist.ReduceOp, name.replace("AVG", "SUM")), group)
        return result / ranks if name == "AVG" else result

    def _leave_out_stand_ins(self, own: Tensor, name: str) -> int:
        """Returns how many ranks count."""
        counted = sum(not standing_in for standing_in in self.exchange(self.standing_in, "reduce").values())
        if self.standing_in and counted:
            own.fill_(_neutral(name, own.dtype))
        return counted or self._call.world_size

    @group_in_sight()
    def all_gather(self, tensor: Tensor, group: Any, sync_grads: bool, stock: Callable[..., Tensor]) -> Tensor:
        """One row for each rank that has data. If their lengths differ, a single row that holds them all."""
        if not _is_world(group):
            return stock(tensor, group, sync_grads)
        if self._is_whole(tensor, "all_gather"):
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        present = self.exchange((tensor.shape, self.standing_in), "all_gather")
        shapes = {rank: shape for rank, (shape, standing_in) in present.items() if not standing_in}
        shapes = shapes or {rank: shape for rank, (shape, _) in present.items()}
        everyone = len(present) == self._call.world_size
        if everyone and len({shape for shape, _ in present.values()}) == 1:
            rows = stock(tensor, group, sync_grads)
            return rows if len(shapes) == len(rows) else rows[list(shapes)]
        if everyone and sync_grads:
            missing = max(shape[0] for shape, _ in present.values()) - len(tensor)
            rows = stock(torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]), group, sync_grads)
            parts = [rows[rank, : shape[0]] for rank, shape in shapes.items()]
        else:
            sent = self.exchange(_compact(tensor), "all_gather")
            parts = [sent[rank].to(tensor.device) for rank in shapes]
        parts = [part for part in parts if part.numel()] or parts
        return torch.stack(parts) if len({part.shape for part in parts}) == 1 else torch.cat(parts).unsqueeze(0)


def are_one_value(of_each_rank: list[Tensor]) -> bool:
    """Cards that do the same work may round it differently, as when they add in another order."""
    first, *rest = (each.double() for each in of_each_rank)
    slack = _ROUNDING * float(first.nan_to_num(0, 0, 0).abs().mean().nan_to_num())
    return all(each.shape == first.shape and each.allclose(first, _ROUNDING, slack, equal_nan=True) for each in rest)


def _neutral(name: str, dtype: torch.dtype) -> float:
    if name not in ("MAX", "MIN"):
        return int(name == "PRODUCT")
    if dtype == torch.bool:
        return name == "MIN"
    lowest, highest = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return lowest if name == "MAX" else highest


def _is_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def _compact(tensor: Tensor) -> Tensor:
    """A view would be sent with all of its storage."""
    return tensor.detach().to("cpu", copy=True)
