"""A step that every rank runs whole needs the same batch and the same random numbers on all."""

from collections.abc import Callable
from typing import Any

from lightning_tune_dp._lightning.step.rehearsal import trees
from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process.randomness import RandomState
from lightning_tune_dp._ranks.transport.digests import digest


class Sameness:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._batches_differ = False
        """As with an augmentation that no seed reaches."""

    def ensure(self, batch: Any, gather: Callable[[Any], list[Any]], *, looks_at_the_batch: bool) -> Any:
        """Every rank calls this. Rank 0 has what one device would, also after hooks that only it has run."""
        call = self._call
        if call.world_size == 1:
            return batch
        drawn = RandomState.capture(call.device)
        tensors = trees.tensors(batch) if looks_at_the_batch else None
        numbers, batches = zip(*gather((digest(drawn.states), tensors and digest(tensors))), strict=True)
        if len(set(numbers)) > 1:
            call.channel.broadcast(drawn, "sending random numbers").restore(call.device)
        self._batches_differ |= len(set(map(str, batches))) > 1
        return call.channel.broadcast(batch, "sending a batch") if self._batches_differ else batch
