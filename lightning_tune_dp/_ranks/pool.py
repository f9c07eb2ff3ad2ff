"""The ranks other than 0, kept warm between calls.

The pool belongs to the process, because libraries such as darts copy a strategy and build a Trainer for each call. Its
actors are never detached or restarted, so they end with this process however it ends.
"""

import sys
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lightning_tune_dp._ranks.follower_actor import FollowerActor
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Layout, Rank
from lightning_tune_dp._ranks.process.process_state import ProcessState

_followers: dict[int, tuple[object, Any]] = {}
"""For each rank: the circumstances that it was started in, and its actor."""


def followers_for(layout: Layout, preload: list[str] | None = None) -> dict[int, Any]:
    """The actor of each rank from 1 on. Starts those that are missing, and does not wait for them."""
    context = ray.get_runtime_context()
    masks: dict[int, Any] = {0: environment.read(environment.MASKS)}
    shared = (context.get_node_id(), context.get_job_id(), masks[0])
    followers: dict[int, Any] = {}
    for rank in layout.ranks[1:]:
        node = rank.node
        circumstances = (*shared, node.bundle, node.remote_id, node.gpus_to_claim, rank.local_rank, rank.device)
        if rank.index in _followers and _followers[rank.index][0] != circumstances:
            dismiss(rank.index)
        if rank.node_rank not in masks and rank.local_rank:
            masks[rank.node_rank] = followers[rank.index - rank.local_rank].masks.remote()
        if rank.index not in _followers:
            own = masks.get(rank.node_rank, {} if node.gpus_to_claim else {environment.MASK: ""})
            _followers[rank.index] = circumstances, _start(rank, own)
            _followers[rank.index][1].warm_up.remote(
                rank, ProcessState.capture(), _heavy_modules() if preload is None else preload
            )
        followers[rank.index] = _followers[rank.index][1]
    return followers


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
    return actor.remote(rank.index, masks, rank.device.mask)


def dismiss(*ranks: int) -> None:
    """End those ranks, or all of them. The next call starts new ones."""
    for rank in ranks or list(_followers):
        _, actor = _followers.pop(rank, (None, None))
        if actor is not None and ray.is_initialized():
            try:
                ray.kill(actor)
            except (ValueError, ray.exceptions.RayError):
                continue  # it belonged to a Ray that has since been shut down
