"""What one trial holds. Plain values, with no Ray.

Tune hands a trial nothing from the driver but its bundles, and a `ResourceChangingScheduler` may have replaced even
those. So the number of devices is decided once, in the driver. `bundle_for` writes it into a bundle, and
`Reservation.read` is the only code that reads it back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_tune_dp._ranks.process.layout import Layout, Node, first_devices
from lightning_tune_dp._tune.request import Request

Bundle = Mapping[str, float]
REFUSED: Bundle = {"CPU": 0.0001}
"""For a trial that asks for more than the cluster has. It starts only to raise that error."""
_ANY_NUMBER = 1024


def bundle_for(request: Request, devices: int, *, takes_gpus: bool) -> dict[str, float]:
    return {"CPU": devices * request.cpus_per_device} | ({"GPU": devices} if takes_gpus else {})


@dataclass(frozen=True)
class Holding:
    """One bundle."""

    bundle: int
    devices: int
    cpus: float
    gpus_from_ray: float
    remote_id: str | None
    """Ray's id of its machine, unless that is the trial's own."""


@dataclass(frozen=True)
class Reservation:
    holdings: tuple[Holding, ...]
    holds_gpus: bool
    gpu_fraction: float
    fixes_devices: bool
    """False for a plain reservation of CPUs, which may as well be meant for threads or loader workers."""
    max_devices: int = 0
    is_automatic: bool = False
    """Then the user has not asked for growth, so it may neither fail a trial nor change its random numbers."""

    @classmethod
    def read(
        cls, bundles: Sequence[Bundle], machines: Mapping[int, str], request: Request | None, *, leased: bool
    ) -> "Reservation":
        """`request` is None without `with_devices`. With `leased` cards, the bundles hold CPUs only."""
        from_ray = bool(bundles[0].get("GPU"))
        holdings = []
        for index, bundle in enumerate(bundles):
            cpus, gpus = bundle.get("CPU", 0), bundle.get("GPU", 0)
            devices = math.ceil(gpus) if from_ray else int(cpus / request.cpus_per_device + 1e-6) if request else 0
            if index == 0 or (devices and not leased):
                remote_id = None if machines.get(index) == machines.get(0) else machines[index]
                holdings.append(Holding(index, max(devices, 1), cpus, gpus, remote_id))
        fraction = request.gpu_fraction if request and leased else 1.0
        is_automatic = request is not None and request.is_automatic
        most = int((request and request.max_devices) or (_ANY_NUMBER if is_automatic else 0))
        return cls(tuple(holdings), from_ray or leased, fraction, from_ray or request is not None, most, is_automatic)

    @property
    def devices(self) -> int:
        return sum(holding.devices for holding in self.holdings)

    @property
    def may_grow(self) -> bool:
        return self.max_devices > self.devices and len(self.holdings) == 1

    @property
    def one_device(self) -> dict[str, float]:
        """What a further one takes from Ray."""
        own = self.holdings[0]
        return {"CPU": own.cpus / own.devices} | ({"GPU": 1} if own.gpus_from_ray else {})

    def layout(self, *, gpu: bool, devices: int = 1) -> Layout:
        """`devices` counts only where the reservation leaves their number open."""
        if not self.fixes_devices and devices > max(cpus := self.holdings[0].cpus, 1):
            raise ValueError(
                f"`devices={devices}` needs {devices} CPUs, but this trial reserved {cpus:g}. Give the Tuner "
                f"`with_devices(train, {devices})` instead of `train`."
            )
        nodes = []
        for holding in self.holdings:
            ranks = holding.devices if self.fixes_devices else devices
            to_claim = holding.gpus_from_ray if holding.bundle else 0
            threads = max(1, int(holding.cpus / ranks))
            nodes.append(Node(first_devices(ranks, gpu=gpu), threads, holding.bundle, holding.remote_id, to_claim))
        return Layout(tuple(nodes), self.gpu_fraction)
