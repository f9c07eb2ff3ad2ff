"""Tune asks a resource manager for each trial's placement group. This one answers with a seat."""

from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.air.execution import AcquiredResources, ResourceManager, ResourceRequest

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.internals import seating_internals
from lightning_tune_dp._tune.packing.measurements import Seat
from lightning_tune_dp._tune.packing.tenant import NeedsRoomError
from lightning_tune_dp._tune.packing.usher import Usher

_MOST_DEVICES_TO_ASK_FOR = 1024


@dataclass
class _Seated(AcquiredResources):
    seat: Seat
    options: dict[str, Any]

    def annotate_remote_entities(self, entities: list[Any]) -> list[Any]:
        return [entity.options(**self.options) for entity in entities]


def seat_trials_of(controller: Any, request: tune.PlacementGroupFactory, least_gb: float | None) -> None:
    first = manager = seating_internals.manager_of(controller)
    while isinstance(manager, Seating):
        if manager.request == request:
            return
        manager = manager.others
    seating_internals.Seats(controller, Seating(request, least_gb, first))


class Seating(ResourceManager):
    """Requests of other trainables go to Tune's own manager, `others`."""

    def __init__(self, request: tune.PlacementGroupFactory, least_gb: float | None, others: ResourceManager) -> None:
        self.request, self.others, self._usher = request, others, Usher(request.bundles[0], least_gb)
        self._to_be_alone = tune.PlacementGroupFactory(request.bundles, strategy="STRICT_PACK")
        """The same device. Tune reuses actors only among equal requests."""
        self._waiting: dict[ResourceRequest, int] = {request: 0, self._to_be_alone: 0}
        self._ready: dict[ResourceRequest, list[Seat]] = {request: [], self._to_be_alone: []}

    def keeps(self, held: AcquiredResources) -> bool:
        """Whether an actor may be reused."""
        return self._usher.keeps(held.seat) if self._owns(held) and isinstance(held, _Seated) else True

    def request_after(self, error: Exception, held: AcquiredResources) -> ResourceRequest | None:
        """What to run the trial again with, if the error was none of its own."""
        if not self._owns(held):
            return None
        if isinstance(cause := getattr(error, "cause", None), NeedsRoomError):
            log.info(cause)
        elif not isinstance(error, ray.exceptions.OutOfMemoryError) or held.resource_request == self._to_be_alone:
            return None
        return self._to_be_alone

    def _owns(self, held: AcquiredResources) -> bool:
        return isinstance(held, _Seated) and held.resource_request in self._waiting

    def request_resources(self, resource_request: ResourceRequest) -> None:
        if resource_request in self._waiting:
            self._waiting[resource_request] += 1
        else:
            self.others.request_resources(resource_request)

    def cancel_resource_request(self, resource_request: ResourceRequest) -> None:
        if resource_request not in self._waiting:
            self.others.cancel_resource_request(resource_request)
        elif self._waiting[resource_request]:
            self._waiting[resource_request] -= 1
        else:
            self._usher.free(self._ready[resource_request].pop())

    def get_resource_futures(self) -> list[Any]:
        """Tune calls this in every turn of its loop, at least ten times a second."""
        waiting, alone = self._waiting.values()
        for seat in self._usher.new_seats(waiting, alone, _MOST_DEVICES_TO_ASK_FOR):
            request = self._to_be_alone if seat.is_exclusive else self.request
            self._waiting[request] -= 1
            self._ready[request].append(seat)
        return self.others.get_resource_futures()

    def update_state(self) -> None:
        self.others.update_state()

    def has_resources_ready(self, resource_request: ResourceRequest) -> bool:
        if resource_request in self._ready:
            return bool(self._ready[resource_request])
        return self.others.has_resources_ready(resource_request)

    def acquire_resources(self, resource_request: ResourceRequest) -> AcquiredResources | None:
        if resource_request not in self._ready:
            return self.others.acquire_resources(resource_request)
        seat = self._ready[resource_request].pop()
        return _Seated(resource_request, seat, self._usher.options_for(seat))

    def free_resources(self, acquired_resource: AcquiredResources) -> None:
        if self._owns(acquired_resource) and isinstance(acquired_resource, _Seated):
            self._usher.free(acquired_resource.seat)
        else:
            self.others.free_resources(acquired_resource)

    def clear(self) -> None:
        self._usher.close()
        self.others.clear()
