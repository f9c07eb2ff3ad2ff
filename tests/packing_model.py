"""A model of cards and trials, on which the real policy of `devices="auto"` runs against a simulated clock.

A step keeps its card busy for a share of its time. Trials on one card slow each other once their shares exceed the
whole, and each further one costs all of them a little. More cards divide only the share that is the card's.
"""

import random
from collections import deque
from dataclasses import dataclass, field

from lightning_tune_dp._tune.packing.measurements import Device, Node, Order, Report, Search, Seat
from lightning_tune_dp._tune.packing.policy import Policy

CARD_GB, CONTEXT_GB, CARDS_OF_A_NODE, CORES_OF_A_NODE = 24.0, 1.0, 8, 96
TICK, STEP, SECONDS_TO_START, SECONDS_TO_MOVE = 0.5, 0.05, 10.0, 10.0


@dataclass(eq=False)
class Trial:
    name: str
    busy: float
    gb: float
    seconds: float
    """Alone on one card."""
    epoch: float = float("inf")
    """The seconds between its checkpoints."""
    done: float = 0.0
    restarts: int = 0

    def speed_on(self, cards):
        return max(1 / (1 - self.busy + self.busy / each + 0.03 * (each > 1)) for each in range(1, cards + 1))


@dataclass
class _Process:
    ready_at: float
    trial: Trial | None = None
    steps: float = 0.0
    seconds: float = 0.0
    loss: float = 0.0
    is_warm: bool = False
    order: Order = field(default_factory=Order)


def under_asha(count, kinds, seed, epoch=30.0):
    """`kinds` has a weight, and ranges of the busy share and of GB, for each. A third survives each rung."""
    draw, trials = random.Random(seed), []
    for number in range(count):
        ((_, busy, gb),) = draw.choices(kinds, [weight for weight, *_ in kinds])
        epochs, seconds = 1, epoch * draw.uniform(0.5, 1.5)
        while epochs < 27 and draw.random() < 1 / 3:
            epochs *= 3
        trials.append(
            Trial(str(number), draw.uniform(*busy), draw.uniform(*gb) + CONTEXT_GB, epochs * seconds, seconds)
        )
    return trials


def bound(trials, cards):
    """No schedule ends sooner, even one that knows beforehand how long each trial lasts."""
    of_the_cards = sum(each.seconds * each.busy for each in trials) / cards
    of_the_memory = sum(each.seconds * each.gb for each in trials) / (cards * CARD_GB)
    longest = max(each.seconds / each.speed_on(min(cards, CARDS_OF_A_NODE)) for each in trials)
    return SECONDS_TO_START + max(of_the_cards, of_the_memory, longest)


class Simulation:
    def __init__(self, trials, cards, fixed=None, *, switching=0.98, noise=0.03):
        """With `fixed`, each card has so many processes in place of the policy's. A trial then waits for memory."""
        nodes = [Node(CORES_OF_A_NODE, 1000) for _ in range(0, cards, CARDS_OF_A_NODE)]
        self.search = Search(devices=[Device(nodes[each // CARDS_OF_A_NODE], *[CARD_GB] * 3) for each in range(cards)])
        self.now, self.most_at_once, self.ended = 0.0, 0, []
        self._queues = {False: deque(trials), True: deque()}
        self._processes, self._fixed, self._switching = {}, fixed, switching
        self._noise, self._draw, self._idle_since = noise, random.Random(0), {}

    def run(self):
        while self._processes or any(self._queues.values()):
            self._start_processes()
            self.now += TICK
            policy, lent = Policy(self.search), self._cards_to_lend()
            for seat, process in list(self._processes.items()):
                if process.trial is None and self.now >= process.ready_at:
                    self._start_trial(seat, process, policy)
            for device in self.search.devices:
                self._advance(device, lent)
        return self

    def _start_processes(self):
        search = self.search
        idle = [seat.is_exclusive for seat, process in self._processes.items() if process.trial is None]
        search.waiting, search.waiting_to_be_alone = (
            max(len(self._queues[kind]) - idle.count(kind), 0) for kind in (False, True)
        )
        search.idle_devices, policy = sum(not device.seats for device in search.devices), Policy(search)
        while seat := self._next_fixed_seat() if self._fixed else policy.next_seat():
            search.add(seat)
            self._processes[seat] = _Process(self.now + SECONDS_TO_START)
        for seat, order in {} if self._fixed else policy.orders().items():
            self._processes[seat].order = order

    def _next_fixed_seat(self):
        device = min(self.search.devices, key=lambda each: len(each.seats))
        return Seat(device) if self.search.waiting and len(device.seats) < self._fixed else None

    def _trials_on(self, device):
        return [trial for seat in device.seats if (trial := self._processes[seat].trial)]

    def _start_trial(self, seat, process, policy):
        queue = self._queues[seat.is_exclusive]
        if not queue or (process.is_warm and not self._fixed and not policy.keeps(seat)):
            self._end_process(seat)
            return
        fits = queue[0].gb + sum(each.gb for each in self._trials_on(seat.device)) <= CARD_GB
        if fits or not self._fixed:
            process.trial, process.steps, process.seconds, process.is_warm = queue.popleft(), 0.0, 0.0, True
            if not fits:
                self._start_again(seat)

    def _start_again(self, seat):
        trial = self._processes[seat].trial
        trial.done, trial.restarts = trial.done - trial.done % trial.epoch, trial.restarts + 1
        self._queues[True].append(trial)
        self._end_process(seat)

    def _end_process(self, seat):
        self.search.remove(seat)
        del self._processes[seat]

    def _cards_to_lend(self):
        """To each trial that is alone on its card, by node. A fixed share of a card cannot grow."""
        devices, lent = self.search.devices, {}
        self._idle_since = {each: self._idle_since.get(each, self.now) for each in devices if not each.seats}
        for node in {device.node for device in devices} if self._fixed in (None, 1) else ():
            idle = sum(each.node is node and self.now - since > 3 for each, since in self._idle_since.items())
            lent[node] = idle // max(sum(each.node is node and len(each.seats) == 1 for each in devices), 1)
        return lent

    def _advance(self, device, lent):
        processes = {seat: self._processes[seat] for seat in device.seats}
        working = [each.trial for each in processes.values() if each.trial and not each.order.must_wait]
        self.most_at_once = max(self.most_at_once, len(working))
        speed = self._switching ** (len(working) - 1) / max(1.0, sum(each.busy for each in working))
        free_gb = CARD_GB - sum(each.gb for each in self._trials_on(device))
        for seat, process in processes.items():
            if (trial := process.trial) is None:
                continue
            if trial in working:
                trial.done += TICK * speed * trial.speed_on(1 + lent.get(device.node, 0) * (len(processes) == 1))
                process.steps += TICK * speed / STEP * self._draw.gauss(1, self._noise)
                process.seconds += TICK
            if not self._fixed:
                paces = process.steps, process.seconds, self.now, trial in working
                self.search.hear(seat, Report(self.now, trial.name, *paces, 1, trial.gb, 2, 1, free_gb))
            process.loss = process.loss + TICK * process.order.needless_loss if process.order.needless_loss else 0.0
            if trial.done >= trial.seconds:
                self.ended.append(trial)
                process.trial, process.loss = None, 0.0
            elif process.loss > SECONDS_TO_MOVE + trial.done % trial.epoch:
                self._start_again(seat)
