"""Watches what stands idle on a trial's node, who waits for it, and which other trials would like some."""

import json
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
import ray

from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._tune.growth import shares

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_LOOKS_AT_A_FULL_NODE = 1.0
_SECONDS_TO_SETTLE = 2.0
"""Ray learns of waiting tasks, and that they wait no more, once a second."""
_SECONDS_OF_CALM, _MOST_SECONDS_OF_CALM = 0.5, 60.0
"""For which a device must have been idle. It doubles with each recall, since starting a rank costs CPU time."""


class Market:
    def __init__(self, device: shares.Resources, own: int, on_recall: Callable[[], None]) -> None:
        """`on_recall` is called in the market's thread, again and again while someone waits for what is held."""
        self.held = self.wanted = 0
        """Borrowed devices, as the trial sets them."""
        self.seconds_left = math.inf
        self.may_keep = self.may_have = self.spare = 0
        self.may_expect = 0
        """Further devices, if none is idle and nobody waits."""
        self._device, self._own, self._on_recall = device, own, on_recall
        self._node = ray.get_runtime_context().get_node_id()
        self._board = f"growing on {self._node}/"
        self._recent: list[tuple[float, int]] = []
        """The time of each look, and this trial's share then."""
        self._all_held, self._given_back_at, self._calm = 0, -_SECONDS_TO_SETTLE, _SECONDS_OF_CALM
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="lightning_tune_dp market", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        try:
            while True:
                with suppress(ray.exceptions.RayError):  # the head is busy or restarting
                    self._look()
                is_full = not (self.held or self.spare > 0 or self._all_held or self.may_expect)
                if self._closed.wait(_SECONDS_BETWEEN_LOOKS_AT_A_FULL_NODE if is_full else _SECONDS_BETWEEN_LOOKS):
                    return
        finally:
            self.may_keep = self.may_have = self.may_expect = 0
            ray_internals.post(f"{self._board}{os.getpid()}", None)

    def _look(self) -> None:
        now, trials = time.monotonic(), self._read_the_board()
        total, free, waiting = ray_internals.supply_and_demand(self._node)
        self.spare = shares.spare_devices(self._device, total, free, waiting)
        all_devices = shares.spare_devices(self._device, total, total, [])
        self.may_expect = shares.to_expect(all_devices, trials[os.getpid()], trials.values()) if not self.spare else 0
        held = {pid: each.held for pid, each in trials.items()}
        if sum(held.values()) < self._all_held:
            self._given_back_at = now
        self._all_held, own = sum(held.values()), held[os.getpid()]
        wanted = {pid: each.wanted for pid, each in trials.items()}
        share = shares.fair_shares(self.spare + self._all_held, held, wanted)[os.getpid()]
        self._recent = [*(each for each in self._recent if each[0] > now - 2 * _MOST_SECONDS_OF_CALM), (now, share)]
        is_recalled = self.spare < 0 and share < own and now - self._given_back_at > _SECONDS_TO_SETTLE
        if is_recalled and self.may_keep >= own:
            self._calm = min(2 * self._calm, _MOST_SECONDS_OF_CALM)
        self.may_keep = share if is_recalled else max(self._shares_in_the_last(_SECONDS_TO_SETTLE))
        self.may_have = min(self._shares_in_the_last(self._calm))
        if is_recalled:
            self._on_recall()

    def _shares_in_the_last(self, seconds: float) -> list[int]:
        """With the one that stood at the start of that time."""
        start = self._recent[-1][0] - seconds
        earlier = [0, *(share for then, share in self._recent if then <= start)]
        return [earlier[-1], *(share for then, share in self._recent if then > start)]

    def _read_the_board(self) -> dict[int, shares.Post]:
        """That of each growing trial of the node, by its process id."""
        trials, own = {}, shares.Post(self._own, self.held, self.wanted, self.seconds_left)
        for pid, text in ray_internals.posts_under(self._board).items():
            if psutil.pid_exists(int(pid)):
                trials[int(pid)] = shares.Post(*json.loads(text))
            else:
                ray_internals.post(f"{self._board}{pid}", None)
        if trials.get(os.getpid()) != own:
            ray_internals.post(f"{self._board}{os.getpid()}", json.dumps(own))
        return trials | {os.getpid(): own}
