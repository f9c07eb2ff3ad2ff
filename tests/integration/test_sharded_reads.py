"""Numbers that hooks and optimizers compute from sharded tensors are those of the whole tensors."""

from functools import partial

import pytest
import torch

from lightning_tune_dp import TuneFSDPStrategy
from tests.marks import slow_after
from tests.models import Regression, loader
from tests.one_device import assert_one_answer, fitting, needs_sharding, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster"), needs_sharding]
DATA = lambda: loader(23, 8), lambda: loader(10, 4)


class Watching(Regression):
    def __init__(self):
        super().__init__()
        self.seen, self.kept = [], []

    def on_before_optimizer_step(self, optimizer):
        total = sum(each.grad.norm().item() ** 2 for each in self.parameters()) ** 0.5
        self.seen.append(total)
        self.log("norm", self.net[0].weight.grad.norm(), on_epoch=True)
        self.log("largest", max(each.grad.abs().max() for each in self.net[0].parameters()))

    def on_train_epoch_end(self):
        weight = self.net[0].weight.detach()
        self.seen += [float(weight.sum()), int((weight > 0).sum()), float(f"{weight.mean():.5f}"), weight.min().item()]
        self.seen.append(float((weight - weight.mean(0)).square().sum()))
        self.log("sum", weight.sum())


class Clipping(Regression):
    def __init__(self):
        super().__init__()
        self.seen = []

    def configure_gradient_clipping(self, *_, **__):
        self.seen.append(float(torch.nn.utils.clip_grad_norm_(self.parameters(), 0.3, foreach=True)))


class KnowingOfShards(Clipping):
    def on_train_epoch_end(self):
        total = self.net[0].weight.sum()
        self.seen += [float(total), float(total.full_tensor() if self.trainer.world_size > 1 else total)]


class Normalized(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss = closure()
        with torch.no_grad():
            for each in self.param_groups[0]["params"]:
                each.sub_(each.grad, alpha=0.01 / each.grad.norm().item())
        return loss


class WithItsOwnOptimizer(Clipping):
    def configure_optimizers(self):
        return Normalized(self.parameters())


class AtTheEnds(Clipping):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        self.log("rank", 0.0, rank_zero_only=self.trainer.is_global_zero)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ConstantLR(optimizer)]

    def lr_scheduler_step(self, scheduler, metric):
        self.seen.append(self.net[0].weight.norm().item())

    def on_fit_end(self):
        self.seen.append(self.net[0].weight.sum().item())


class Decaying(Regression):
    def loss(self, batch):
        return super().loss(batch) + 0.1 * sum(each.square().sum() for each in self.parameters())


class AssigningData(Clipping):
    def on_train_batch_end(self, *_):
        for each in self.parameters():
            each.data = each.data.clamp(-0.3, 0.3)


@pytest.mark.parametrize("model", [Watching, KnowingOfShards, WithItsOwnOptimizer, AtTheEnds, AssigningData])
def test_the_one_device_answer(model):
    assert_one_answer(fitting(model, *DATA, keep=["seen"]), strategy=TuneFSDPStrategy, tolerance=1e-6)


def test_a_penalty_on_sharded_weights_is_refused_with_advice_that_works():
    with pytest.raises(RuntimeError, match="an `auto_wrap_policy` that leaves that layer out"):
        run(fitting(Decaying, *DATA), 2, TuneFSDPStrategy)
    assert_one_answer(fitting(Decaying, *DATA), strategy=partial(TuneFSDPStrategy, auto_wrap_policy=lambda _: False))


class OnRank0(Regression):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            float(self.net[0].weight.sum())


class OnRank0InAStep(Regression):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            float(self.net[0].weight.sum())
        return self.loss(batch)


class LoggedInAStep(Regression):
    def training_step(self, batch, batch_idx):
        self.log("sum", self.net[0].weight.sum())
        return self.loss(batch)


class BesideACollective(Regression):
    def on_train_epoch_end(self):
        torch.distributed.all_reduce(torch.zeros(()))
        self.net[0].weight.norm().item()


class InAHookOnAGradient(Regression):
    def on_train_start(self):
        self.net[0].weight.register_post_accumulate_grad_hook(lambda each: print(each.grad.norm().item()))


class InABatchOfValidation(Regression):
    def on_validation_batch_end(self, *_):
        self.log("sum", self.net[0].weight.sum())


@pytest.mark.parametrize(
    "model",
    slow_after(
        2, [OnRank0, OnRank0InAStep, LoggedInAStep, BesideACollective, InAHookOnAGradient, InABatchOfValidation]
    ),
)
def test_a_sum_that_the_other_ranks_cannot_join_is_refused(model):
    with pytest.raises(RuntimeError, match="Compute the value on every rank"):
        run(fitting(model, *DATA), 2, TuneFSDPStrategy)
