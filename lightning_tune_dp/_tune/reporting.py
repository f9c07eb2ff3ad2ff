"""What the package tells people and Tune about a call."""

import os
import time
from collections.abc import Mapping
from typing import Any

import ray

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.process import cards, environment
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.reservation import Reservation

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
        return
    this_trial.working_from = this_trial.working_from or time.time()
    location_fields(this_trial)
    if this_trial.is_new(line):
        this_trial.say(f"Trial {this_trial.id}: {line}")


def read_meters() -> list[Reading]:
    """Every rank calls this."""
    if (this_call := call.current()) is None or not this_call.in_trial:
        return []
    readings = this_call.channel.gather(this_call.meter.read(), "the meters of a report")
    if (this_trial := trial.current()) is not None:
        for name, value in _meter_fields(readings).items():
            earlier = this_trial.meters.get(name, 0.0)
            this_trial.meters[name] = max(value, earlier) if "peak" in name else value or earlier
    return readings


def _meter_fields(readings: list[Reading]) -> dict[str, float]:
    fields = {}
    for rank, (memory, speed) in enumerate(readings):
        fields[f"ranks/peak_memory_gb/{rank}"] = memory
        if speed is not None:
            fields[f"ranks/samples_per_second/{rank}"] = speed
    return fields


def location_fields(this_trial: trial.Trial | None) -> dict[str, Any]:
    """The fields that say where a trial runs. Users store those, so their names are fixed."""
    if this_trial is None:
        return {}
    if (this_call := call.current()) is not None:
        this_trial.cards = [f"{process.node}/{process.card}" for process in this_call.processes]
    this_trial.cards = this_trial.cards or _reserved_here(this_trial.reservation)
    borrowed = {"ranks/borrowed": ",".join(map(str, this_trial.borrowed))} if this_trial.reservation.max_devices else {}
    return borrowed | {
        "ranks/world_size": len(this_trial.cards),
        "ranks/cards": ",".join(this_trial.cards),
        "ranks/gpu_fraction": float(this_trial.reservation.gpu_fraction),
        "ranks/started_at": this_trial.started_at,
        "ranks/working_from": this_trial.working_from or this_trial.started_at,
        "ranks/reported_at": time.time(),
    }


def _reserved_here(reservation: Reservation) -> list[str]:
    names = ["cpu"] * reservation.holdings[0].devices
    if reservation.holds_gpus:
        found, entries = cards.survey(), os.environ.get(environment.MASK, "").split(",")
        names = [f"gpu{next((card.index for card in found if card.is_called(entry)), entry)}" for entry in entries]
    return [f"{ray.util.get_node_ip_address()}/{name}" for name in names]


def result_of(metrics: Mapping[str, Any], readings: list[Reading], size_of_pieces: int | None = None) -> dict[str, Any]:
    fields = location_fields(trial.current())
    if size_of_pieces is not None:
        fields["ranks/micro_batch_size"] = size_of_pieces
    fields |= _meter_fields(readings)
    return {**metrics, **{_OnItsWay(name): value for name, value in fields.items()}}


class _Last(str):
    """Tune's tables are sorted by name, and the user's metrics belong ahead of our fields. Files get a plain string."""

    def __lt__(self, other: str) -> bool:
        return isinstance(other, _Last) and str.__lt__(self, other)

    def __gt__(self, other: str) -> bool:
        return not isinstance(other, _Last) or str.__gt__(self, other)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Last":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return str, (str(self),)


class _OnItsWay(_Last):
    """To the driver."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _Last, (str(self),)


def wait_for_rank_0() -> None:
    """Every rank calls this after a report. If Tune has stopped the trial, this is where the others find out."""
    if (this_call := call.current()) is not None:
        this_call.channel.barrier("the end of a report")
