"""Which trial goes where, as a function of the measurements alone. Nothing here changes anything.

A device takes one more trial while trials wait, there is room, and the last one that it took has made them faster
together. Configs differ, so a trial's pace is only ever compared with its own.
"""

import math
import operator
from collections import Counter
from statistics import fmean

from lightning_tune_dp._tune.packing.measurements import MORE_ROOM_GB, Device, Node, Order, Pace, Report, Search, Seat

GAIN = 1.1
"""One more trial must make a device do at least so many times the work."""
SHORTAGES = _CARD, _MEMORY, _CORES = "the card's memory", "the host's memory", "the host's cores"
_STEPS_OF_A_PACE, _SECONDS_OF_A_PACE = 3, 0.5
_SECONDS_TO_GIVE_UP = 3.0
"""A verdict against sharing stands, so it takes more evidence than one in favour."""
_NEARLY_IDLE = 0.85
"""Trials that keep so much of their pace leave their device mostly idle."""
_HEADROOM = 1.1


def gain(search: Search, trials: int) -> float | None:
    """The work of a device with so many trials, against one fewer. None while that is unknown."""
    pairs = [pair for pair in search.comparisons.get(trials, {}).values() if all(map(_is_known, pair))]
    if not pairs:
        return None
    ratios = [(more.steps / more.seconds) / (fewer.steps / fewer.seconds) for fewer, more in pairs]
    weights = [min(fewer.seconds, more.seconds, _SECONDS_TO_GIVE_UP) for fewer, more in pairs]
    slowed_to = sum(map(operator.mul, ratios, weights)) / sum(weights)
    found = min(slowed_to, 1.0) * trials / (trials - 1)
    return found if found >= GAIN or sum(more.seconds for _, more in pairs) >= _SECONDS_TO_GIVE_UP else None


def _is_known(pace: Pace | None) -> bool:
    return pace is not None and pace.steps >= _STEPS_OF_A_PACE and pace.seconds >= _SECONDS_OF_A_PACE


class Policy:
    """The decisions that follow from one state of the measurements."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.work = [1.0]
        """That of a device with 1, 2, ... trials, as far as each further one has been shown to gain."""
        while (found := gain(search, len(self.work) + 1)) is not None and found >= GAIN:
            self.work.append(self.work[-1] * found)
        self.gain_of_one_more = found
        self._proven = len(self.work)
        self._most = self._proven + (found is None)
        is_promising = found is None and self._proven > 1 and self.work[-1] >= _NEARLY_IDLE * self._proven
        self._most_processes = self._most + is_promising
        """Starting one takes longer than measuring, so the one after the next may start too, and pause."""
        self._usual = _usual_needs(search)
        self._best_room = max((device.room_gb for device in search.devices), default=0.0)
        self._clearing = self._devices_to_clear()

    # Where a waiting trial goes

    def next_seat(self, *, expects_devices: bool = False) -> Seat | None:
        """Once the seat has been added to the search, this can be asked again."""
        search = self._search

        def is_good_enough(device: Device) -> bool:
            return not (expects_devices and (device.seats or device.is_used_by_others))

        if search.waiting_to_be_alone > 0:
            for device, is_for_one in self._clearing.items():
                if is_for_one and not device.seats and is_good_enough(device):
                    return Seat(device, is_exclusive=True)
        if search.waiting > 0:
            starting = Counter(seat.device.node for seat in search.seats if not seat.has_trained)
            for device in sorted(search.devices, key=lambda device: (len(device.seats), -device.room_gb)):
                if is_good_enough(device) and not self.obstacle(device, starting[device.node]):
                    return Seat(device)
        return None

    def obstacle(self, device: Device, starting: int) -> str:
        """What keeps one more trial off the device, on whose node so many processes are `starting`."""
        seats = device.seats
        if device in self._clearing or any(seat.is_exclusive or seat.report.ranks > 1 for seat in seats):
            return "its trial needs it alone"
        if not seats:
            return "" if self.is_usable(device) else _CARD
        if len(seats) >= self._most_processes:
            return "sharing does not gain"
        if len(seats) == self._proven and not all(seat.has_trained for seat in seats):
            return "its pace is unknown"
        if self._room_gb(device, seats) < self._usual.card_gb:
            return _CARD
        return self._shortage_of_the_host(device.node, starting)

    def is_usable(self, device: Device) -> bool:
        """Others may have filled it. If no card has room for a usual trial, the emptiest are tried all the same."""
        if device.room_gb < (self._search.least_gb or 0):
            return False
        return device.room_gb >= min(self._usual.card_gb, self._best_room - MORE_ROOM_GB)

    def _room_gb(self, device: Device, seats: list[Seat]) -> float:
        """The card shows what trials use so far, and one that has just begun will take more."""
        peaks = [seat.report.card_gb * _HEADROOM if seat.report.steps else self._usual.card_gb for seat in seats]
        claims = sum(max(peak, self._search.least_gb or 0) for peak in peaks)
        return device.room_gb - claims

    def _shortage_of_the_host(self, node: Node, starting: int) -> str:
        usual, latest = self._usual, node.latest
        processes = 1 + sum(len(device.seats) for device in self._search.devices if device.node is node)
        if (starting + 1) * usual.host_gb > latest.host_free_gb or processes * usual.host_gb > node.memory_gb:
            return _MEMORY
        if (starting + 1) * usual.cores / GAIN > latest.idle_cores or processes * usual.cores > node.cores * GAIN:
            return _CORES
        return "other processes are starting" if starting >= max(latest.idle_cores, 1) else ""

    def _devices_to_clear(self) -> dict[Device, bool]:
        """Those that take no further trial, and whether that is for a trial which needs one alone."""
        search = self._search
        devices = sorted(search.devices, key=lambda device: len(device.seats))
        surplus = int(max(len(devices) - search.most_devices, 0))
        roomy = [
            device
            for device in devices[surplus:]
            if device.room_gb >= self._best_room - MORE_ROOM_GB and self.is_usable(device)
            if not any(seat.is_exclusive for seat in device.seats)
        ]
        return dict.fromkeys(devices[:surplus], False) | dict.fromkeys(roomy[: search.waiting_to_be_alone], True)

    # When a trial has ended

    def keeps(self, seat: Seat) -> bool:
        """Whether its process may take the next trial."""
        device = seat.device
        if seat.is_exclusive or device in self._clearing or len(device.seats) > self._most_processes:
            return False
        others = [each for each in device.seats if each is not seat]
        return self._room_gb(device, others) >= self._usual.card_gb if others else self.is_usable(device)

    def is_needed(self, device: Device) -> bool:
        """An empty card without room is kept too, or Ray would hand it over again and again."""
        is_waited_for = self._search.waiting + self._search.waiting_to_be_alone > 0
        return bool(device.seats) or (is_waited_for and self._clearing.get(device, True))

    # While trials run

    def orders(self) -> dict[Seat, Order]:
        search, orders = self._search, {}
        idle = 0 if search.waiting + search.waiting_to_be_alone else search.idle_devices
        for device in sorted(search.devices, key=lambda device: -len(device.seats)):
            running = [seat for seat in device.seats if seat.report.trial]
            paused = self._to_pause([seat for seat in running if seat.has_trained])
            for seat in reversed(device.seats):
                loss = 0.0
                if idle and seat in running[1:]:
                    idle, loss = idle - 1, 1.0 if seat in paused else self._loss(len(running))
                is_shared = any(each is not seat and (each in running or not each.has_trained) for each in device.seats)
                orders[seat] = Order(is_shared, len(device.seats) > 1, seat.is_exclusive, seat in paused, loss)
        return orders

    def _to_pause(self, seats: list[Seat]) -> list[Seat]:
        """Those that have turned out to be too many. Or the youngest, until another has a pace to compare with."""
        seats, too_many = seats[: self._most], seats[self._most :]
        if len(seats) <= self._proven:
            return too_many
        with_all, without_it = (
            any(_is_known(seat.paces.get(trials)) for seat in seats[:-1]) for trials in (len(seats), len(seats) - 1)
        )
        return [seats[-1], *too_many] if with_all and not without_it else too_many

    def _loss(self, trials: int) -> float:
        trials = min(trials, self._proven)
        return 1 - self.work[trials - 1] / trials


def _usual_needs(search: Search) -> Report:
    """Enough memory for three trials in four. Planning for the largest would let one config end all sharing."""
    if not (needs := search.needs.values()):
        return Report(card_gb=math.inf)
    card_gb, host_gb = (
        sorted(getattr(each, name) for each in needs)[3 * len(needs) // 4] for name in ("card_gb", "host_gb")
    )
    card_gb = max(card_gb * _HEADROOM, search.least_gb or 0)
    return Report(card_gb=card_gb, host_gb=host_gb, cores=fmean(each.cores for each in needs))
