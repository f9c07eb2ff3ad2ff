"""The Tune trial that this process is running, and the ranks that its reservation stands for."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import ray

from lightning_tune_dp._log import count, log
from lightning_tune_dp._ranks.internals import ray_internals
from lightning_tune_dp._ranks.process.layout import Layout, Node, ranks_on
from lightning_tune_dp._tune.request import Request

KEY = "lightning_tune_dp"
"""Our entry, both in a Lightning file and in the metadata of Tune's checkpoint. Users store these."""


@dataclass
class Trial:
    id: str
    bundles: list[dict[str, float]]
    checkpoint: Any
    """What Tune gave the trial to start from. `tune.get_checkpoint` moves on with each report."""
    started_at: float = field(default_factory=time.time)
    request: Request | None = None
    """None without `with_devices`."""
    leased_cards: int = 0
    used_its_ranks: bool = False
    reporting_calls: int = 0
    last_checkpoint_id: str | None = None
    """The trial's own id before its first checkpoint, and None after one that it did not write."""
    unsaved_results: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=1000))
    """Those reported since the last checkpoint. The limit is for trials that never write one."""
    _said: set[str] = field(default_factory=set)

    @property
    def holds_gpus(self) -> bool:
        return bool(self.leased_cards or self.bundles[0].get("GPU"))

    @property
    def cpus(self) -> float:
        return self.bundles[0].get("CPU", 0)

    @property
    def ranks_by_bundle(self) -> dict[int, int]:
        """Empty for a plain reservation of CPUs, which may as well be meant for threads or loader workers."""
        if self.leased_cards:
            return {0: self.leased_cards}
        if self.holds_gpus:
            ranks = [math.ceil(bundle.get("GPU", 0)) for bundle in self.bundles]
        elif self.request is not None:
            ranks = [int(bundle.get("CPU", 0) / self.request.cpus_per_device + 1e-6) for bundle in self.bundles]
            ranks[0] = max(ranks[0], 1)
        else:
            return {}
        return {bundle: number for bundle, number in enumerate(ranks) if number}

    def layout(self, *, gpu: bool, devices: int = 1) -> Layout:
        """`devices` counts only where the reservation leaves the number of ranks open."""
        if not self.ranks_by_bundle and devices > max(self.cpus, 1):
            raise ValueError(
                f"`devices={devices}` needs {devices} CPUs, but this trial reserved {self.cpus:g}. Give the Tuner "
                f"`with_devices(train, {devices})` instead of `train`."
            )
        ranks = self.ranks_by_bundle or {0: devices}
        machines = {}
        if len(ranks) > 1:
            machines = ray.util.placement_group_table(ray.util.get_current_placement_group())["bundles_to_node_id"]
        nodes = tuple(
            Node(
                ranks_on(number, gpu=gpu),
                threads=max(1, int(self.bundles[bundle].get("CPU", 0) / number)),
                bundle=bundle,
                elsewhere=machines.get(bundle) if machines.get(bundle) != machines.get(0) else None,
                gpus_to_claim=self.bundles[bundle].get("GPU", 0) if bundle else 0,
            )
            for bundle, number in ranks.items()
        )
        return Layout(nodes, self.request.gpu_fraction if self.request and self.leased_cards else 1.0)

    def can_use_its_gpus(self) -> bool:
        """Whether it holds GPUs that torch can use. Warns if it holds some that torch cannot."""
        import torch

        if not self.holds_gpus or torch.cuda.device_count():
            return self.holds_gpus
        cause = "torch finds no working NVIDIA driver or card"
        if not torch.backends.cuda.is_built():
            cause = f"torch {torch.__version__} was built without CUDA"
        ranks = sum(self.ranks_by_bundle.values())
        self.warn_once(
            f"This trial holds {count(ranks, 'GPU')}, but {cause}. It runs {count(ranks, 'CPU rank')} instead. "
            "`lightning-tune-dp check` shows what this machine has."
        )
        return False

    def is_new(self, message: str) -> bool:
        """True the first time in this trial."""
        new = message not in self._said
        self._said.add(message)
        return new

    def warn_once(self, message: str) -> None:
        if self.is_new(message):
            log.warning(message)


def current() -> Trial | None:
    if ray_internals.tune_session() is None:
        return None
    from ray import tune

    context = tune.get_context()
    resources = context.get_trial_resources()
    bundles = [{}] if resources.head_bundle_is_empty else resources.bundles
    trial: Trial = ray_internals.trial_slot(__name__, Trial(context.get_trial_id(), bundles, tune.get_checkpoint()))
    return trial
