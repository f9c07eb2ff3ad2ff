"""One device that a trial has borrowed from Ray, beside its placement group."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil
import ray

from lightning_tune_dp._ranks.internals import ray_internals

_SECONDS_FOR_A_RANK_TO_END = 10


class _Holder:
    """It does nothing but hold the device. A placement group would outlive a trial that is killed, and this cannot."""

    def card(self) -> str | None:
        return next(map(str, ray.get_gpu_ids()), None)

    def hold(self) -> None:
        threading.Event().wait()


class Loan:
    def __init__(self, device: Mapping[str, float]) -> None:
        self.card: str | None = None
        """Ray's id for it, once it is granted."""
        self.asked_at = time.time()
        self.joined_at: float | None = None
        self._is_granted = False
        holder: Any = ray.remote(_Holder)
        self._holder = holder.options(**ray_internals.here_and_now(device)).remote()
        self._answer, self._end = self._holder.card.remote(), self._holder.hold.remote()

    @property
    def is_granted(self) -> bool:
        if not self._is_granted and ray.wait([self._answer], timeout=0)[0]:
            with suppress(ray.exceptions.RayError):  # someone else was quicker
                self.card, self._is_granted = ray.get(self._answer), True
        return self._is_granted

    @property
    def is_lost(self) -> bool:
        return bool(ray.wait([self._end], timeout=0)[0])

    def give_back(self, user: psutil.Process | None = None) -> None:
        """Once the process that has used it is gone, and so has left the card's memory to the next."""

        def wait_and_give_back() -> None:
            deadline = time.monotonic() + _SECONDS_FOR_A_RANK_TO_END
            with suppress(psutil.Error):
                while user and user.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)
            ray.kill(self._holder)

        threading.Thread(target=wait_and_give_back, name="lightning_tune_dp giving back", daemon=True).start()
