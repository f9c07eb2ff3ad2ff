"""Cards for trials that share them, or need room on them.

Ray packs fractions onto the fullest card and knows nothing of other people's memory. So one broker on each node takes
whole cards from Ray and leases shares of them to trials. A lease belongs to the trial's process, as Ray's own GPUs do:
CUDA reads its mask once, so a reused actor cannot move. The broker watches those processes, and gives everything back
soon after the last has gone.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import cards, environment
from lightning_tune_dp._tune.ledger import Ledger, Need

_POLL_SECONDS = 0.25
_IDLE_SECONDS = 1.5
_SECONDS_BETWEEN_MESSAGES = 60
_SECONDS_FOR_A_CLAIM = 30

_held: list[cards.Card] = []


def acquire(need: Need) -> None:
    """Wait for the cards, and make them this process's `CUDA_VISIBLE_DEVICES` for good."""
    if not _held and len(cards.survey()) < need.devices:
        raise RuntimeError(
            f"The trial needs {count(need.devices, 'GPU')}, but NVML shows {len(cards.survey())} on node "
            f"{ray.util.get_node_ip_address()}. Pass `accelerator_type` to keep trials on nodes that have enough. "
            "`gpu_fraction` and `gpu_memory_gb` need NVIDIA cards."
        )
    said_at = time.monotonic() - _SECONDS_BETWEEN_MESSAGES
    while (reason := _room_again(need) if _held else _ask_broker(need)) is not None:
        if reason and time.monotonic() - said_at >= _SECONDS_BETWEEN_MESSAGES:
            memory = "" if need.memory_gb is None else f" with {need.memory_gb:g} GB free"
            log.warning("Waiting for %s%s: %s.", count(need.devices, "GPU"), memory, reason)
            said_at = time.monotonic()
        time.sleep(_POLL_SECONDS)
    _check_mask_took_effect()


def _check_mask_took_effect() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.device_count() and f"GPU-{torch.cuda.get_device_properties(0).uuid}" != _held[0].uuid:
        raise RuntimeError(
            "CUDA was started in this trial's process before the trial had leased its cards, so it cannot use them. "
            "A module behind the config or `tune.with_parameters` uses CUDA as it is imported. Move that into the "
            "function, or write `with_devices(tune.with_parameters(train, ...), ...)`."
        )


def _ask_broker(need: Need) -> str | None:
    """None once the cards are held, otherwise the reason to wait, which is empty if not worth telling."""
    node = ray.get_runtime_context().get_node_id()
    options = {"name": f"lightning_tune_dp cards of {node}", "get_if_exists": True, "lifetime": "detached"}
    try:
        broker = _on_this_node(_Broker, 0).options(**options).remote()
        answer = ray.get(broker.ask.remote(os.getpid(), need))
    except (ray.exceptions.ActorDiedError, ValueError):
        return ""  # it was just retiring
    if isinstance(answer, str):
        return answer
    _held[:] = answer
    os.environ[environment.MASK] = ",".join(card.uuid for card in _held)
    return None


def _room_again(need: Need) -> str | None:
    if need.memory_gb is None:
        return None
    busy = [
        card.describe_busy(card.free_gb)
        for card in cards.survey()
        if any(card.uuid == held.uuid for held in _held) and card.free_gb + cards.CONTEXT_GB < need.memory_gb
    ]
    return (
        f"{'; '.join(busy)}. A reused actor keeps its cards; with `reuse_actors=False` trials can move"
        if busy
        else None
    )


def _on_this_node(actor: type, gpus: int) -> Any:
    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy=here)(actor)


class _Claim:
    """Holds whole cards, so that Ray gives them to nobody else. It never touches them."""

    def ids(self) -> list[str]:
        return [str(entry) for entry in ray.get_gpu_ids()]


class _Broker:
    def __init__(self) -> None:
        self._ledger = Ledger()
        self._ids: list[str] = []
        self._claims: list[Any] = []
        self._pending: tuple[Any, float] | None = None
        self._lock = threading.Lock()
        self._needed_at = time.monotonic() + _SECONDS_FOR_A_CLAIM  # its first caller may be slow to come
        self._retiring = False
        self._handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._retire_when_idle, daemon=True).start()

    def ask(self, pid: int, need: Need) -> list[cards.Card] | str:
        with self._lock:
            if self._retiring:
                return ""
            self._forget_the_dead()
            reserved = [card for card in cards.survey() if any(map(card.is_called, self._ids))]
            answer = self._ledger.grant(psutil.Process(pid), need, reserved)
            if isinstance(answer, str) and self._claim_more():
                answer = ""
            self._needed_at = time.monotonic()
            return answer

    def _claim_more(self) -> bool:
        """Take whatever cards Ray has free on this node. Returns whether some are on their way."""
        if self._pending is None:
            if free := ray_internals.free_gpus(ray.get_runtime_context().get_node_id()):
                self._claim(free)
            return free > 0
        ids, since = self._pending
        if ray.wait([ids], timeout=0)[0]:
            self._ids += ray.get(ids)
            self._pending = None
        elif time.monotonic() - since > _SECONDS_FOR_A_CLAIM:  # someone else was quicker
            ray.kill(self._claims.pop())
            self._claim(1)
            return False
        return True

    def _claim(self, gpus: int) -> None:
        self._claims.append(_on_this_node(_Claim, gpus).remote())
        self._pending = self._claims[-1].ids.remote(), time.monotonic()

    def _forget_the_dead(self) -> None:
        for holder in list(self._ledger.leases):
            if not _is_alive(holder):
                del self._ledger.leases[holder]

    def _retire_when_idle(self) -> None:
        while not self._retiring:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                self._forget_the_dead()
                if self._ledger.leases:
                    self._needed_at = time.monotonic()
                self._retiring = time.monotonic() - self._needed_at > _IDLE_SECONDS
        for actor in [*self._claims, self._handle]:
            ray.kill(actor)


def _is_alive(process: Any) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
