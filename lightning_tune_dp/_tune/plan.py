"""What one trial reserves on a given cluster, and how many such trials fit. Plain values, with no Ray."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_tune_dp._log import count
from lightning_tune_dp._tune.request import Request
from lightning_tune_dp._tune.reservation import bundle_for

Resources = Mapping[str, float]
TYPE_PREFIX = "accelerator_type:"
_SLACK = 1e-6


@dataclass(frozen=True)
class Plan:
    request: Request
    devices: int
    nodes: Sequence[Resources]

    @property
    def on_gpu(self) -> bool:
        return self.request.wants_gpus(self.nodes)

    @property
    def leases_cards(self) -> bool:
        return self.on_gpu and self.request.leases_cards

    @property
    def _cpus(self) -> float:
        return self.devices * self.request.cpus_per_device

    @property
    def _kind(self) -> str | None:
        """The resource that marks nodes with the wanted kind of card."""
        if self.request.accelerator_type:
            return TYPE_PREFIX + self.request.accelerator_type
        if not self.leases_cards:
            return None
        largest = max(self.nodes, key=lambda node: node.get("GPU", 0), default={})
        return next((name for name in largest if name.startswith(TYPE_PREFIX)), None)

    def suits(self, node: Resources) -> bool:
        return self._kind is None or self._kind in node

    @property
    def bundle(self) -> dict[str, float]:
        """What the trial reserves on each of its nodes."""
        bundle = bundle_for(self.request, self.devices, takes_gpus=self.on_gpu and not self.leases_cards)
        if self._kind:
            # A node has 1.0 of this. With leased cards, taking a part of it makes Tune start no more trials there
            # than the cards can carry; the rest is left for others who ask for the kind.
            trials = max([1, *map(self._fit_by_gpus, self.nodes)])
            bundle[self._kind] = max(int(9990 / trials), 1) / 10000 if self.leases_cards else 0.001
        return bundle

    def _fit_by_gpus(self, node: Resources) -> int:
        cards = int(node.get("GPU", 0)) if self.suits(node) else 0
        return cards * int(1 / self.request.gpu_fraction + _SLACK) // self.devices if cards >= self.devices else 0

    def _fit_by_cpus(self, node: Resources) -> int:
        return int(node.get("CPU", 0) / self._cpus + _SLACK)

    def _fit(self, node: Resources) -> int:
        return min(self._fit_by_cpus(node), self._fit_by_gpus(node)) if self.on_gpu else self._fit_by_cpus(node)

    def _at_once(self, room: Sequence[int]) -> int:
        """A trial's parts are on different nodes, so a node serves each trial at most once."""
        trials = sum(room) // self.request.num_nodes
        while sum(min(places, trials) for places in room) < trials * self.request.num_nodes:
            trials -= 1
        return trials

    @property
    def trials_at_once(self) -> int:
        return self._at_once([self._fit(node) for node in self.nodes])

    def headline(self, option: str, most: int | None) -> str:
        """`most` is the user's own limit on the trials at a time, which they have set with `option`."""
        if not self.trials_at_once:
            return f"Waiting for the cluster to grow. {self.shortfall()}"
        if most is None or most >= self.trials_at_once:
            return self.describe()
        room = f"There is room for {self.trials_at_once}."
        return f"{self._shares()}: {count(most, 'trial')} at a time, by `{option}`. {room}"

    def _shares(self) -> str:
        request, ranks = self.request, self.devices * self.request.num_nodes
        if not self.on_gpu:
            each = f"{self._cpus * request.num_nodes:g} for each trial"
            return f"{count(self._all_cpus, 'CPU')}, {each} ({count(ranks, 'CPU rank')})"
        share = f"{request.gpu_fraction:g} of each of " if request.gpu_fraction < 1 else ""
        return f"{count(self._all_gpus, 'GPU')}, {share}{ranks} for each trial"

    @property
    def _all_cpus(self) -> float:
        return sum(node.get("CPU", 0) for node in self.nodes)

    @property
    def _all_gpus(self) -> int:
        return int(sum(node.get("GPU", 0) for node in self.nodes if self.suits(node)))

    def describe(self) -> str:
        """How many trials run at once, what limits that, and what to change."""
        request, trials = self.request, self.trials_at_once
        ranks, cpus, gpus = self.devices * request.num_nodes, self._all_cpus, self._all_gpus
        line = f"{self._shares()}: {count(trials, 'trial')} at a time"
        if not self.on_gpu:
            return line + (". The cluster has no GPU." if request.accelerator == "auto" else ".")
        line += "." if request.gpu_memory_gb is None else f", on cards with {request.gpu_memory_gb:g} GB free."
        possible = self._at_once([self._fit_by_gpus(node) for node in self.nodes])
        if trials < possible:
            enough = min(
                node.get("CPU", 0) / (self._fit_by_gpus(node) * self.devices)
                for node in self.nodes
                if self._fit_by_gpus(node)
            )
            line += f" CPUs are the limit ({cpus:g} in all, {self._cpus * request.num_nodes:g} for each trial):"
            return f"{line} `cpus_per_device={int(enough * 100) / 100:g}` would let {possible} run."
        if request.gpu_fraction == 1 and (idle := gpus - trials * ranks):
            line += f" {count(idle, 'GPU')} will stand idle: choose a `devices` that divides the GPUs of a node."
        return line

    def shortfall(self) -> str:
        """Why no trial fits, with both numbers."""
        request = self.request
        nodes = [node for node in self.nodes if self.suits(node)]
        if not nodes and request.accelerator_type:
            kinds = {name.removeprefix(TYPE_PREFIX) for node in self.nodes for name in node if TYPE_PREFIX in name}
            return (
                f"Each trial asks for `accelerator_type={request.accelerator_type!r}`, but the cluster has "
                f"{', '.join(map(repr, sorted(kinds))) or 'no card of a known kind'}. Pass one of those, or none."
            )
        if fitting := sum(self._fit(node) > 0 for node in nodes):
            return (
                f"Each trial asks for {request.num_nodes} nodes with {count(self.devices, 'device')} each, but the "
                f"cluster has {count(fitting, 'such node')}. Pass `num_nodes={fitting}`, or add nodes."
            )
        gpus = int(max((node.get("GPU", 0) for node in nodes), default=0))
        if self.on_gpu and gpus < self.devices and sys.platform == "darwin" and len(self.nodes) == 1:
            return 'Ray counts Apple silicon as one GPU, but the ranks cannot run on it. Pass `accelerator="cpu"`.'
        if self.on_gpu and gpus < self.devices:
            advice = f"Pass `devices={gpus}` or fewer" if gpus else 'Pass `accelerator="cpu"`, or check `nvidia-smi`'
            return (
                f"Each trial asks for {count(self.devices, 'GPU')} on a node, but the largest node has {gpus}. "
                f"{advice}{'; `num_nodes` spreads a trial over several nodes' if gpus and len(nodes) > 1 else ''}."
            )
        cpus = max((node.get("CPU", 0) for node in nodes if not self.on_gpu or self._fit_by_gpus(node)), default=0)
        return (
            f"Each trial asks for {count(self._cpus, 'CPU')} on a node ({count(self.devices, 'device')} with "
            f"{request.cpus_per_device:g} each), but the largest node has {cpus:g}. Pass fewer `devices`, or "
            f"`cpus_per_device={int(100 * cpus / self.devices) / 100:g}`."
        )
