"""`hydra/launcher=tune_dp`. Every Hydra program runs this file as it starts, so it imports nothing but Hydra."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class TuneDPLauncherConf:
    """The options of `with_devices`."""

    _target_: str = "hydra_plugins.tune_dp_launcher.TuneDPLauncher"
    devices: Any = "auto"
    accelerator: str = "auto"
    num_nodes: int = 1
    cpus_per_device: float = 1
    accelerator_type: str | None = None
    gpu_fraction: float = 1.0
    gpu_memory_gb: float | None = None
    max_devices: int | None = None


ConfigStore.instance().store(group="hydra/launcher", name="tune_dp", node=TuneDPLauncherConf, provider="tune_dp")


class TuneDPLauncher(Launcher):
    """Runs the jobs of a multirun side by side, with their Trainers on each job's own devices."""

    def __init__(self, **options: Any) -> None:
        self._options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from lightning_tune_dp._scripts.hydra.multirun import Multirun

        self._multirun = Multirun(hydra_context, task_function, config, self._options)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)
