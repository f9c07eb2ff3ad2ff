"""`lightning-tune-dp check`: is this machine or cluster ready for multi-device trials?"""

import argparse
import io
import logging
import platform
import tempfile
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

from lightning_tune_dp._cli import findings, machine
from lightning_tune_dp._log import count, log

_MOST_CPU_TRIALS = 4
"""A large machine would otherwise start a hundred processes to show the same thing."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", type=int, help="devices for each trial (default: 2, or 1 with a single GPU)")
    parser.add_argument("--address", help="a running Ray cluster (default: start a local one)")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to allow the trials (default: 300)")


def run(arguments: argparse.Namespace) -> int:
    import ray

    from lightning_tune_dp._ranks import local_ray
    from lightning_tune_dp._tune.request import LONGEST_TIMEOUT, SHORTEST_TIMEOUT, check_count

    if arguments.devices is not None:
        check_count("devices", arguments.devices)
    if not SHORTEST_TIMEOUT.total_seconds() <= arguments.timeout <= LONGEST_TIMEOUT.total_seconds():
        raise ValueError(
            f"--timeout must be from a millisecond to 100 years, in seconds, but got {arguments.timeout:g}. "
            "Try: --timeout 300"
        )
    packages = ("lightning-tune-dp", "torch", "lightning", "ray")
    print(", ".join([*(f"{name} {version(name)}" for name in packages), f"Python {platform.python_version()}"]))
    connected_before = ray.is_initialized()
    try:
        if arguments.address and not connected_before:
            ray.init(address=arguments.address, logging_level=logging.WARNING, log_to_driver=False)
        else:
            local_ray.start(log_to_driver=False)
    except (ConnectionError, OSError) as error:
        raise ValueError(f"Cannot reach Ray at {arguments.address}: {error} See `ray status`.") from error
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        found = _examine(arguments.devices, arguments.timeout)
    finally:
        log.setLevel(level)
        if not connected_before:
            ray.shutdown()
    print(findings.table(found))
    return int(any(finding.problem for finding in found))


def _examine(devices: int | None, seconds: float) -> list[findings.Finding]:
    import ray

    from lightning_tune_dp._ranks.process import cards
    from lightning_tune_dp._tune import capacity
    from lightning_tune_dp._tune.request import Request

    nodes = [node for node in ray.nodes() if node["Alive"]]
    gpus = [int(node["Resources"].get("GPU", 0)) for node in nodes]
    seen_by_nvml, unfit = 0, []
    for node, number in zip(nodes, gpus, strict=True):
        cpus = node["Resources"].get("CPU", 0)
        print(f"Node {node['NodeManagerAddress']}: Ray has {count(cpus, 'CPU')} and {count(number, 'GPU')}")
        for card in capacity.ask(node["NodeID"], cards.survey):
            seen_by_nvml += 1
            print(f"  gpu{card.index}  {card.name}  {card.free_gb:.1f} of {card.total_gb:.1f} GB free  {card.uuid}")
        if remark := capacity.ask(node["NodeID"], machine.remark_on_shared_memory, number):
            print(f"  {remark}")
        if problem := capacity.ask(node["NodeID"], machine.why_torch_cannot_use_the_cards):
            unfit.append(findings.Finding("torch can use the cards", node["NodeManagerAddress"], problem))
    if unfit:
        return unfit
    if not any(gpus):
        hidden = f" NVML shows {seen_by_nvml}: see CUDA_VISIBLE_DEVICES and `ray start --num-gpus`." * bool(
            seen_by_nvml
        )
        print(f"No GPU: checking CPU ranks.{hidden}")
    devices = devices or min(2, max(gpus) or 2)
    # CPUs must not be what keeps a card out of the check.
    room = [
        node["Resources"].get("CPU", 0) / (number or devices)
        for node, number in zip(nodes, gpus, strict=True)
        if number or not any(gpus)
    ]
    cpus_per_device = max(int(100 * min(1, min(room) if any(gpus) else max(room))) / 100, 0.01)
    plan = capacity.plan_for(Request(devices, "auto", 1, cpus_per_device, None, 1.0, None), devices)
    sizes = [devices] * (plan.trials_at_once if plan.on_gpu else min(plan.trials_at_once, _MOST_CPU_TRIALS))
    if not sizes:
        raise ValueError(f"{plan.shortfall()} The cluster may grow, but the check needs its nodes now.")
    sizes += [1] * (sum(gpus) - sum(sizes))  # the cards left over
    print(f"Running {count(len(sizes), 'trial')} at once, with {count(devices, 'rank')} each ...", flush=True)
    return findings.judge(_run_trials(sizes, cpus_per_device, seconds), len(sizes), sum(gpus))


def _run_trials(sizes: list[int], cpus_per_device: float, seconds: float) -> list[Any]:
    """For each trial its `findings.Observation`, or the text of its error."""
    import ray
    from ray import tune

    from lightning_tune_dp import with_devices
    from lightning_tune_dp._cli import probe

    desk: Any = ray.remote(num_cpus=0)(probe.Desk).remote()
    trainable = with_devices(probe.trial, lambda config: sizes[config["number"]], cpus_per_device=cpus_per_device)
    with tempfile.TemporaryDirectory() as storage, redirect_stdout(io.StringIO()):
        tune_log = logging.getLogger("ray.tune")
        level = tune_log.level
        tune_log.setLevel(logging.CRITICAL)
        try:
            analysis = tune.run(
                tune.with_parameters(trainable, desk=desk, trials=len(sizes), seconds=seconds / 2),
                config={"number": tune.grid_search(list(range(len(sizes))))},
                storage_path=storage,
                time_budget_s=seconds,
                raise_on_failed_trial=False,
                verbose=0,
            )
        finally:
            tune_log.setLevel(level)
        errors = [str(trial.get_error()) for trial in analysis.trials if trial.status == "ERROR"]
    return [*ray.get(desk.collected.remote()), *errors]
