"""How much room this machine has for further processes."""

import math
import time

import psutil

from lightning_tune_dp._ranks.process.cards import GB

_KEPT_FREE = 0.1
"""Ray kills workers once 95% of the memory is in use."""
_SECONDS_TO_FORGET = 1.0


def room_gb() -> float:
    memory = psutil.virtual_memory()
    return float(memory.available - _KEPT_FREE * memory.total) / GB


class Load:
    """The cores that this process uses while it is at work, and those that nobody uses, over about a second."""

    def __init__(self) -> None:
        self._last, self._own, self._idle = _clocks(), _Rate(), _Rate()

    def read(self, *, is_at_work: bool = True) -> tuple[float, float]:
        before, self._last = self._last, _clocks()
        seconds, own, idle = (now - then for now, then in zip(self._last, before, strict=True))
        return self._own.add(own * is_at_work, seconds * is_at_work), self._idle.add(idle, seconds)


class _Rate:
    def __init__(self) -> None:
        self._amount = self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> float:
        kept = math.exp(-seconds / _SECONDS_TO_FORGET)
        self._amount, self._seconds = kept * self._amount + amount, kept * self._seconds + seconds
        return self._amount / self._seconds if self._seconds else 0.0


def _clocks() -> tuple[float, float, float]:
    times = psutil.cpu_times(percpu=True)
    return time.monotonic(), time.process_time(), sum(times[core].idle for core in _own_cores() if core < len(times))


def _own_cores() -> list[int] | range:
    process = psutil.Process()
    return process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1)
