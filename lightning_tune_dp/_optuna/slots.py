"""The caller's handles on the processes that run its trials, and on their devices."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lightning_tune_dp._optuna.messages import Message
from lightning_tune_dp._optuna.slot_actor import Setting, SlotActor
from lightning_tune_dp._tune.packing.measurements import Seat
from lightning_tune_dp._tune.packing.usher import Usher
from lightning_tune_dp._tune.plan import Plan

_SECONDS_TO_KEEP_FROM_OTHERS = 15
"""For so long a slot that has been set aside keeps its device from trials that could grow."""


class OwnDevices:
    is_exclusive = False

    def __init__(self, plan: Plan) -> None:
        bundle = plan.bundle
        self._group = ray.util.placement_group([bundle] * plan.request.num_nodes, strategy="STRICT_SPREAD")
        self.options = {
            "num_cpus": bundle["CPU"],
            "num_gpus": bundle.get("GPU", 0),
            "resources": {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, 0),
        }

    def are_granted(self) -> bool:
        return bool(ray.util.placement_group_table(self._group)["state"] == "CREATED")

    def take_another_trial(self) -> bool:
        return True

    def give_back(self) -> None:
        ray.util.remove_placement_group(self._group)


class SharedDevices:
    """Under `devices="auto"`."""

    def __init__(self, usher: Usher, seat: Seat) -> None:
        self._usher, self._seat = usher, seat
        self.options, self.is_exclusive = usher.options_for(seat), seat.is_exclusive

    def are_granted(self) -> bool:
        return True

    def take_another_trial(self) -> bool:
        return self._usher.keeps(self._seat)

    def give_back(self) -> None:
        self._usher.free(self._seat)


class Slot:
    def __init__(self, trainable: Any, setting: Setting, devices: OwnDevices | SharedDevices) -> None:
        """`trainable` refers to its pickle in Ray's object store."""
        self.devices, self.has_been_ready = devices, False
        actor_class: Any = ray.remote(SlotActor)
        # A set of strings then has one order in all trials and on all their ranks, as in a single process.
        alike = {"env_vars": {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}}
        self._actor = actor_class.options(**devices.options, runtime_env=alike).remote()
        self.next_message = self._actor.start.remote(trainable, setting)

    @property
    def is_shared(self) -> bool:
        return isinstance(self.devices, SharedDevices) and not self.devices.is_exclusive

    def read(self) -> Message | ray.exceptions.RayError:
        """Once `next_message` is there. An error means that the process is gone."""
        try:
            message: Message = ray.get(self.next_message)
        except ray.exceptions.RayError as error:
            return error
        return message

    def answer(self, answer: Any) -> None:
        self.next_message = self._actor.answer.remote(answer)

    def close(self) -> None:
        """The other ranks end with the process that started them."""
        with suppress(ray.exceptions.RayError):
            ray.kill(self._actor)
            self.devices.give_back()


class Slots:
    """No more devices are held than there are trials for."""

    def __init__(self, start: Callable[[Plan, OwnDevices | SharedDevices], Slot]) -> None:
        self.in_use: list[Slot] = []
        self.keeps_them = self.are_awaited = False
        self._start = start
        self._aside: dict[Slot, float] = {}
        """Those that have been kept for the next call, and since when."""
        self._usher: Usher | None = None

    def fit(self, plan: Plan, idle: list[Slot], wanted: float, wanted_alone: int) -> None:
        """`wanted` counts trials that could start now. Those `wanted_alone` must not share a device."""
        missing = []
        for is_exclusive, number in ((False, wanted), (True, wanted_alone)):
            own = [slot for slot in idle if slot.devices.is_exclusive == is_exclusive]
            while len(own) < number and self._aside and not is_exclusive:
                own.append(self._aside.popitem()[0])
                self.in_use.append(own[-1])
            for slot in sorted(own, key=lambda slot: slot.has_been_ready)[: int(max(len(own) - number, 0))]:
                self.set_aside(slot)
            missing.append(max(number - len(own), 0))
        if not plan.request.is_automatic:
            self.in_use += [self._start(plan, OwnDevices(plan)) for _ in range(int(missing[0]))]
            return
        for slot, since in list(self._aside.items()):
            if missing[1] or time.monotonic() - since > _SECONDS_TO_KEEP_FROM_OTHERS:
                del self._aside[slot]
                slot.close()
        usher = self._usher = self._usher or Usher(plan.bundle, plan.request.gpu_memory_gb)
        seats = usher.new_seats(missing[0], int(missing[1]), max(plan.trials_at_once, 1))
        self.in_use += [self._start(plan, SharedDevices(usher, seat)) for seat in seats]
        self.are_awaited = any(missing)

    @property
    def have_devices(self) -> bool:
        return any(slot.devices.are_granted() for slot in self.in_use)

    def with_a_message(self, seconds: float) -> Iterator[Slot]:
        """Waits so long for the first."""
        if not (slots := {slot.next_message: slot for slot in self.in_use}):
            time.sleep(seconds)
            return
        ray.wait(list(slots), timeout=seconds)
        ready, _ = ray.wait(list(slots), num_returns=len(slots), timeout=0)
        yield from (slots[each] for each in ready if slots[each] in self.in_use)

    def set_aside(self, slot: Slot) -> None:
        if self.keeps_them and slot.devices.are_granted() and not slot.devices.is_exclusive:
            self.in_use.remove(slot)
            self._aside[slot] = time.monotonic()
        else:
            self.close(slot)

    def close(self, slot: Slot) -> None:
        slot.close()
        self.in_use.remove(slot)

    def end_call(self) -> None:
        while self.in_use:
            self.close(self.in_use[-1])
        if not self._aside:
            self.let_go()

    def let_go(self) -> None:
        while self._aside:
            self._aside.popitem()[0].close()
        if self._usher is not None:
            self._usher.close()
