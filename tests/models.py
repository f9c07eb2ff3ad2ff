"""Small models and data, for either Lightning package."""

import os
from functools import cache

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
ACCELERATOR = os.environ.get("TEST_ACCELERATOR", "cpu")
"""On a card values are joined without being read, which is other code. `make test-steps-on-cards` sets this."""
SHARE_A_CARD = "TEST_ONE_CARD" in os.environ
"""All ranks, under `make test-steps-on-gpu`."""
CAN_SHARD = hasattr(torch.cpu.Stream, "record_event")
"""Older releases of torch shard over GPUs only."""


def rows(count, seed=0):
    """Features, a target, and the number of the row."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, dtype=torch.float64, generator=generator)
    return TensorDataset(x, x.sum(1, keepdim=True).sin() + x[:, :1], torch.arange(count))


def loader(count, batch_size, **options):
    return DataLoader(rows(count), batch_size=batch_size, **options)


class Regression:
    """A per-sample mean loss in float64, with no noise. Mix it into a LightningModule with `build`."""

    def __init__(self, lr=0.05):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr, weight_decay=0.1)


@cache
def class_of(pl, mixin=Regression):
    return type(mixin.__name__, (mixin, pl.LightningModule), {})


def build(pl, mixin=Regression, *args, seed=0, **kwargs):
    torch.manual_seed(seed)
    return class_of(pl, mixin)(*args, **kwargs)


def trainer_for(pl, ranks, *, split=False, strategy=None, **options):
    """With `ranks=None`, the plain one-device Trainer that ours are compared with."""
    from lightning_tune_dp import TuneDDPStrategy

    strategy = "auto" if ranks is None else strategy or TuneDDPStrategy(split_batches=split)
    defaults = {"accelerator": ACCELERATOR, "devices": ranks or 1, "max_epochs": 3}
    if ranks and SHARE_A_CARD:
        strategy.parallel_devices, defaults["devices"] = [torch.device("cuda", 0)] * ranks, 1
    return pl.Trainer(strategy=strategy, **QUIET | defaults | options)


def assert_same_weights(actual, expected, tolerance=1e-9):
    states = [each if isinstance(each, dict) else each.state_dict() for each in (actual, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def from_every_rank(value):
    """Inside a call: each rank's value, by torch's own means."""
    if not torch.distributed.is_initialized():
        return [value]
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


class Witness(Regression):
    """Notes on rank 0 what each rank trained on in each step, and in which process."""

    def on_train_start(self):
        self.own = {}

    def training_step(self, batch, batch_idx):
        self.own[self.current_epoch, batch_idx] = batch[2].tolist()
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        everyone = from_every_rank(self.own)
        keys = sorted({key for own in everyone for key in own})
        self.slices = [[own.get(key, []) for own in everyone] for key in keys]
        self.steps = [[row for part in step for row in part] for step in self.slices]
        self.pids = from_every_rank(os.getpid())
        self.weights = from_every_rank([value.detach().cpu() for value in self.parameters()])
