"""The ranks other than 0, kept warm between calls.

The pool belongs to the process, because libraries such as darts copy a strategy and build a Trainer for each call. Its
actors are never detached or restarted, so they end with this process however it ends.
"""

import sys
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from lightning_tune_dp._ranks.peer import Peer
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Layout, Seat
from lightning_tune_dp._ranks.process.process_state import ProcessState

_peers: dict[int, tuple[object, Any]] = {}
"""For each rank: the circumstances that it was started in, and its actor."""


def peers_for(layout: Layout, preload: list[str] | None = None) -> dict[int, Any]:
    """The actor of each rank from 1 on. Starts those that are missing, and does not wait for them."""
    context = ray.get_runtime_context()
    masks: dict[int, Any] = {0: environment.read([environment.MASK])[environment.MASK]}
    shared = (context.get_node_id(), context.get_job_id(), masks[0])
    peers: dict[int, Any] = {}
    for seat in layout.seats[1:]:
        node = seat.node
        circumstances = (*shared, node.bundle, node.elsewhere, node.gpus_to_claim, seat.local_rank, seat.device_index)
        if seat.rank in _peers and _peers[seat.rank][0] != circumstances:
            dismiss(seat.rank)
        if seat.node_rank not in masks and seat.local_rank:
            masks[seat.node_rank] = peers[seat.rank - seat.local_rank].mask.remote()
        if seat.rank not in _peers:
            _peers[seat.rank] = circumstances, _start(seat, masks.get(seat.node_rank, ""))
            _peers[seat.rank][1].warm_up.remote(
                seat, ProcessState.capture(), _heavy_modules() if preload is None else preload
            )
        peers[seat.rank] = _peers[seat.rank][1]
    return peers


def _heavy_modules() -> list[str]:
    """What of this package the caller has loaded, the ranks will need too."""
    return [name for name in list(sys.modules) if name.startswith("lightning_tune_dp._lightning.")]


def _start(seat: Seat, mask: Any) -> Any:
    node = seat.node
    placement: Any
    if node.bundle is None:
        placement = NodeAffinitySchedulingStrategy(node.elsewhere or ray.get_runtime_context().get_node_id(), False)
    else:
        placement = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), node.bundle)  # type: ignore[arg-type]
    # The trial's own actor holds all of the first bundle, so an actor that asked for anything there would never start.
    gpus = node.gpus_to_claim if seat.local_rank == 0 else 0
    actor = ray.remote(num_cpus=0, num_gpus=gpus, max_restarts=0, scheduling_strategy=placement)(Peer)
    return actor.remote(seat.rank, mask, keep_mask=gpus > 0)


def dismiss(*ranks: int) -> None:
    """End those ranks, or all of them. The next call starts new ones."""
    for rank in ranks or list(_peers):
        _, actor = _peers.pop(rank, (None, None))
        if actor is not None and ray.is_initialized():
            try:
                ray.kill(actor)
            except (ValueError, ray.exceptions.RayError):
                continue  # it belonged to a Ray that has since been shut down
