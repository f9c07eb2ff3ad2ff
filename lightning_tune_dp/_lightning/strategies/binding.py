"""How one strategy instance serves any number of Trainers, from either Lightning package.

A Trainer writes its accelerator, plugins and model into its strategy, and a second Trainer would refuse those. So the
user's instance stays as it was made, and each Trainer is given a copy. `lightning.pytorch` and `pytorch_lightning` are
separate sets of classes; for the latter the copy is of a twin class, in which that package's `DDPStrategy` comes first.
"""

import importlib
import os
from functools import cache
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.fabric.plugins.environments import ClusterEnvironment
from lightning_fabric.plugins.environments import ClusterEnvironment as LegacyClusterEnvironment

from lightning_tune_dp._lightning.internals.construction import Construction
from lightning_tune_dp._lightning.stored_paths import stored
from lightning_tune_dp._lightning.strategies import probe
from lightning_tune_dp._log import count
from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.process.devices import from_torch, to_torch
from lightning_tune_dp._ranks.process.layout import Layout, Node
from lightning_tune_dp._tune import trial

_LEFT_TO_US = ("auto", 1, "1", -1, "-1", [0])
"""What a script for one device, or for all of them, says. The reservation overrules these without complaint."""


@cache
def class_for(cls: type, namespace_name: str) -> type:
    if namespace_name == "lightning.pytorch":
        return cls
    legacy = pytorch_lightning.strategies
    bases = (
        cls,
        legacy.DDPStrategy,
        legacy.ParallelStrategy,
        legacy.Strategy,
        lightning.pytorch.strategies.DDPStrategy,
    )
    return type(cls)(cls.__name__, bases, {"__module__": cls.__module__})


@stored
def blank(cls: type, namespace_name: str) -> Any:
    return object.__new__(class_for(cls, namespace_name))


def set_rank_zero_only(namespace_name: str, rank: int) -> None:
    """Lightning fixes this on import, from variables that an outer job may have set."""
    importlib.import_module(f"{namespace_name}.utilities").rank_zero_only.rank = rank


def devices_of(node: Node) -> list[torch.device]:
    return list(map(to_torch, node.devices))


def choose_layout(construction: Construction) -> Layout:
    """The ranks of a new Trainer. Outside a trial only their number and devices mean anything yet."""
    kind = construction.devices[0].type
    if kind not in ("cpu", "cuda"):
        raise ValueError(
            f"The ranks of lightning_tune_dp run on CUDA GPUs or on the CPU, but the Trainer chose {kind!r}. Pass "
            '`accelerator="gpu"` or `accelerator="cpu"`.'
        )
    if (this_call := call.current()) is not None:
        layout = this_call.layout
        if layout.on_gpu and kind == "cpu":
            raise ValueError(
                'These ranks are on GPUs, but the Trainer has `accelerator="cpu"`. Pass `accelerator="auto"`.'
            )
    elif (this_probe := probe.current.get()) is not None:
        return this_probe.layout(kind == "cuda")
    elif (this_trial := trial.current()) is not None:
        layout = _layout_in(this_trial, construction)
    else:
        node = Node(tuple(map(from_torch, construction.devices)))
        return Layout((node,) * construction.num_nodes)
    _check_count(construction, layout)
    return layout


def _layout_in(this_trial: trial.Trial, construction: Construction) -> Layout:
    typed, chose_gpu = construction.typed, construction.devices[0].type == "cuda"
    if chose_gpu and not this_trial.reservation.holds_gpus and typed["accelerator"] != "auto":
        raise ValueError(
            f"The Trainer has `accelerator={typed['accelerator']!r}`, but this trial reserved no GPU, and the GPUs "
            "that it can see belong to other trials. Give the Tuner `with_devices(train, 1)` instead of `train`."
        )
    usable = this_trial.can_use_its_gpus()
    if usable and not chose_gpu:
        this_trial.warn_once('This trial holds GPUs, but its Trainer has `accelerator="cpu"`, so they stay idle.')
    devices = 1 if typed["devices"] in _LEFT_TO_US else len(construction.devices)
    return this_trial.layout(gpu=usable and chose_gpu, devices=devices)


def _check_count(construction: Construction, layout: Layout) -> None:
    devices, nodes = len(layout.nodes[0].devices), len(layout.nodes)
    if construction.typed["devices"] not in _LEFT_TO_US and len(construction.devices) != devices:
        raise ValueError(
            f"The Trainer has `devices={construction.typed['devices']!r}`, but it runs on {count(devices, 'device')} "
            "that were reserved for it. Leave `devices` out, and set the number in `with_devices(train, ...)`."
        )
    if construction.num_nodes not in (1, nodes):
        raise ValueError(
            f"The Trainer has `num_nodes={construction.num_nodes}`, but it runs on {count(nodes, 'node')} that were "
            "reserved for it. Leave `num_nodes` out, and set it in `with_devices(train, ..., num_nodes=...)`."
        )


@stored
class RankEnvironment(ClusterEnvironment, LegacyClusterEnvironment):
    """Reads the ranks from the current call. Lightning's own would trust an outer SLURM or torchrun job."""

    def __init__(self) -> None:
        self._planned_size = 1

    @property
    def creates_processes_externally(self) -> bool:
        return False

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 0))

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return this.world_size if (this := call.current()) else self._planned_size

    def set_world_size(self, size: int) -> None:
        self._planned_size = size

    def global_rank(self) -> int:
        return this.rank if (this := call.current()) else 0

    def set_global_rank(self, rank: int) -> None:
        """The call decides."""

    def local_rank(self) -> int:
        return this.own.local_rank if (this := call.current()) else 0

    def node_rank(self) -> int:
        return this.own.node_rank if (this := call.current()) else 0
