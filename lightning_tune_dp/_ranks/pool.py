"""The ranks other than 0, kept warm between calls.

The pool belongs to the process, because libraries such as darts copy a strategy and build a Trainer for each call. Its
actors are never detached or restarted, so they end with this process however it ends.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.follower_actor import FollowerActor
from lightning_tune_dp._ranks.process import environment, ownership
from lightning_tune_dp._ranks.process.layout import Layout, Rank
from lightning_tune_dp._ranks.process.process_state import ProcessState

T = TypeVar("T")
_SECONDS_TO_ANSWER = 30


class Stage(Enum):
    UNSTARTED = auto()
    NEW = auto()
    WARM = auto()
    """It has got through the start of a call."""


@dataclass
class _Follower:
    circumstances: object
    """Those that it was started in."""
    actor: Any
    first_answer: Any
    """Its process id."""
    warmed_up: Any
    is_here: bool
    process: psutil.Process | None = None
    """Once it is known, on this machine."""
    is_warm: bool = False
    start_cold: Callable[[], "_Follower"] | None = None
    """For one that was a spare."""
    last_order: Any = None
    """Ray would print the error of an answer that nobody holds."""


_followers: dict[int, _Follower] = {}
_spares: dict[int, _Follower] = {}
"""For ranks that a growing trial may get. They have imported its libraries, and have no device yet."""


def followers_for(layout: Layout, preload: list[str] | None = None, *, has_borrowed: bool = False) -> dict[int, Any]:
    """The actor of each rank from 1 on. Starts those that are missing, and does not wait for them."""
    context = ray.get_runtime_context()
    masks: dict[int, Any] = {0: environment.read(environment.MASKS)}
    shared = (context.get_node_id(), context.get_job_id(), masks[0])
    followers: dict[int, Any] = {}
    for rank in layout.ranks[1:]:
        node = rank.node
        circumstances = (*shared, node.bundle, node.remote_id, node.gpus_to_claim, rank.local_rank, rank.device)
        if rank.index in _followers and _followers[rank.index].circumstances != circumstances:
            dismiss(rank.index)
        if rank.node_rank not in masks and rank.local_rank:
            masks[rank.node_rank] = followers[rank.index - rank.local_rank].masks.remote()
        if rank.index not in _followers:
            own = masks.get(rank.node_rank, {} if node.gpus_to_claim else {environment.MASK: ""})
            modules = _heavy_modules() if preload is None else preload
            start_cold = partial(_start_cold, rank, circumstances, own, modules)
            if has_borrowed and (spare := _spares.pop(rank.index, None)):
                card = (this_call := call.current()) and this_call.process.uuid
                answer = spare.actor.take_over.remote(rank, ProcessState.capture(), modules, card)
                _followers[rank.index] = replace(
                    spare, circumstances=circumstances, warmed_up=answer, start_cold=start_cold
                )
            else:
                _followers[rank.index] = start_cold()
        followers[rank.index] = _followers[rank.index].actor
    return followers


def _start_cold(rank: Rank, circumstances: object, masks: Any, modules: list[str]) -> _Follower:
    actor = _start(rank, masks)
    pid, warmed_up = actor.ask.remote(os.getpid), actor.warm_up.remote(rank, ProcessState.capture(), modules)
    return _Follower(circumstances, actor, pid, warmed_up, is_here=rank.node.remote_id is None)


def start_spare(beside: Rank, rank: int, modules: list[str]) -> None:
    """The user's own modules are left out, since they may use CUDA as they are imported, or change between trials."""
    actor = _start(replace(beside, index=rank), environment.read(environment.MASKS))
    pid, warmed_up = (
        actor.ask.remote(os.getpid),
        actor.stand_by.remote(ProcessState.capture(), ownership.libraries_behind(modules)),
    )
    _spares[rank] = _Follower(None, actor, pid, warmed_up, is_here=True)


def spares() -> dict[int, bool]:
    """Whether each has done its imports."""
    return {rank: bool(ray.wait([each.warmed_up], timeout=0)[0]) for rank, each in _spares.items()}


def dismiss_spares() -> None:
    while _spares:
        ray.kill(_spares.popitem()[1].actor)


def stage_of(rank: int) -> Stage:
    if (follower := _followers.get(rank)) is None or follower.is_warm:  # the watchdog may just have dismissed it
        return Stage.WARM
    return Stage.NEW if ray.wait([follower.first_answer], timeout=0)[0] else Stage.UNSTARTED


def has_warmed_up(rank: int) -> bool | None:
    """None while it is importing, and False if it has died over that."""
    if not ray.wait([answer := _followers[rank].warmed_up], timeout=0)[0]:
        return None
    with suppress(ray.exceptions.RayError):
        ray.get(answer)
        return True
    if (start_cold := _followers[rank].start_cold) is None:
        return False
    dismiss(rank)
    _followers[rank] = start_cold()
    return None


def process_of(rank: int) -> psutil.Process | None:
    """For a rank on this machine."""
    with suppress(KeyError, psutil.Error, ray.exceptions.RayError):
        if (follower := _followers[rank]).is_here and follower.process is None:
            follower.process = psutil.Process(ray.get(follower.first_answer, timeout=0))
        return follower.process
    return None


def note_started(rank: int, pid: int) -> None:
    if (follower := _followers.get(rank)) is not None and not follower.is_warm:
        follower.is_warm = True
        with suppress(psutil.Error):
            follower.process = psutil.Process(pid) if follower.is_here else None


def ask_each(question: Callable[[], T]) -> dict[int, T]:
    """Each answers once it has cleaned up after the last call. One that does not is left out."""
    answers = {}
    for rank, answer in {rank: each.actor.ask.remote(question) for rank, each in _followers.items()}.items():
        with suppress(ray.exceptions.RayError):
            answers[rank] = ray.get(answer, timeout=_SECONDS_TO_ANSWER)
    return answers


def tell_each(order: Callable[[], None]) -> None:
    """Each carries it out before the next call. One that is lost is found then."""
    for each in _followers.values():
        each.last_order = each.actor.ask.remote(order)


def have_each(order: Callable[[], None]) -> None:
    """Waits for that. One that has not carried it out is ended."""
    for rank in _followers.keys() - ask_each(order).keys():
        dismiss(rank)


def _heavy_modules() -> list[str]:
    """What of this package the caller has loaded, the ranks will need too."""
    return [name for name in list(sys.modules) if name.startswith("lightning_tune_dp._lightning.strategies.")]


def _start(rank: Rank, masks: Any) -> Any:
    node = rank.node
    placement: Any
    if node.bundle is None:
        placement = NodeAffinitySchedulingStrategy(node.remote_id or ray.get_runtime_context().get_node_id(), False)
    else:
        placement = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), node.bundle)  # type: ignore[arg-type]
    # The trial's own actor holds all of the first bundle, so an actor that asked for anything there would never start.
    gpus = node.gpus_to_claim if rank.local_rank == 0 else 0
    actor = ray.remote(num_cpus=0, num_gpus=gpus, max_restarts=0, scheduling_strategy=placement)(FollowerActor)
    is_beside_a_trial = node.bundle is not None and node.remote_id is None
    return actor.remote(rank.index, masks, rank.device.mask, os.getpid() if is_beside_a_trial else None)


def dismiss(*ranks: int) -> None:
    """End those ranks, or all of them. The next call starts new ones."""
    for rank in ranks or list(_followers):
        if (follower := _followers.pop(rank, None)) is None or not ray.is_initialized():
            continue
        with suppress(ValueError, ray.exceptions.RayError):  # it belonged to a Ray that has since been shut down
            ray.kill(follower.actor)
        with suppress(psutil.Error):  # a stopped process cannot obey Ray, and would keep its card
            if follower.process is not None and follower.process.status() == psutil.STATUS_STOPPED:
                follower.process.kill()
