"""Code for one device finds no process group, so a library does not add up what every rank holds whole."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.fabric.utilities import distributed as of_a_library

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from tests.models import Regression, loader
from tests.one_device import assert_one_answer, assert_warns, evaluating, fitting, in_pieces, needs_sharding, run

pytestmark = pytest.mark.usefixtures("cluster")
DATA = (lambda: loader(23, 8), lambda: loader(19, 4))


def total_of(values):
    (metric := torchmetrics.SumMetric()).update(values.detach().cpu())
    return metric.compute()


class InTheHooks(Regression):
    def on_validation_epoch_start(self):
        self.targets = []

    def validation_step(self, batch, batch_idx):
        self.targets.append(batch[1])

    def on_validation_epoch_end(self):
        self.log("total", total_of(torch.cat(self.targets)))
        self.log("outputs", total_of(self(torch.ones(3, 4, dtype=torch.float64, device=self.device))))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("total of a batch", total_of(batch[1]))


class AfterGathering(InTheHooks):
    def on_validation_epoch_end(self):
        self.log("total", total_of(self.all_gather(torch.cat(self.targets))))


class Cloning(InTheHooks):
    def __init__(self):
        super().__init__()
        self.pattern = torchmetrics.ConfusionMatrix("binary")

    def on_validation_epoch_end(self):
        matrix, targets = self.pattern.clone(), torch.cat(self.targets)
        matrix.update(targets > 0, targets > 1)
        self.log("hits", matrix.compute().trace().float())


class InTheSteps(Regression):
    def training_step(self, batch, batch_idx):
        self.log("total in training", total_of(batch[1]))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("total", total_of(self(batch[0])), batch_size=len(batch[0]))


class InAManualStep(InTheSteps):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize("model", [InTheHooks, AfterGathering, Cloning, InTheSteps, InAManualStep])
def test_a_new_metric_counts_each_sample_once(model):
    assert_one_answer(fitting(model, *DATA), 3, tolerance=1e-5)


@pytest.mark.parametrize("strategy", [in_pieces(3), pytest.param(TuneFSDPStrategy, marks=needs_sharding)])
@pytest.mark.parametrize("model", [InTheHooks, InTheSteps])
def test_so_it_does_in_pieces_and_with_sharding(model, strategy):
    assert_one_answer(fitting(model, *DATA), tolerance=1e-5, strategy=strategy)


def test_a_hook_that_asks_torch_for_its_rank_gets_it():
    class Asking(Regression):
        def on_validation_epoch_end(self):
            self.ranks = self.trainer.strategy.broadcast(dist.get_rank(), src=1)

    assert run(evaluating("validate", Asking, DATA[1], ["ranks"]), 2)[0][1] == [1]


def test_such_a_hook_gets_a_warning_if_it_leads_to_a_collective():
    class Asking(InTheHooks):
        def on_validation_epoch_end(self):
            assert dist.is_initialized()
            super().on_validation_epoch_end()

    assert_warns(run(evaluating("validate", Asking, DATA[1]), 2)[1], "sync_on_compute=False")


def test_a_library_that_cannot_do_without_the_group_is_refused_and_the_next_call_works():
    class Summing(Regression):
        def on_validation_epoch_end(self):
            of_a_library._gather_all_tensors(torch.ones(1))

    with pytest.raises(RuntimeError, match="runs as on one device"):
        run(evaluating("validate", Summing, DATA[1]), 2, TuneDDPStrategy)
    assert_one_answer(fitting(Regression, *DATA))
