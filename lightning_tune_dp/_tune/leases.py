"""Cards for trials that share them, or need room on them.

Ray packs fractions onto the fullest card and knows nothing of other people's memory, so a broker chooses. A lease
belongs to the trial's process, as Ray's own GPUs do: CUDA reads its mask once, so a reused actor cannot move.
"""

import os
import sys
import threading
import time

import psutil
import ray

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.process import cards, environment
from lightning_tune_dp._tune import broker
from lightning_tune_dp._tune.ledger import Need

_SECONDS_BETWEEN_MESSAGES = 60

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
        time.sleep(broker.POLL_SECONDS)
    _check_mask_took_effect()


def _check_mask_took_effect() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.device_count() and f"GPU-{torch.cuda.get_device_properties(0).uuid}" != _held[0].uuid:
        raise RuntimeError(
            "CUDA was started in this trial's process before the trial had leased its cards, so it cannot use them. "
            "A module that the config or `tune.with_parameters` refers to uses CUDA as it is imported. Move that "
            "code into the trial's function, or write `with_devices(tune.with_parameters(train, ...), ...)`."
        )


def _ask_broker(need: Need) -> str | None:
    """None once the cards are held, otherwise the reason to wait, which is empty if not worth telling."""
    try:
        answer = ray.get(broker.of_this_node().ask.remote(os.getpid(), need))
        if isinstance(answer, str):
            return answer
        lender = psutil.Process(answer.broker)
    except (ray.exceptions.RayActorError, ValueError, psutil.NoSuchProcess):
        return ""  # it was just retiring
    _held[:] = answer.cards
    os.environ[environment.MASK] = ",".join(card.uuid for card in _held)
    threading.Thread(target=_end_with, args=(lender,), name="watching the lease", daemon=True).start()
    return None


def _end_with(lender: psutil.Process) -> None:
    while broker.is_alive(lender):
        time.sleep(broker.POLL_SECONDS)
    log.error(
        "The Ray actor that leases this node's cards to trials has died, so Ray may give the cards to other work. "
        "This trial's process therefore ends."
    )
    os._exit(1)


def _room_again(need: Need) -> str | None:
    """What the trial's own ranks still hold from the last trial is theirs to use."""
    if need.memory_gb is None:
        return None
    now = {card.uuid: card for card in cards.survey()}
    if not (tight := [rank for rank, card in enumerate(_held) if now.get(card.uuid, card).free_gb < need.memory_gb]):
        return None
    own = pool.ask_each(cards.reserved_by_torch_gb) | {0: cards.reserved_by_torch_gb()}
    room = {now[_held[rank].uuid]: now[_held[rank].uuid].free_gb + own.get(rank, 0) for rank in tight}
    busy = [
        card.describe_busy(free_gb) for card, free_gb in room.items() if free_gb + cards.CONTEXT_GB < need.memory_gb
    ]
    if not busy:
        return None
    return f"{'; '.join(busy)}. A reused actor keeps its cards; with `reuse_actors=False` trials can move"
