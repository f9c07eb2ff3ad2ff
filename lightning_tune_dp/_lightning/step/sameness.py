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
        self._drawn = RandomState({})
        self.has_run_whole = False
        """A training step. If that had drawn on cards that differ, only rank 0 would count by now."""

    @property
    def _cards_differ(self) -> bool:
        return len({process.build for process in self._call.processes}) > 1

    def is_in_doubt(self, stage: str) -> bool:
        """Then the ranks must share no work in a whole step, since each might have other random numbers."""
        return self._cards_differ and not (stage == "train" and self.has_run_whole)

    def has_drawn_its_own(self) -> bool:
        """Whether this rank has drawn numbers since `ensure` that the others may not have got."""
        return (
            self._cards_differ and RandomState.capture(self._call.device).states["cuda"] != self._drawn.states["cuda"]
        )

    def ensure(self, batch: Any, gather: Callable[[Any], list[Any]], *, looks_at_the_batch: bool) -> Any:
        """Every rank calls this. Rank 0 has what one device would, also after hooks that only it has run."""
        call = self._call
        if call.world_size == 1:
            return batch
        drawn = self._drawn = RandomState.capture(call.device)
        tensors = trees.tensors(batch) if looks_at_the_batch else None
        numbers, batches = zip(*gather((digest(drawn.states), tensors and digest(tensors))), strict=True)
        if len(set(numbers)) > 1:
            self._drawn = call.channel.broadcast(drawn, "sending random numbers")
            self._drawn.restore(call.device)
        self._batches_differ |= len(set(map(str, batches))) > 1
        return call.channel.broadcast(batch, "sending a batch") if self._batches_differ else batch
