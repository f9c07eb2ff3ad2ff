"""Trains a model that is never whole on any device, and hands it back whole on the CPU."""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp import TuneFSDPStrategy


class Wide(pl.LightningModule):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = None

    def configure_model(self) -> None:
        if self.net is None:
            width = self.hparams.width
            with torch.device("meta"):  # no memory yet: each layer gets its weights just before it is sharded
                blocks = (nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(self.hparams.depth))
                self.net = nn.Sequential(*blocks, nn.Linear(width, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_end(self) -> None:
        self.held = sum(getattr(value, "to_local", value.detach)().numel() for value in self.parameters())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--depth", type=int, default=12)
    options = parser.parse_args()

    model, x = Wide(options.width, options.depth), torch.randn(256, options.width)
    strategy = TuneFSDPStrategy()  # in a trial, `with_devices` would set the number of devices
    trainer = pl.Trainer(
        strategy=strategy, devices=options.devices, max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(TensorDataset(x, x.mean(1, keepdim=True)), batch_size=64))
    total = sum(value.numel() for value in model.parameters())
    print(f"Rank 0 trained on {model.held / total:.0%} of {total:,} parameters. Now all are on {model.device}.")
