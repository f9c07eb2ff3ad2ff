"""One device that a search has asked Ray for. Several processes can then be started inside its placement group.

It is an ordinary request, so Ray's queue, its autoscaler and the trials that have borrowed devices all answer it.
"""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lightning_tune_dp._ranks.process import cards

_SLIVER = 0.001
"""Of a card. Ray shows a card only to a process that takes some of it."""
_SECONDS_BETWEEN_LOOKS = 2.0


class Claim:
    def __init__(self, bundle: Mapping[str, float]) -> None:
        self.asked_at, self._seen_at = time.monotonic(), -math.inf
        self._has_a_card = "GPU" in bundle
        self.card: cards.Card | None = None
        """Unless NVML does not know it."""
        self._group = ray.util.placement_group([dict(bundle)])
        self.granted = self._group.ready()
        self._look: Any = None

    @property
    def options(self) -> dict[str, Any]:
        """For an actor or a task that is to run on the device."""
        inside = PlacementGroupSchedulingStrategy(self._group, 0)
        return {"num_cpus": 0, "num_gpus": _SLIVER * self._has_a_card, "scheduling_strategy": inside}

    @property
    def node(self) -> str | None:
        """None before it is granted, and if Ray is finding another for it."""
        table = ray.util.placement_group_table(self._group)
        return str(table["bundles_to_node_id"][0]) if table["state"] == "CREATED" else None

    @property
    def free_gb(self) -> float:
        """As last seen. A card that cannot be measured is not shared."""
        return self.card.free_gb if self.card else 0.0 if self._has_a_card else math.inf

    def has_seen_its_card(self) -> bool:
        """False until the answer has come from its node. After a while it asks anew."""
        if self._has_a_card and self._look is None and time.monotonic() - self._seen_at > _SECONDS_BETWEEN_LOOKS:
            self._look = _own_card.options(**self.options).remote()
        if self._look is not None and ray.wait([self._look], timeout=0)[0]:
            with suppress(ray.exceptions.RayError):  # its node has gone
                self.card = ray.get(self._look)
            self._look, self._seen_at = None, time.monotonic()
        return self._look is None

    def give_back(self) -> None:
        ray.cancel(self.granted)
        ray.util.remove_placement_group(self._group)


@ray.remote(max_calls=0)  # it never touches the card, so its worker can serve the next look too
def _own_card() -> cards.Card | None:
    return cards.called(str(ray.get_gpu_ids()[0]))
