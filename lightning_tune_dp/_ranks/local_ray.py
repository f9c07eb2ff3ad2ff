"""Ranks outside any trial: the Ray that carries them, and where they sit."""

import logging
import os
import socket
from itertools import islice
from typing import Any

import ray

from lightning_tune_dp._log import count
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Device, Layout, Node, first_devices

_SECONDS_TO_ANSWER = 5


def start(*, log_to_driver: bool = True) -> None:
    """Unless a Ray is running or named by RAY_ADDRESS, start one that serves this machine alone."""
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS"):
        ray.init(log_to_driver=log_to_driver)
        return
    private = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with environment.changed(private), ray_internals.starting_on_loopback():
        ray.init(address="local", include_dashboard=False, logging_level=logging.WARNING, log_to_driver=log_to_driver)


def layout_for(devices: tuple[Device, ...], num_nodes: int = 1) -> Layout:
    """This process and its neighbours on `devices`, and as many again on each of `num_nodes - 1` other nodes."""
    import torch  # a study of objectives that need none can start without it

    here = Node(devices, threads=max(1, torch.get_num_threads() // len(devices)))
    if num_nodes == 1:
        if len(devices) > 1:
            start()
        return Layout((here,))
    if not ray.is_initialized():
        ray.init(address=os.environ.get("RAY_ADDRESS", "auto"))
    gpus = 0 if devices[0].index is None else len(devices)
    own = ray.get_runtime_context().get_node_id()
    suitable = (
        node
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != own and node["Resources"].get("GPU", 0) >= gpus and _answers(node)
    )
    others = [
        Node(
            first_devices(len(devices), gpu=gpus > 0),
            threads=max(1, int(node["Resources"].get("CPU", 1)) // len(devices)),
            remote_id=node["NodeID"],
            gpus_to_claim=gpus,
        )
        for node in islice(suitable, num_nodes - 1)
    ]
    if len(others) < num_nodes - 1:
        kind = f" with {count(gpus, 'GPU')}" if gpus else ""
        raise ValueError(
            f"`Trainer(num_nodes={num_nodes})` needs {num_nodes} nodes{kind}, but the Ray cluster has "
            f"{len(others) + 1}. Add nodes with `ray start --address=...`, or pass `num_nodes={len(others) + 1}`."
        )
    return Layout((here, *others))


def _answers(node: dict[str, Any]) -> bool:
    """Ray lists a lost node as alive until it has missed several health checks."""
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), _SECONDS_TO_ANSWER).close()
    except OSError:
        return False
    return True
