"""Whose random numbers a rank draws. Between the steps they are rank 0's, and in the steps each rank has its own.

Rank 0 keeps the caller's generators throughout. So while the steps draw nothing, everything else draws what it would on
one device.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_tune_dp._ranks.call import Call
from lightning_tune_dp._ranks.process import randomness
from lightning_tune_dp._ranks.process.randomness import RandomState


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
