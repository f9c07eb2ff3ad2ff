"""A trial's pace, from the times at which its optimizers step. That works for any training loop."""

import statistics
from collections import deque

_STEPS_TO_SETTLE = 3
"""The first ones choose kernels and allocate memory."""
_BREAK = 20
"""A gap of so many usual steps is a validation, a checkpoint or the start of another fit."""


class Steps:
    def __init__(self) -> None:
        self.counted: tuple[int, float, float] = 0, 0.0, 0.0
        """Steps, their seconds, and the time of the last. One value, since another thread reads it."""
        self._gaps: deque[float] = deque(maxlen=9)

    def note(self, now: float) -> None:
        steps, seconds, last = self.counted
        if last:
            gap = now - last
            if len(self._gaps) >= _STEPS_TO_SETTLE and gap < _BREAK * statistics.median_high(self._gaps):
                steps, seconds = steps + 1, seconds + gap
            self._gaps.append(gap)
        self.counted = steps, seconds, now

    def skip_to(self, now: float) -> None:
        self.counted = *self.counted[:2], now
