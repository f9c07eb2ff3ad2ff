"""Ask the live cluster whether a trial can ever run. Tune itself would wait for ever."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process import cards
from lightning_tune_dp._tune.plan import Plan, Resources
from lightning_tune_dp._tune.request import Request


def live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def plan_for(request: Request, devices: int) -> Plan:
    """Raises ValueError if the cluster has no room for such a trial, and cannot grow to have any."""
    nodes = live_nodes()
    plan = Plan(request, devices, list(nodes.values()))
    if request.is_automatic and plan.on_gpu:  # cores are measured, so they must not keep a card empty
        for_each = (each.get("CPU", 0) / each["GPU"] for each in nodes.values() if each.get("GPU"))
        cpus = max(int(100 * min([request.cpus_per_device, *for_each])), 1) / 100
        plan = replace(plan, request=replace(request, cpus_per_device=cpus))
    if request.leases_cards and not request.accelerator_type and not any(each.get("GPU") for each in nodes.values()):
        future = _future_nodes(nodes)
        if future is None or any(each.get("GPU") for each in future):  # the trial's CPUs alone would fit on the head
            raise ValueError(
                "With `gpu_fraction` or `gpu_memory_gb` a trial reserves no GPU from Ray, so the autoscaler would "
                "not add a node for it, and no node with GPUs is up. Name the kind of card, as in "
                '`accelerator_type="A100"`.'
            )
    if not plan.trials_at_once:
        future = _future_nodes(nodes)
        if future is not None and not replace(plan, nodes=[*plan.nodes, *future]).trials_at_once:
            raise ValueError(plan.shortfall())
    elif plan.on_gpu and (request.gpu_memory_gb is not None or (plan.leases_cards and plan.is_short_of_cpus)):
        with_cards = [node for node, resources in nodes.items() if resources.get("GPU") and plan.suits(resources)]
        sizes = [card.total_gb for node in with_cards for card in _ask(node, cards.survey)]
        if request.gpu_memory_gb is not None:
            _check_memory(request, max(sizes, default=0))
        plan = replace(plan, card_gb=min(sizes, default=None))
    return plan


def _future_nodes(nodes: dict[str, Resources]) -> list[Resources] | None:
    head = next((node for node, resources in nodes.items() if ray_internals.HEAD_NODE in resources), None)
    return [] if head is None else _ask(head, _nodes_to_come, ray.get_runtime_context().gcs_address)


def _check_memory(request: Request, largest_gb: float) -> None:
    needed, allowed = request.gpu_memory_gb or 0, cards.cap_gb(request.gpu_fraction, largest_gb)
    if needed > largest_gb:
        raise ValueError(
            f"Each rank asks for `gpu_memory_gb={needed:g}`, but the largest card has {largest_gb:.3g} GB. Ask for "
            "less, and spread the work over more devices, with `TuneFSDPStrategy` if the model is what needs the "
            "memory."
        )
    if needed > allowed:
        raise ValueError(
            f"Each rank asks for `gpu_memory_gb={needed:g}`, but `gpu_fraction={request.gpu_fraction:g}` of the "
            f"largest card leaves {allowed:.3g} GB beside CUDA's context. Pass a `gpu_fraction` of at least "
            f"{min(1, (needed + cards.CONTEXT_GB) / largest_gb):.3g}."
        )


def ask(node: str, question: Callable[..., Any], *arguments: Any) -> Any:
    """Run a function on that node."""
    if node == ray.get_runtime_context().get_node_id():
        return question(*arguments)
    there: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.get(ray.remote(num_cpus=0, scheduling_strategy=there)(question).remote(*arguments))


_ask = cache(ask)  # for what does not change, since each trial is planned anew


def _nodes_to_come(gcs_address: str) -> list[Resources] | None:
    """Run on the head node: the nodes that the autoscaler may add, or None if it may add some that we cannot know.

    Ray has no call for this. A cluster autoscales if its monitor was given a config, or if KubeRay runs the monitor.
    """
    if "--no-monitor" in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
        return None
    for process in psutil.process_iter(["cmdline"]):
        options = dict(word.split("=", 1) for word in process.info["cmdline"] or () if "=" in word)
        port = options.get("--gcs-address", "").rpartition(":")[2]
        if "--autoscaling-config" in options and port == gcs_address.rpartition(":")[2]:
            try:
                return _nodes_in(yaml.safe_load(Path(options["--autoscaling-config"]).expanduser().read_text()))
            except (OSError, KeyError, yaml.YAMLError):
                return None
    return []


def _nodes_in(config: dict[str, Any]) -> list[Resources] | None:
    kinds = [kind for kind in config["available_node_types"].values() if kind.get("max_workers", 1)]
    if not all(kind.get("resources") for kind in kinds):
        return None  # Ray fills them in from the cloud's instance type
    return [kind["resources"] for kind in kinds for _ in range(kind.get("max_workers", config.get("max_workers", 1)))]
