"""Whose random numbers a rank draws. Outside the steps they are rank 0's, which has the caller's generators.

A piece of a batch is seeded from the call's seed, the step and its place in the batch, and leaves no trace. So whatever
lies outside the pieces draws the same on all ranks. Only where a rank has batches of its own do the generators part.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState


class Noise:
    def __init__(self, call: Call, clock: Callable[[], object], *, by_piece: bool) -> None:
        """If `by_piece`, the ranks never part."""
        self.device, self.has_drawn = call.device, False
        self.has_streams = by_piece
        """Then all ranks must read every sampler too, or their `shared` numbers would part."""
        self.seed: int | None = None
        self._call, self._clock, self._by_piece = call, clock, by_piece
        self._shared: RandomState | None = None

    def diverge(self, *salt: object) -> None:
        if self._shared is None and not self._by_piece:
            self._shared = RandomState.capture(self.device)
            if self._call.rank:
                randomness.diverge(self._call.rank, *salt)

    def rejoin(self, state_of_rank_0: RandomState) -> None:
        self._shared = None
        if self._call.rank:
            state_of_rank_0.restore(self._call.device)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For what all ranks do alike among the steps, such as reading a stream that shuffles."""
        if (before := self._shared) is None:
            yield
            return
        own, self._shared = RandomState.capture(self.device), None
        before.restore(self.device)
        try:
            yield
        finally:
            self._shared = RandomState.capture(self.device)
            own.following(before, self._shared).restore(self.device)

    def key(self, *place: object) -> tuple[Any, ...]:
        """The seed is taken at the first need, which is after the user's `setup`."""
        if self.seed is None:
            self.seed = randomness.seed_from_torch()
        return self.seed, self._clock(), *place

    def apart(self, *place: object) -> AbstractContextManager[object]:
        """For what each rank reads by itself. With pieces, that must not move the numbers that they share."""
        return randomness.seeded(self.key(*place), self._call.device) if self._by_piece else nullcontext()

    @contextmanager
    def only_dropout(self, *place: object, expected: bool) -> Iterator[list[str]]:
        """For a piece. The list gets the generators that it has drawn from, other than for `expected` dropout."""
        device, drawn = self._call.device, list[str]()
        before = RandomState.capture(device)
        if expected:
            self.has_drawn = True
            randomness.seed_torch(self.key("dropout", *place), device)
        try:
            yield drawn
        finally:
            now = RandomState.capture(device).states
            drawn += [name for name, state in now.items() if state != before.states[name]]
            if drawn:
                RandomState({name: before.states[name] for name in drawn}).restore(device)
            drawn[:] = [name for name in drawn if not (expected and name in ("torch", "cuda"))]

    def move_on(self) -> None:
        """So that the next call has another seed, as repeated predictions with dropout need."""
        if self.seed == randomness.seed_from_torch():
            torch.rand(())
