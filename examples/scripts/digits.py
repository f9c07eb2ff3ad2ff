"""A model and its data for the three scripts in this folder. None of them knows of lightning_tune_dp."""

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 1e-3, layers: int = 1) -> None:
        super().__init__()
        self.save_hyperparameters()
        hidden = [layer for _ in range(layers) for layer in (nn.Linear(64, 64), nn.Tanh())]
        self.net = nn.Sequential(*hidden, nn.Linear(64, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


class Digits(pl.LightningDataModule):
    def __init__(self, batch_size: int = 128) -> None:
        super().__init__()
        images, labels = load_digits(return_X_y=True)
        self.batch_size = batch_size
        self.images, self.labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.images[:1500], self.labels[:1500]), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(self.images[1500:], self.labels[1500:]), self.batch_size)
