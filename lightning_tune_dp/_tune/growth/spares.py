"""Processes that import a trial's libraries ahead of need, so that a device which falls idle is soon at work."""

import time
from collections.abc import Callable

import psutil

from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.process import host
from lightning_tune_dp._ranks.process.cards import GB
from lightning_tune_dp._ranks.process.layout import Rank

_LEAST_IDLE_CORES = 0.5
_SECONDS_BETWEEN_LOOKS = 1.5
"""By then those that were started last show in the load."""


def room_for_ranks() -> int:
    """In the host's memory, if each is as large as this one. A spare has its share already."""
    return max(int(host.room_gb() * GB / psutil.Process().memory_info().rss), 0) + len(pool.spares())


class Spares:
    def __init__(self, first_rank: Rank) -> None:
        self._first_rank, self._load, self._look_at = first_rank, host.Load(), 0.0

    @property
    def are_warm(self) -> bool:
        return all(found.values()) if (found := pool.spares()) else False

    @property
    def are_starting(self) -> bool:
        return not all(pool.spares().values())

    def keep_for(self, ranks: range, modules: Callable[[], list[str]]) -> None:
        """As far as the host has room."""
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        if host.room_gb() < 0:
            pool.dismiss_spares()
        found, (_, idle_cores) = pool.spares(), self._load.read()
        room = min(room_for_ranks() - len(found), int(idle_cores + _LEAST_IDLE_CORES))
        if missing := [rank for rank in ranks if rank not in found][:room]:
            needed = modules()
            for rank in missing:
                pool.start_spare(self._first_rank, rank, needed)
