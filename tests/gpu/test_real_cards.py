"""What a simulation cannot show. These need real cards, and are skipped without."""

import os
import signal

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from lightning_tune_dp._cli.main import main
from tests.models import Regression, assert_same_weights, build, loader, trainer_for

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real GPUs"),
    pytest.mark.usefixtures("no_cluster"),
]


def test_check():
    assert main(["check"]) == 0


@pytest.mark.parametrize("strategy", [TuneDDPStrategy, TuneFSDPStrategy])
def test_the_one_device_answer_over_nccl(strategy):
    trainer_for(pl, None, accelerator="gpu").fit(alone := build(pl), loader(29, 7), loader(11, 3))
    trainer = trainer_for(pl, 2, accelerator="gpu", strategy=strategy(split_batches=True))
    trainer.fit(together := build(pl), loader(29, 7), loader(11, 3))
    assert_same_weights(together, alone)


def test_sync_batchnorm_gives_the_one_device_answer():
    class Normed(Regression):
        def __init__(self):
            super().__init__()
            self.net.insert(2, nn.BatchNorm1d(8).double())

    trainer_for(pl, None, accelerator="gpu").fit(alone := build(pl, Normed), loader(28, 7))
    trainer_for(pl, 2, split=True, accelerator="gpu", sync_batchnorm=True).fit(
        together := build(pl, Normed), loader(28, 7)
    )
    assert_same_weights(together, alone, tolerance=1e-6)


def test_rank_0_gets_out_of_nccl_when_another_rank_is_killed():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2 and self.global_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return self.loss(batch)

    with pytest.raises(RuntimeError, match="rank 1"):
        trainer_for(pl, 2, accelerator="gpu").fit(build(pl, Model), loader(64, 2))
    trainer_for(pl, 2, accelerator="gpu").fit(build(pl), loader(8, 2))
