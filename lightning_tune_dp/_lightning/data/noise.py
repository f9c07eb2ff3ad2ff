"""Whose random numbers a rank draws. Between the steps they are rank 0's, and in the steps each rank has its own.

Rank 0 keeps the caller's generators throughout. So while the steps draw nothing, everything else draws what it would on
one device. With `micro_batch_size` the numbers in the steps are not the rank's but the piece's.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState

_LOOKS = 16
"""Only so many times is each kind of work watched for draws, since that takes as long as seeding it."""


class Noise:
    def __init__(self, call: Call) -> None:
        self.drawn_by_data = False
        self.has_streams = False
        """Then all ranks must read every sampler too, or their `shared` numbers would part."""
        self._call = call
        self._shared: RandomState | None = None
        self._own_at_start: RandomState | None = None

    def diverge(self, *salt: object) -> None:
        if self._shared is None:
            self._shared = RandomState.capture()
            if self._call.rank:
                randomness.diverge(self._call.rank, *salt)
                self._own_at_start = RandomState.capture(self._call.device)

    @property
    def is_drawn(self) -> bool:
        """Whether the steps or the data have drawn any. Rank 0 cannot tell, since it also reads the samplers."""
        return self.drawn_by_data or self._own_at_start not in (None, RandomState.capture(self._call.device))

    def rejoin(self, state_of_rank_0: RandomState) -> None:
        self._shared = self._own_at_start = None
        if self._call.rank:
            state_of_rank_0.restore(self._call.device)

    def of(self, kind: str, *place: object, generators: randomness.Generators) -> AbstractContextManager[None]:
        """For the work on one piece."""
        return nullcontext()

    def take_in(self, generators: randomness.Generators) -> None:
        """For those that a piece has come to only now."""

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For what all ranks do alike among the steps, such as reading a stream that shuffles."""
        if (before := self._shared) is None:
            yield
            return
        own, self._shared = RandomState.capture(), None
        before.restore()
        try:
            yield
        finally:
            self._shared = RandomState.capture()
            own.following(before, self._shared).restore()


class PieceNoise(Noise):
    """Each piece is seeded from the call's seed, the step and its place in the batch, and leaves no trace.

    So whatever lies outside the pieces draws the same on all ranks, and the same as if the pieces drew nothing.
    """

    def __init__(self, call: Call, clock: Callable[[], object]) -> None:
        super().__init__(call)
        self.has_streams = True
        self.seed: int | None = None
        self._clock = clock
        self._looks: Counter[object] = Counter()
        self._seedings: list[randomness.Seeding] = []
        """The outermost first."""

    def diverge(self, *salt: object) -> None:
        """The ranks never part."""

    def key(self, *place: object) -> tuple[Any, ...]:
        """The seed is taken at the first need, which is after the user's `setup`."""
        if self.seed is None:
            self.seed = randomness.seed_from_torch()
        return self.seed, self._clock(), *place

    def watches(self, kind: object) -> bool:
        self._looks[kind] += 1
        return not self.drawn_by_data and self._looks[kind] <= _LOOKS

    @contextmanager
    def of(self, kind: str, *place: object, generators: randomness.Generators) -> Iterator[None]:
        with randomness.seeded(self.key(kind, *place), self._call.device, generators) as seeding:
            self._seedings.append(seeding)
            try:
                yield
            finally:
                self._seedings.pop()
            self.drawn_by_data |= self.watches(kind) and seeding.has_drawn()

    def take_in(self, generators: randomness.Generators) -> None:
        for seeding in self._seedings:
            seeding.take_in(generators)

    def outside_the_piece(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a lazy layer, whose first values must be the same on all ranks."""
        if not self._seedings:
            return function(*args, **kwargs)
        device, seeding = self._call.device, self._seedings[0]
        inside = RandomState.capture(device)
        seeding.before.restore(device)
        try:
            return function(*args, **kwargs)
        finally:
            seeding.before.states.update(RandomState.capture(device).states)
            inside.restore(device)

    def move_on(self) -> None:
        """So that the next call has another seed, as repeated predictions with dropout need."""
        if self.seed == randomness.seed_from_torch():
            torch.rand(())
