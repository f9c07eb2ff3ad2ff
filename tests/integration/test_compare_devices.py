"""`compare_devices` tells a program that gives one answer from one that does not, and says why."""

import os

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, compare_devices, with_devices

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]

CLASS_WEIGHTS = torch.tensor([1.0, 1.5, 4.0])


class Classifier(pl.LightningModule):
    """In float32 under Adam, and with a bias before BatchNorm, whose gradient is rounding alone."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        middle = [nn.BatchNorm1d(32), nn.Dropout(0.2)] if config.get("noisy") else []
        self.net = nn.Sequential(nn.Linear(8, 32), *middle, nn.ReLU(), nn.Linear(32, 3))

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(
            self.net(batch[0]), batch[1], weight=CLASS_WEIGHTS if self.config.get("weighted") else None
        )
        self.log("root" if self.config.get("root") else "train_loss", loss.sqrt() if self.config.get("root") else loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log(
            "val_loss",
            cross_entropy(self.net(batch[0]), batch[1], weight=CLASS_WEIGHTS if self.config.get("weighted") else None),
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(8), y


def train(config):
    x = torch.randn(1000, 8) + (np.random.default_rng().normal() if config.get("unseeded") else 0)
    data = (Augmented if config.get("augmented") else TensorDataset)(x, x[:, :3].argmax(1))
    trainer = pl.Trainer(
        strategy=TuneDDPStrategy(**config["strategy"]),
        callbacks=[TuneReportCallback()],
        min_epochs=100,
        max_epochs=1000,
        check_val_every_n_epoch=50,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(config), DataLoader(data, 32, shuffle=True), DataLoader(data, 200))
    raise AssertionError("the function goes on with a model that is not trained")


def class_weights(batch):
    return CLASS_WEIGHTS[batch[1]].sum()


@pytest.mark.parametrize(
    ("config", "cure"),
    [
        ({"strategy": {"split_batches": False}}, "`split_batches=False`"),
        ({"strategy": {}, "noisy": True}, None),
        ({"strategy": {"micro_batch_size": 8}, "noisy": True}, "Leave `micro_batch_size` out"),
        ({"strategy": {"micro_batch_size": 8}, "weighted": True}, None),
        ({"strategy": {"loss_weight": class_weights}, "weighted": True}, None),
        ({"strategy": {}, "root": True}, None),
        ({"strategy": {}, "augmented": True}, "augmentation off"),
        ({"strategy": {}, "unseeded": True}, "a seed"),
    ],
)
def test_the_cure(config, cure, capsys):
    before = torch.get_rng_state(), os.listdir()
    result = compare_devices(train, config)
    assert result.same == (cure is None), result
    assert cure is None or cure in result.cure
    assert str(result) in capsys.readouterr().out
    assert torch.equal(torch.get_rng_state(), before[0])
    assert os.listdir() == before[1]


def test_the_table_shows_the_first_difference_of_each_kind():
    lines = str(
        compare_devices(with_devices(train, 4), {"strategy": {"split_batches": False}}, max_steps=2)
    ).splitlines()
    assert lines[0] == "Not the same on 1 and on 2 CPU ranks."
    assert [line.split("  ")[0].strip() for line in lines[3:6]] == [
        "loss",
        "weight net.0.weight",
        "logged value train_loss",
    ]
    assert "in batch 1" in lines[3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((lambda config: None, {}), "nothing to compare"), ((train, {}, 1), "2 or more"), (({}, train), "a function")],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare_devices(*arguments)
