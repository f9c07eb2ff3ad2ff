"""A program whose gathering a flag turns off is one for a single device."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torchmetrics import SumMetric

from lightning_tune_dp import TuneFSDPStrategy
from tests.models import Regression, loader
from tests.one_device import assert_one_answer, assert_warns, fitting, needs_sharding, run
from tests.ways import CALLS, NOTHING, assert_exact

pytestmark = pytest.mark.usefixtures("cluster")
DATA = lambda: loader(23, 8), lambda: loader(18, 4)


class RootOfTheMean(nn.Module):
    def __init__(self, gather_distributed=False):
        super().__init__()
        self.gather_distributed = gather_distributed

    def forward(self, errors):
        if self.gather_distributed and dist.is_initialized():
            errors = torch.cat(torch.distributed.nn.all_gather(errors))
        return errors.square().mean().sqrt()


class InTheLoss(Regression):
    def __init__(self):
        super().__init__()
        self.criterion = RootOfTheMean()

    def loss(self, batch):
        return self.criterion(self(batch[0]) - batch[1])


class InTheHooks(InTheLoss):
    """Its hooks read a counter of each stage and a list, and make a metric."""

    syncs = False

    def on_train_epoch_start(self):
        self.seen, self.validated, self.errors = torch.zeros(()), torch.zeros(()), []

    def training_step(self, batch, batch_idx):
        self.seen += len(batch[0])
        return self.loss(batch)

    def on_train_batch_end(self, outputs, *_):
        self.log("pooled", self.added_up(outputs["loss"].clone()))

    def validation_step(self, batch, batch_idx):
        self.validated += len(batch[0])
        self.errors.append(self(batch[0]) - batch[1])

    def added_up(self, value):
        if self.syncs:
            dist.all_reduce(value)
        return value

    def on_validation_epoch_end(self):
        (total := SumMetric()).update(self.validated)
        self.log_dict({"median": self.added_up(torch.cat(self.errors).median()), "validated": total.compute()})

    def on_train_epoch_end(self):
        self.log("seen", self.added_up(self.seen))


class Manual(InTheLoss):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.parametrize("model", [InTheLoss, Manual])
def test_in_a_step(model):
    assert_exact(fitting(model, *DATA), CALLS)


@needs_sharding
def test_with_sharding():
    assert_exact(fitting(InTheLoss, *DATA), NOTHING, strategy=TuneFSDPStrategy)


def test_with_the_flag_on_the_loss_gathers_by_itself():
    class Model(InTheLoss):
        def __init__(self):
            super().__init__()
            self.criterion.gather_distributed = True

    assert_one_answer(fitting(Model, lambda: loader(24, 8)))


def test_a_collective_that_counts_and_never_comes_gets_a_warning():
    class Model(Regression):
        def loss(self, batch):
            loss = super().loss(batch)
            if self.current_epoch > 9:
                dist.all_reduce(loss)
            return loss

    assert_warns(run(fitting(Model, DATA[0]), 2)[1], "has not run in a whole epoch")


def test_in_the_hooks():
    assert_one_answer(fitting(InTheHooks, *DATA, num_sanity_val_steps=0), warns=["`model.validated`"], tolerance=1e-6)


def test_a_flag_that_a_hook_turns_on_later_leaves_each_rank_its_own_count():
    class Model(Regression):
        syncs, seen = False, 0

        def training_step(self, batch, batch_idx):
            self.seen += len(batch[0])
            return self.loss(batch)

        def on_train_epoch_start(self):
            self.syncs = self.current_epoch == self.trainer.max_epochs - 1 and dist.is_initialized()

        def on_train_epoch_end(self):
            total = torch.tensor(float(self.seen))
            if self.syncs:
                dist.all_reduce(total)
            self.log("seen", total)

    assert_one_answer(fitting(Model, lambda: loader(24, 8)))
