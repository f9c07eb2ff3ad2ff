"""The caller's handle on the devices of one trial at a time, and on the process that uses them."""

from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lightning_tune_dp._optuna.messages import Message
from lightning_tune_dp._optuna.slot_actor import Setting, SlotActor


class Slot:
    def __init__(self, trainable: Any, setting: Setting) -> None:
        """`trainable` refers to its pickle in Ray's object store."""
        self.has_been_ready = False
        plan, bundle = setting.plan, setting.plan.bundle
        self._group = ray.util.placement_group([bundle] * plan.request.num_nodes, strategy="STRICT_SPREAD")
        actor_class: Any = ray.remote(SlotActor)
        self._actor = actor_class.options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            resources={name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")},
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, 0),
        ).remote()
        self.next_message = self._actor.start.remote(trainable, setting)

    @property
    def has_its_devices(self) -> bool:
        return bool(ray.util.placement_group_table(self._group)["state"] == "CREATED")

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
            ray.util.remove_placement_group(self._group)
