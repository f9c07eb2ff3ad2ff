"""The job that every arm runs: a 64-128-10 MLP on 1,400 digits, batch 64 for each rank, 3 epochs."""

import logging
import warnings
from contextlib import suppress
from functools import cache

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

with suppress(ImportError):  # `tests/gpu` times the classifier without the digits
    from sklearn.datasets import load_digits

EPOCHS, BATCH, RANKS = 3, 64, 2
TEN_MILLION = (2200, 2200, 2200)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def hush():
    for name in (
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "optuna",
        "ray.train",
        "ray.tune",
        "lightning_tune_dp",
    ):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


@cache
def digits():
    data = load_digits()
    return torch.tensor(data.data / 16, dtype=torch.float32), torch.tensor(data.target)


def loaders(batch=BATCH, copies=1):
    x, y = digits()
    train = TensorDataset(x[:1400].repeat(copies, 1), y[:1400].repeat(copies))
    return DataLoader(train, batch, shuffle=True), DataLoader(TensorDataset(x[1400:].clone(), y[1400:].clone()), BATCH)


class Classifier(pl.LightningModule):
    def __init__(self, hidden=(128,)):
        super().__init__()
        sizes = (64, *hidden)
        layers = [layer for pair in zip(sizes, hidden, strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.net = nn.Sequential(*layers, nn.Linear(sizes[-1], 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)
