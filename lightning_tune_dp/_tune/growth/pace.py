"""How long a step takes on each number of ranks, and so whether more of them help."""

import math
import statistics
import time

GAIN = 1.1
"""More ranks must make the steps at least so many times faster."""
_STEPS_TO_SETTLE = 2
"""DDP builds its buckets anew in the second step."""
_SHORT_STEP = 0.01
"""Seconds. Such a step is mostly Python and kernel launches, which every rank repeats."""
_GROUPS, _SECONDS = 5, 0.5
"""A measurement takes at least so much of both."""


class Pace:
    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}
        """For a step, by the number of ranks."""
        self.is_measuring = False
        self.measured_at = -math.inf
        self._ranks = self._group = 0
        self._steps: list[float] = []

    def measure(self, ranks: int, steps_in_a_group: int) -> None:
        """Under accumulation only the last step of a group sends gradients, so whole groups are compared."""
        self.is_measuring, self._ranks, self._group, self._steps = True, ranks, steps_in_a_group, []

    def count(self, seconds: float) -> None:
        self._steps.append(seconds)
        steps, size = self._steps[_STEPS_TO_SETTLE:], self._group
        if len(steps) >= _GROUPS * size and sum(steps) >= _SECONDS:
            groups = (sum(steps[end - size : end]) for end in range(size, len(steps) + 1, size))
            self.seconds[self._ranks], self.is_measuring = statistics.median(groups) / size, False
            self.measured_at = time.monotonic()

    def most_to_try_from(self, ranks: int) -> float:
        """A short step seldom gains, and each rank that starts takes CPU time from the others."""
        return 2 * ranks if self.seconds[ranks] < _SHORT_STEP else math.inf

    def best_up_to(self, ranks: int) -> int:
        """`ranks`, unless a smaller number has been about as fast."""
        best = min(self.seconds)
        for more in sorted(each for each in self.seconds if each <= ranks):
            if self.seconds[more] * GAIN <= self.seconds[best]:
                best = more
        return best
