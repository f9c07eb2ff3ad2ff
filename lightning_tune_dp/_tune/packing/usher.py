"""In the driver: holds a search's devices, hears what their processes measure, and carries out the policy."""

import itertools
import json
import math
import random
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import ray

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process.cards import GB
from lightning_tune_dp._tune import capacity
from lightning_tune_dp._tune.packing import findings, tenant
from lightning_tune_dp._tune.packing.claims import Claim
from lightning_tune_dp._tune.packing.measurements import Device, Node, Order, Report, Search, Seat
from lightning_tune_dp._tune.packing.policy import Policy

SECONDS_BETWEEN_REVIEWS = 0.2
_SECONDS_FOR_A_CLAIM = 0.5
"""An idle device is granted within that time, and is better than a shared one."""
_SECONDS_BETWEEN_LOOKS = 2.0
_SECONDS_BETWEEN_MESSAGES = 60


class Usher:
    def __init__(self, bundle: Mapping[str, float], least_gb: float | None) -> None:
        """`bundle` is one device."""
        self._kind = "GPU" if "GPU" in bundle else "CPU"
        self._mark = "memory", random.SystemRandom().randrange(2**13, 2**16)
        """A few bytes, by which it tells its own requests from those of others."""
        self._bundle, self._name = {**bundle, self._mark[0]: self._mark[1]}, f"{tenant.PREFIX}{uuid.uuid4().hex}"
        self._search = Search(least_gb)
        self._policy, self._findings = Policy(self._search), findings.Findings(on_cards=self._kind == "GPU")
        self._asked: list[Claim] = []
        self._claims: dict[Device, Claim] = {}
        self._nodes: dict[str, Node] = {}
        self._names: dict[Seat, str] = {}
        self._orders: dict[Seat, Order] = {}
        self._numbers = itertools.count()
        self._demand: tuple[float, int] = 0, 0
        self._others_waited = False
        self._reviewed_at = self._looked_at = self._said_at = -math.inf

    def new_seats(self, waiting: float, alone: int, most_devices: float) -> list[Seat]:
        """To be called again and again, with the trials that have no seat yet. Some need a device `alone`."""
        search, now = self._search, time.monotonic()
        if (waiting, alone) == self._demand and now - self._reviewed_at < SECONDS_BETWEEN_REVIEWS:
            return []
        search.waiting, search.waiting_to_be_alone, self._reviewed_at = waiting, alone, now
        self._listen()
        if now - self._looked_at > _SECONDS_BETWEEN_LOOKS:
            self._looked_at = now
            self._look_at_the_cluster()
        is_one_coming = self._take_what_is_granted() or self._ask_for_devices(most_devices)
        self._policy, seats = Policy(search), []
        while seat := self._policy.next_seat(expects_devices=is_one_coming):
            search.add(seat)
            self._names[seat] = f"{self._name}/{next(self._numbers)}"
            seats.append(seat)
        self._demand = search.waiting, search.waiting_to_be_alone
        self._ask_for_devices(most_devices)
        self._tend_empty_devices()
        self._give_orders()
        self._findings.note(search, self._policy)
        return seats

    def options_for(self, seat: Seat) -> dict[str, Any]:
        """Those of its actor, whose name tells the process where to report."""
        return self._claims[seat.device].options | {"name": self._names[seat]}

    def keeps(self, seat: Seat) -> bool:
        """Whether its process may take another trial."""
        return Policy(self._search).keeps(seat)

    def free(self, seat: Seat) -> None:
        """Ends its process."""
        if seat not in self._names:
            return
        self._listen()  # its last report may say that others have filled the card
        name = self._names.pop(seat)
        with suppress(ValueError):  # it has ended, or was never started
            ray.kill(ray.get_actor(name))
        self._search.remove(seat)
        self._orders.pop(seat, None)
        self._reviewed_at = -math.inf
        for box in (tenant.REPORTS, tenant.ORDERS):
            ray_internals.post(f"{box}{name}", None)

    def close(self) -> None:
        """It can be used again afterwards."""
        self._findings.conclude()
        if not ray.is_initialized():
            return
        for seat in list(self._names):
            self.free(seat)
        for claim in (*self._asked, *self._claims.values()):
            claim.give_back()
        self._asked, self._claims, self._search.devices = [], {}, []
        for box in (tenant.REPORTS, tenant.IN_PIECES):
            for rest in ray_internals.posts_under(f"{box}{self._name}"):
                ray_internals.post(f"{box}{self._name}{rest}", None)

    # Processes

    def _listen(self) -> None:
        posts = ray_internals.posts_under(f"{tenant.REPORTS}{self._name}")
        texts = {seat: posts.get(name.removeprefix(self._name)) for seat, name in self._names.items()}
        reports = {seat: Report(**json.loads(text)) for seat, text in texts.items() if text}
        for seat, report in sorted(reports.items(), key=lambda each: each[1].at):
            if report != seat.report:
                self._search.hear(seat, report)

    def _give_orders(self) -> None:
        for seat, order in self._policy.orders().items():
            if order != self._orders.get(seat):
                self._orders[seat] = order
                ray_internals.post(f"{tenant.ORDERS}{self._names[seat]}", json.dumps(asdict(order)))

    # Devices

    def _ask_for_devices(self, most: float) -> bool:
        """One for each trial that waits. Returns whether they have only just been asked for."""
        search = self._search
        empty = [device for device in search.devices if not device.seats]
        busy = sum(device.is_used_by_others for device in empty)  # Ray may have a better one
        room = min(most, search.most_devices + busy) - len(search.devices)
        wanted = max(min(search.waiting + search.waiting_to_be_alone - len(empty) + busy, room), 0)
        while len(self._asked) > wanted:
            self._asked.pop().give_back()
        while len(self._asked) < wanted:
            self._asked.append(Claim(self._bundle))
        return bool(self._asked) and time.monotonic() - self._asked[0].asked_at < _SECONDS_FOR_A_CLAIM

    def _take_what_is_granted(self) -> bool:
        """Returns whether the room on a card has yet to be heard of. They are taken together, to choose among them."""
        answers = [claim.granted for claim in self._asked]
        ready = set(ray.wait(answers, num_returns=len(answers), timeout=0)[0]) if answers else set()
        granted = {claim: node for claim in self._asked if claim.granted in ready and (node := claim.node)}
        if not all([claim.has_seen_its_card() for claim in granted]):  # a list, so that each is asked
            return True
        for claim, node in granted.items():
            if node not in self._nodes:
                resources = capacity.live_nodes().get(node, {})
                self._nodes[node] = Node(resources.get("CPU", 0), resources.get("memory", 0) / GB)
            self._asked.remove(claim)
            total_gb = claim.card.total_gb if claim.card else claim.free_gb
            self._search.devices.append(device := Device(self._nodes[node], total_gb, claim.free_gb, claim.free_gb))
            self._claims[device] = claim
        return False

    def _tend_empty_devices(self) -> None:
        search, now = self._search, time.monotonic()
        for device in [each for each in search.devices if not each.seats]:
            claim = self._claims[device]
            if not self._policy.is_needed(device) or claim.node is None:
                search.devices.remove(device)
                self._claims.pop(device).give_back()
            elif claim.has_seen_its_card():
                device.free_at_first_gb = device.free_gb = claim.free_gb
        busy = [card for device in search.devices if (card := self._claims[device].card)]
        if busy and search.least_gb and not self._names and now - self._said_at > _SECONDS_BETWEEN_MESSAGES:
            self._said_at, reasons = now, "; ".join(card.describe_busy(card.free_gb) for card in busy)
            log.warning("Waiting for 1 GPU with %g GB free: %s.", search.least_gb, reasons)

    def _look_at_the_cluster(self) -> None:
        """Other work that keeps waiting gets half of the devices, unless it would need more than that."""
        search, each = self._search, self._bundle[self._kind]
        total, free = (view().get(self._kind, 0) / each for view in (ray.cluster_resources, ray.available_resources))
        requests = [bundle for bundle, _ in ray_internals.waiting_requests() if self._mark not in bundle.items()]
        others_wait = any(0 < bundle.get(self._kind, 0) / each <= total / 2 for bundle in requests)
        search.most_devices = math.ceil(total / 2) if others_wait and self._others_waited else math.inf
        self._others_waited = others_wait
        search.idle_devices = 0 if others_wait else int(free) + sum(seat.report.ranks - 1 for seat in search.seats)
