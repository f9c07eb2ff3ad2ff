"""What one trial reserves on a given cluster, and how many such trials fit. Plain values, with no Ray."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lightning_tune_dp._log import count
from lightning_tune_dp._ranks.process.cards import CONTEXT_GB, GB, cap_gb
from lightning_tune_dp._tune.request import Request
from lightning_tune_dp._tune.reservation import bundle_for

Resources = Mapping[str, float]
TYPE_PREFIX = "accelerator_type:"
_SLACK = 1e-6
_IMPORTS_GB = 0.6
"""What a rank takes of the host's memory before it has a model or any data."""


@dataclass(frozen=True)
class Plan:
    request: Request
    devices: int
    nodes: Sequence[Resources]
    card_gb: float | None = None
    """The memory of the smallest card, where trials share cards and advice depends on it."""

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

    def _fit_by_memory(self, node: Resources) -> float:
        """Only advice counts this. Each rank is a process, with its imports on the host and a context on its card."""
        ranks = node.get("memory", math.inf) / GB / _IMPORTS_GB
        if self.card_gb:
            on_a_card = self.card_gb / (cap_gb(self.request.gpu_fraction, self.card_gb) + CONTEXT_GB)
            ranks = min(ranks, node.get("GPU", 0) * max(int(on_a_card + _SLACK), 1))
        return ranks / self.devices

    def _at_once(self, room: Sequence[int]) -> int:
        """A trial's parts are on different nodes, so a node serves each trial at most once."""
        trials = sum(room) // self.request.num_nodes
        while sum(min(places, trials) for places in room) < trials * self.request.num_nodes:
            trials -= 1
        return trials

    @property
    def trials_at_once(self) -> int:
        return self._at_once([self._fit(node) for node in self.nodes])

    @property
    def is_short_of_cpus(self) -> bool:
        return self.on_gpu and self.trials_at_once < self._at_once([self._fit_by_gpus(node) for node in self.nodes])

    def headline(self, option: str, most: int | None) -> str:
        """`most` is the user's own limit on the trials at a time, which they have set with `option`."""
        if not self.trials_at_once:
            return f"Waiting for the cluster to grow. {self.shortfall()}"
        if self.request.is_automatic:
            devices = count(self._all_gpus, "GPU") if self.on_gpu else count(self._all_cpus, "CPU")
            limit = (
                ""
                if most is None or option == "n_trials"
                else f" At most {count(most, 'trial')} at a time, by `{option}`."
            )
            return f"{devices}: trials share a device where that is faster, and borrow idle ones.{limit}"
        if most is None or most >= self.trials_at_once:
            return self.describe()
        room = f"There is room for {self.trials_at_once}."
        return f"{self._shares()}: {count(most, 'trial')} at a time, by `{option}`. {room}"

    def _shares(self) -> str:
        request, ranks = self.request, self.devices * self.request.num_nodes
        if not self.on_gpu:
            each = f"{self._cpus * request.num_nodes:g} for each trial"
            return f"{count(self._all_cpus, 'CPU')}, {each} ({count(ranks, 'CPU rank')})"
        gpus, share = count(self._all_gpus, "GPU"), f"{100 * request.gpu_fraction:.3g}%"
        if request.gpu_fraction == 1:
            return f"{gpus}, {ranks} for each trial"
        if ranks == 1:
            return f"{gpus}; each trial takes {share} of one"
        return f"{gpus}; each trial runs on {ranks} and takes {share} of each"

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
        if self.is_short_of_cpus:
            line += f" CPUs are the limit ({cpus:g} in all, {self._cpus * request.num_nodes:g} for each trial)"
            return line + self._advice_on_more_trials()
        if request.gpu_fraction == 1 and (idle := gpus - trials * ranks):
            line += f" {count(idle, 'GPU')} will stand idle: choose a `devices` that divides the GPUs of a node."
        return line

    def _advice_on_more_trials(self) -> str:
        values = {
            self._cpus_to_advise(node.get("CPU", 0) / trials)
            for node in self.nodes
            for trials in range(1, self._fit_by_gpus(node) + 1)
        }
        plans = [
            replace(self, request=replace(self.request, cpus_per_device=value))
            for value in sorted(values, reverse=True)
            if 0 < value < self.request.cpus_per_device
        ]
        fitting = [plan for plan in plans if all(plan._fit(node) <= self._fit_by_memory(node) for node in self.nodes)]
        best = max([self, *fitting], key=lambda plan: plan.trials_at_once)
        advice = "."
        if best is not self:
            advice = f": `cpus_per_device={best.request.cpus_per_device:g}` would let {best.trials_at_once} run."
        if best.is_short_of_cpus and len(fitting) < len(plans):
            advice += (
                f" More would run out of memory: each rank takes about {_IMPORTS_GB:g} GB of the host's before any "
                f"data, and {CONTEXT_GB:g} GB of its card's for CUDA itself."
            )
        return advice

    def _cpus_to_advise(self, for_a_trial: float) -> float:
        """For each device. Zero means that there is no value to advise."""
        return int(100 * for_a_trial / self.devices + _SLACK) / 100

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
        usable = [node for node in nodes if not self.on_gpu or self._fit_by_gpus(node)]
        largest: Resources = max(usable, key=lambda node: node.get("CPU", 0), default={})
        return (
            f"Each trial asks for {count(self._cpus, 'CPU')} on a node ({count(self.devices, 'device')} with "
            f"{request.cpus_per_device:g} each), but the largest node has {largest.get('CPU', 0):g}. "
            + self._advice_on_fitting(largest)
        )

    def _advice_on_fitting(self, node: Resources) -> str:
        if not (cpus := node.get("CPU", 0)):
            return "Give Ray some, as with `ray start --num-cpus`."
        cures, ranks_in_memory = [], self._fit_by_memory(node) * self.devices
        if devices := int(min(cpus / self.request.cpus_per_device, ranks_in_memory) + _SLACK):
            cures.append(f"`devices={devices}` or fewer")
        if (value := self._cpus_to_advise(cpus)) and self.devices <= ranks_in_memory:
            cures.append(f"`cpus_per_device={value:g}`")
        return f"Pass {', or '.join(cures) or f'`devices=1` and `cpus_per_device={cpus:g}`'}."
