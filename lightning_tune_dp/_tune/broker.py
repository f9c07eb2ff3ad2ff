"""The actor on each node that takes whole cards from Ray, and leases shares of them to the trials of all searches.

It watches the processes that hold its leases, gives a card back soon after the last on it has gone, and then retires.
"""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import cards
from lightning_tune_dp._tune.ledger import Ledger, Need

POLL_SECONDS = 0.25
_IDLE_SECONDS = 1.5
_SECONDS_FOR_A_CLAIM = 30
_SECONDS_BETWEEN_VAIN_CLAIMS = 10


@dataclass(frozen=True)
class Lease:
    cards: list[cards.Card]
    broker: int
    """Its process id. When it goes, Ray takes the cards back."""


def of_this_node() -> Any:
    """In a namespace of its own, since each person's search has another."""
    node = ray.get_runtime_context().get_node_id()
    here: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    broker: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(_Broker)
    naming = {"name": f"cards of {node}", "namespace": "lightning_tune_dp"}
    return broker.options(**naming, get_if_exists=True, lifetime="detached").remote()


def is_alive(process: Any) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


@ray.remote(num_cpus=0, num_gpus=1, max_calls=0)  # it never touches the card, so one worker can serve all claims
def _id_of_the_card() -> str:
    return str(ray.get_gpu_ids()[0])


class _Claim:
    """Holds one card, so that Ray gives it to nobody else. Which one, Ray tells only a task that runs on it."""

    def __init__(self, node: str) -> None:
        self.needed_at = time.monotonic()
        self.id: str | None = None
        self._group = ray.util.placement_group([{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": node}])
        self._answer: Any = None

    @property
    def is_on_its_way(self) -> bool:
        """Someone else may have been quicker."""
        return self.id is None and time.monotonic() - self.needed_at < _SECONDS_FOR_A_CLAIM

    def look(self) -> None:
        if self._answer is None:
            inside: Any = PlacementGroupSchedulingStrategy(self._group)
            self._answer = _id_of_the_card.options(scheduling_strategy=inside).remote()
        if ray.wait([self._answer], timeout=0.2)[0]:
            self.id, self.needed_at = ray.get(self._answer), time.monotonic()

    def give_back(self) -> None:
        ray.util.remove_placement_group(self._group)


class _Broker:
    def __init__(self) -> None:
        self._ledger = Ledger()
        self._claims: list[_Claim] = []
        self._lock = threading.Lock()
        self._asked_at = time.monotonic() + _SECONDS_FOR_A_CLAIM  # its first caller may be slow to come
        self._claimed_at = -float(_SECONDS_BETWEEN_VAIN_CLAIMS)
        self._retiring = False
        self._node, self._handle = ray.get_runtime_context().get_node_id(), ray.get_runtime_context().current_actor
        threading.Thread(target=self._tidy_up, daemon=True).start()

    def ask(self, pid: int, need: Need) -> Lease | str:
        """Or else the reason to wait, which is empty if not worth telling."""
        with self._lock:
            if self._retiring:
                return ""
            self._forget_the_dead()
            self._asked_at, everything = time.monotonic(), cards.survey()
            if self._is_claiming():
                return ""
            answer = self._ledger.choose(need, self._reserved(everything))
            best = self._ledger.choose(need, everything)
            if not isinstance(best, str) and answer != best and self._claim_what_is_free():
                return ""
            if isinstance(answer, str):
                return best if isinstance(best, str) else answer
            self._ledger.leases[psutil.Process(pid)] = need, answer
            self._claimed_at -= _SECONDS_BETWEEN_VAIN_CLAIMS
            return Lease(answer, os.getpid())

    def _reserved(self, everything: list[cards.Card]) -> list[cards.Card]:
        return [card for card in everything if any(claim.id and card.is_called(claim.id) for claim in self._claims)]

    def _is_claiming(self) -> bool:
        """One at a time, so that Ray starts a single worker for it."""
        while waiting := [claim for claim in self._claims if claim.is_on_its_way]:
            waiting[0].look()
            if waiting[0].id is None:
                return True
            for claim in self._claims:
                claim.needed_at = self._claimed_at = time.monotonic()
        return False

    def _claim_what_is_free(self) -> bool:
        """Ray cannot be asked for a certain card. Those that turn out not to be needed go back."""
        if time.monotonic() - self._claimed_at < _SECONDS_BETWEEN_VAIN_CLAIMS:
            return False
        new = [_Claim(self._node) for _ in range(ray_internals.free_gpus(self._node))]
        if new:
            self._claims, self._claimed_at = self._claims + new, time.monotonic()
        return bool(new)

    def _forget_the_dead(self) -> None:
        for holder in list(self._ledger.leases):
            if not is_alive(holder):
                del self._ledger.leases[holder]

    def _tidy_up(self) -> None:
        while not self._retiring:
            time.sleep(POLL_SECONDS)
            with self._lock:
                self._forget_the_dead()
                self._give_back_the_unused()
                self._retiring = not self._claims and time.monotonic() - self._asked_at > _IDLE_SECONDS
        ray.kill(self._handle)

    def _give_back_the_unused(self) -> None:
        if any(claim.is_on_its_way for claim in self._claims):
            return
        leased = [card for _, held in self._ledger.leases.values() for card in held]
        for claim in list(self._claims):
            if claim.id and any(card.is_called(claim.id) for card in leased):
                claim.needed_at = time.monotonic()
            elif time.monotonic() - claim.needed_at > _IDLE_SECONDS:
                claim.give_back()
                self._claims.remove(claim)
