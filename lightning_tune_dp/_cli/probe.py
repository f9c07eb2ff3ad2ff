"""The short trial that `check` runs."""

import time
import traceback
from typing import Any

import lightning.pytorch as pl
import ray
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp._cli.findings import Observation, RankObservation
from lightning_tune_dp._lightning.strategies.ddp import TuneDDPStrategy
from lightning_tune_dp._ranks import call
from lightning_tune_dp._ranks.process import devices
from lightning_tune_dp._tune.functions import run_on_ranks


class Desk:
    """Where the trials wait for each other, and hand in what they saw. That needs no shared disk."""

    def __init__(self) -> None:
        self._arrived: set[int] = set()
        self._observations: list[Observation | str] = []

    def arrive(self, number: int) -> int:
        self._arrived.add(number)
        return len(self._arrived)

    def hand_in(self, observation: Observation | str) -> None:
        self._observations.append(observation)

    def collected(self) -> list[Observation | str]:
        return self._observations


def trial(config: dict[str, Any], desk: Any, trials: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not (met := ray.get(desk.arrive.remote(config["number"])) == trials) and time.monotonic() < deadline:
        time.sleep(0.1)
    observation: Observation | str
    try:
        ranks = run_on_ranks(_observe_ranks)
        alone, together = _fit("auto", "cpu", len(ranks)), _fit(TuneDDPStrategy(), "auto", len(ranks))
        observation = Observation(met, ranks, (alone - together).abs().max().item())
    except Exception as error:
        observation = "".join(traceback.format_exception_only(error))
    ray.get(desk.hand_in.remote(observation))


def _observe_ranks() -> list[RankObservation]:
    this = call.current()
    assert this is not None
    sums = {}
    for kind in sorted({"cpu", this.device.type}):
        ones = torch.ones(1, device=kind)  # a bare "cuda", as users write it
        dist.all_reduce(ones)
        sums[kind] = ones.item()
    where = devices.this_process(this.rank, torch.zeros(1, device=this.device.type).device)
    return this.channel.gather(RankObservation(where.node, where.card, where.uuid, sums), "check")


class _Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(3, 1).double()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def _fit(strategy: Any, accelerator: str, ranks: int) -> torch.Tensor:
    torch.manual_seed(0)
    model, batch_size = _Model(), 2 * ranks + 1
    x = torch.randn(3 * batch_size + 1, 3, dtype=torch.float64)
    plugins: Any = [LightningEnvironment()] * (strategy == "auto")  # or it may start MPI to look for a cluster
    trainer = pl.Trainer(
        strategy=strategy, accelerator=accelerator, devices=1, plugins=plugins, max_epochs=2, barebones=True
    )
    trainer.fit(model, DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size, shuffle=True))
    return model.layer.weight.detach()
