"""Two ranks, on one card or on two."""

import os
from functools import partial

import lightning.pytorch as pl
import torch

from lightning_tune_dp import TuneDDPStrategy, with_devices
from tests.models import QUIET

ONE_CARD = torch.cuda.device_count() == 1
SIMULATED = "FAKE_GPUS_LOG" in os.environ


def on_cards(kind=TuneDDPStrategy, **arguments):
    """A strategy for outside a trial. The Trainer's `devices` cannot name a card twice."""
    strategy = kind(**{"split_batches": True} | arguments)
    strategy.parallel_devices = [torch.device("cuda", 0), torch.device("cuda", 0 if ONE_CARD else 1)]
    return strategy


def trainer_on_cards(strategy=None, **options):
    return pl.Trainer(strategy=strategy or on_cards(), accelerator="gpu", **QUIET | {"max_epochs": 2} | options)


with_two_ranks = partial(with_devices, devices=1 if ONE_CARD else 2, num_nodes=2 if ONE_CARD else 1)
