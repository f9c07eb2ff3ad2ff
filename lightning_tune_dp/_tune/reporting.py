"""What the package tells people and Tune about a call."""

import time
from collections.abc import Mapping
from typing import Any

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks import call
from lightning_tune_dp._tune import trial

Reading = tuple[float, float | None]


def announce(kind: str, batch: str = "") -> None:
    """One line on rank 0 that says what runs where. A trial says the same thing only once."""
    this_call, this_trial = call.current(), trial.current()
    if this_call is None or this_call.rank:
        return
    nodes: dict[str, list[str]] = {}
    for process in this_call.processes:
        nodes.setdefault(process.node, []).append(f"rank {process.rank} on {process.card}")
    where = "; ".join(f"{', '.join(ranks)} of {node}" for node, ranks in nodes.items())
    ranks = count(len(this_call.processes), "rank")
    line = f"{kind}, {ranks} over {this_call.backend}: {where}{f'; {batch}' if batch else ''}."
    if this_trial is None:
        log.info(line)
    elif this_trial.is_new(line):
        log.info("Trial %s: %s", this_trial.id, line)


def read_meters() -> list[Reading]:
    """Every rank calls this."""
    this_call = call.current()
    return [] if this_call is None else this_call.channel.gather(this_call.meter.read(), "the meters of a report")


def result_of(metrics: Mapping[str, Any], readings: list[Reading], size_of_pieces: int | None = None) -> dict[str, Any]:
    """The metrics, with the fields that say where the trial runs. Users store those, so their names are fixed."""
    this_call, this_trial, result = call.current(), trial.current(), dict(metrics)
    if this_call is None or this_trial is None:
        return result
    result |= {
        "ranks/world_size": len(this_call.processes),
        "ranks/cards": ",".join(f"{process.node}/{process.card}" for process in this_call.processes),
        "ranks/gpu_fraction": float(this_call.layout.gpu_fraction),
        "ranks/started_at": this_trial.started_at,
        "ranks/reported_at": time.time(),
    }
    if size_of_pieces is not None:
        result["ranks/micro_batch_size"] = size_of_pieces
    for rank, (memory, speed) in enumerate(readings):
        result[f"ranks/peak_memory_gb/{rank}"] = memory
        if speed is not None:
            result[f"ranks/samples_per_second/{rank}"] = speed
    return result


def wait_for_rank_0() -> None:
    """Every rank calls this after a report. If Tune has stopped the trial, this is where the others find out."""
    if (this_call := call.current()) is not None:
        this_call.channel.barrier("the end of a report")
