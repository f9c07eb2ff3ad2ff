"""What a search knows of its devices, and of the processes on them. Plain values, with no Ray and no clock."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

MORE_ROOM_GB = 1.0
"""Cards that differ by less count as equally empty."""
_REMEMBERED = 64
"""Of trials. A searcher moves on to other configs, so older ones say less."""


@dataclass(frozen=True)
class Report:
    """What a process measures of itself, of its card and of its host. Times are by the clock of its node."""

    at: float = 0.0
    trial: str = ""
    """Empty between two trials."""
    steps: int = 0
    seconds: float = 0.0
    """Those that the trial's `steps` took."""
    last_step_at: float = 0.0
    is_working: bool = False
    """It has trained lately, and has not been told to wait."""
    ranks: int = 1
    card_gb: float = 0.0
    """The trial's peak, with the CUDA context."""
    host_gb: float = 0.0
    cores: float = 0.0
    card_free_gb: float = math.inf
    host_free_gb: float = math.inf
    idle_cores: float = math.inf


@dataclass(frozen=True)
class Order:
    """What the search tells a process."""

    is_shared: bool = False
    """Other trials work on its device."""
    has_company: bool = False
    """Other processes of the search are on its device, if only idle ones."""
    is_exclusive: bool = False
    """It has the best that there is, so a shortage is its own."""
    must_wait: bool = False
    needless_loss: float = 0.0
    """The part of its speed that it loses to its neighbours, while another device stands idle."""


@dataclass
class Pace:
    steps: int = 0
    seconds: float = 0.0


@dataclass(eq=False)
class Node:
    cores: float
    memory_gb: float
    """Both as Ray counts them, which respects a container's limits."""
    latest: Report = field(default_factory=Report)


@dataclass(eq=False)
class Device:
    """A card, or on a cluster without any, the cores of one rank."""

    node: Node
    total_gb: float = math.inf
    free_gb: float = math.inf
    free_at_first_gb: float = math.inf
    """Before this search used it."""
    seats: list["Seat"] = field(default_factory=list)
    """The oldest first."""
    changed_at: float = 0.0
    """When `working` last did."""

    @property
    def room_gb(self) -> float:
        """What would be free without this search."""
        return min(self.free_at_first_gb, self.free_gb + sum(seat.report.card_gb for seat in self.seats))

    @property
    def is_used_by_others(self) -> bool:
        return self.room_gb < self.total_gb - MORE_ROOM_GB

    @property
    def working(self) -> int:
        return sum(seat.report.is_working for seat in self.seats)


@dataclass(eq=False)
class Seat:
    """The place of one process, which runs one trial after another."""

    device: Device
    is_exclusive: bool = False
    report: Report = field(default_factory=Report)
    earlier_report: Report = field(default_factory=Report)
    has_trained: bool = False
    paces: defaultdict[int, Pace] = field(default_factory=lambda: defaultdict(Pace))
    """Of its current trial, by the number of trials that were working on the device."""


@dataclass
class Search:
    least_gb: float | None = None
    """The user's `gpu_memory_gb`."""
    devices: list[Device] = field(default_factory=list)
    waiting: float = 0
    waiting_to_be_alone: int = 0
    most_devices: float = math.inf
    """Those that it may keep, if other work waits too."""
    idle_devices: int = 0
    """In the cluster, with those that its own trials have only borrowed."""
    comparisons: defaultdict[int, dict[str, tuple[Pace, Pace]]] = field(default_factory=lambda: defaultdict(dict))
    """By a number of trials on a device: the pace of each trial with one fewer, and with so many."""
    needs: dict[str, Report] = field(default_factory=dict)
    """The last report of each trial that has trained."""

    @property
    def seats(self) -> list[Seat]:
        return [seat for device in self.devices for seat in device.seats]

    def add(self, seat: Seat) -> None:
        seat.device.seats.append(seat)
        self.waiting -= not seat.is_exclusive
        self.waiting_to_be_alone -= seat.is_exclusive

    def remove(self, seat: Seat) -> None:
        device = seat.device
        if seat.report.is_working:
            device.changed_at = device.node.latest.at
        device.seats.remove(seat)
        device.free_gb += seat.report.card_gb

    def hear(self, seat: Seat, report: Report) -> None:
        """Steps count one report late, when a neighbour that has come or gone during them has said so too."""
        device, earliest, earlier = seat.device, seat.earlier_report, seat.report
        seat.earlier_report, seat.report, device.free_gb = earlier, report, report.card_free_gb
        device.node.latest = max(report, device.node.latest, key=lambda each: each.at)
        if (report.is_working, report.ranks) != (earlier.is_working, earlier.ranks):
            device.changed_at = report.at
        if report.trial != earlier.trial or report.ranks != earlier.ranks:
            seat.paces.clear()
        elif earliest.trial == report.trial and earliest.last_step_at > device.changed_at and report.ranks == 1:
            self._count(seat, earlier.steps - earliest.steps, earlier.seconds - earliest.seconds)
        if report.steps:
            seat.has_trained = True
            _remember(self.needs, report.trial, report)

    def _count(self, seat: Seat, steps: int, seconds: float) -> None:
        working, paces = seat.device.working, seat.paces
        paces[working].steps += steps
        paces[working].seconds += seconds
        for more in (working, working + 1):
            if more in paces and more - 1 in paces:
                _remember(self.comparisons[more], seat.report.trial, (paces[more - 1], paces[more]))


def _remember(by_trial: dict[str, Any], trial: str, value: object) -> None:
    by_trial[trial] = value
    if len(by_trial) > _REMEMBERED:
        del by_trial[next(iter(by_trial))]
