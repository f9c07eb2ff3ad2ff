"""Several trials at once, each with its batch spread over the same cards.

On 8 GPUs, `--devices 8 --fraction 0.25` runs 4 trials at a time, and each card carries an eighth of each one's batch.
"""

import argparse
import tempfile

import lightning.pytorch as pl
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices


class Regressor(pl.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr, self.net = lr, nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def train(config: dict) -> None:
    pl.seed_everything(0)
    x = torch.randn(1024, 16)
    # NCCL promises nothing about groups that share cards. If trials hang, add process_group_backend="gloo".
    strategy = TuneDDPStrategy()
    trainer = pl.Trainer(
        max_epochs=3, strategy=strategy, callbacks=[TuneReportCallback(on="train_epoch_end")], enable_progress_bar=False
    )
    trainer.fit(Regressor(config["lr"]), DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 256, shuffle=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=8, help="for each trial")
    parser.add_argument("--fraction", type=float, default=0.25, help="of each card")
    parser.add_argument("--memory-gb", type=float, help="avoid cards on which other people leave less than this")
    parser.add_argument("--trials", type=int, default=8)
    options = parser.parse_args()
    trainable = with_devices(
        train,
        options.devices,
        accelerator="gpu",
        gpu_fraction=options.fraction,
        gpu_memory_gb=options.memory_gb,
        cpus_per_device=options.fraction,
    )
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            trainable,
            param_space={"lr": tune.loguniform(1e-3, 1e-1)},
            tune_config=tune.TuneConfig(num_samples=options.trials, reuse_actors=True),
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
    for result in results:
        print(f"lr {result.config['lr']:.4f}: loss {result.metrics['loss']:.3f} on {result.metrics['ranks/cards']}")
