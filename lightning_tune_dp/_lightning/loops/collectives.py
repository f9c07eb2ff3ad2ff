"""What `self.all_gather`, `strategy.reduce` and their like do when ranks hold unequal amounts of data."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_tune_dp._ranks.call import Call

_LARGEST_FOR_THE_CHANNEL = 4096
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.sum,
    "AVG": torch.sum,
    "MAX": torch.amax,
    "MIN": torch.amin,
    "PRODUCT": torch.prod,
}


class Collectives:
    def __init__(self, call: Call) -> None:
        self.in_evaluation_batch = False
        """Then ranks that have run out of batches are not waited for."""
        self.standing_in = False
        """Whether this rank's data are only a stand-in, which must not show in a result."""
        self.uses = 0
        self._call = call

    def exchange(self, value: Any, name: str) -> dict[int, Any]:
        self.uses += 1
        if self.in_evaluation_batch:
            return self._call.channel.gather_present(value, name)
        return dict(enumerate(self._call.channel.gather(value, name)))

    def broadcast(self, value: Any, source: int) -> Any:
        return self.exchange(value if self._call.seat.rank == source else None, "broadcast").get(source, value)

    def reduce(self, tensor: Tensor, group: Any, operation: Any) -> Tensor:
        """Out of place, and a mean of integers is a float. Lightning's own rounds it down."""
        name = "SUM" if operation is None else str(getattr(operation, "name", operation)).upper().replace("MEAN", "AVG")
        small = self.in_evaluation_batch or tensor.numel() <= _LARGEST_FOR_THE_CHANNEL
        if _is_world(group) and name in _REDUCTIONS and (small or self._call.seat.world_size == 1):
            sent = self.exchange(None if self.standing_in else _compact(tensor), "reduce")
            parts = [part for part in sent.values() if part is not None] or [tensor.detach()]
            result, ranks = _REDUCTIONS[name](torch.stack(parts), dim=0).to(tensor.device, tensor.dtype), len(parts)
        else:
            self.uses += 1
            result, ranks = tensor.detach().clone(), dist.get_world_size(group)
            dist.all_reduce(result, getattr(dist.ReduceOp, name.replace("AVG", "SUM")), group)
        return result / ranks if name == "AVG" else result

    def all_gather(self, tensor: Tensor, group: Any, sync_grads: bool, stock: Callable[..., Tensor]) -> Tensor:
        """One row for each rank that has data. If their lengths differ, a single row that holds them all."""
        if not _is_world(group):
            return stock(tensor, group, sync_grads)
        if self._call.seat.world_size == 1:
            return (tensor if sync_grads else tensor.detach()).unsqueeze(0)
        present = self.exchange((tensor.shape, self.standing_in), "all_gather")
        shapes = {rank: shape for rank, (shape, standing_in) in present.items() if not standing_in}
        shapes = shapes or {rank: shape for rank, (shape, _) in present.items()}
        everyone = len(present) == self._call.seat.world_size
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


def _is_world(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def _compact(tensor: Tensor) -> Tensor:
    """A view would be sent with all of its storage."""
    return tensor.detach().to("cpu", copy=True)
