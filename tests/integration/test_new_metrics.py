"""A torchmetrics object that a hook or a step makes does not add up what every rank holds whole."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.fabric.utilities import distributed as of_a_library
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from tests.models import QUIET, Regression, build, loader
from tests.one_device import assert_one_answer, assert_warns, evaluating, fitting, in_pieces, needs_sharding, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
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


class LoggingTheObject(InTheHooks):
    def on_validation_epoch_end(self):
        self.total = torchmetrics.SumMetric()
        self.total.update(torch.cat(self.targets))
        self.log("total", self.total, metric_attribute="total")


class AskingForItsRank(InTheHooks):
    def on_validation_epoch_end(self):
        self.is_first = not dist.is_initialized() or dist.get_rank() == 0
        super().on_validation_epoch_end()


class Probe(Regression):
    def __init__(self):
        super().__init__()
        self.total = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.total.update(batch[1])
        self.log("total", self.total)


class Probing(Regression):
    def on_train_epoch_end(self):
        (scores,) = pl.Trainer(accelerator="cpu", **QUIET).validate(build(pl, Probe), DATA[1](), verbose=False)
        self.log_dict(scores)


class InTheSteps(Regression):
    def training_step(self, batch, batch_idx):
        self.log("total in training", total_of(batch[1]))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("total", total_of(self(batch[0])), batch_size=len(batch[0]))


class Decorated(Regression):
    @torch.enable_grad()
    def training_step(self, batch):
        self.log("total in training", total_of(batch[1]))
        return self.loss(batch)

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("total of a batch", total_of(batch[1]))


class Manual(InTheSteps):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize(
    "model",
    [InTheHooks, AfterGathering, Cloning, LoggingTheObject, AskingForItsRank, Probing, InTheSteps, Decorated, Manual],
)
def test_a_new_metric_counts_each_sample_once(model):
    assert_one_answer(fitting(model, *DATA), 3, tolerance=1e-5)


@pytest.mark.parametrize("strategy", [in_pieces(3), pytest.param(TuneFSDPStrategy, marks=needs_sharding)])
@pytest.mark.parametrize("model", [InTheHooks, Cloning, InTheSteps])
def test_so_it_does_in_pieces_and_with_sharding(model, strategy):
    assert_one_answer(fitting(model, *DATA), tolerance=1e-5, strategy=strategy)


def test_so_it_does_in_every_hook_of_the_model_its_callbacks_and_its_data():
    def counting(name):
        def hook(self, *args, **kwargs):
            vars(self).setdefault("totals", {})[name] = total_of(torch.ones(5))

        return hook

    of_both = ("setup", "on_fit_start", "on_train_start", "on_after_backward", "on_before_optimizer_step", "teardown")

    def program(make_trainer):
        model = build(pl, type("Model", (Regression,), {name: counting(name) for name in of_both}))
        callback = type("Callback", (pl.Callback,), {name: counting(name) for name in of_both})()
        data = type("Data", (pl.LightningDataModule,), {"setup": counting("setup"), "train_dataloader": load})()
        make_trainer(callbacks=[callback], limit_val_batches=0).fit(model, datamodule=data)
        return model.totals, callback.totals, data.totals

    def load(self):
        self.totals["train_dataloader"] = total_of(torch.ones(5))
        return DATA[0]()

    assert [len(each) for each in assert_one_answer(program)] == [6, 6, 2]


def test_a_hook_that_asks_torch_for_its_rank_gets_it_though_it_computes_a_metric_of_the_model():
    class Asking(Cloning):
        def on_validation_epoch_end(self):
            self.pattern.update(torch.ones(1), torch.ones(1))
            self.seen = self.trainer.strategy.broadcast(dist.get_rank(), src=1), self.pattern.compute().sum()

    assert run(evaluating("validate", Asking, DATA[1], ["seen"]), 2)[0][1] == [(1, 1)]


def test_a_hook_that_keeps_the_group_and_syncs_a_clone_gets_a_warning():
    class Asking(Regression):
        def __init__(self):
            super().__init__()
            self.pattern = torchmetrics.SumMetric()

        def on_validation_epoch_end(self):
            assert dist.is_initialized()
            (metric := self.pattern.clone()).update(1.0)
            self.log("total", metric.compute())

    assert_warns(run(evaluating("validate", Asking, DATA[1]), 2)[1], "sync_on_compute=False")


def test_steps_for_ddp_that_make_a_metric_are_not_divided():
    class ForDDP(Regression):
        def validation_step(self, batch, batch_idx):
            if self.trainer.world_size > 1:
                dist.all_reduce(torch.zeros(1))
            (metric := torchmetrics.MeanAbsoluteError()).update(self(batch[0]), batch[1])
            self.log("error", metric.compute())

    assert_one_answer(evaluating("validate", ForDDP, DATA[1]), warns=["make a torchmetrics object"], tolerance=1e-6)


@needs_sharding
def test_a_hook_that_computes_can_gather_a_sharded_weight():
    class Adding(Regression):
        def on_validation_epoch_end(self):
            weight = self.net[0].weight.detach()
            self.log("total", total_of(weight.full_tensor() if hasattr(weight, "full_tensor") else weight))

    assert_one_answer(fitting(Adding, *DATA), tolerance=1e-5, strategy=TuneFSDPStrategy)


def test_a_library_finds_the_group_in_a_hook_that_computes_nothing():
    class Asking(Regression):
        def on_validation_epoch_end(self):
            self.has_a_group = of_a_library._distributed_is_initialized()

    assert run(evaluating("validate", Asking, DATA[1], ["has_a_group"]), 2)[0][1] == [True]


def test_a_hook_that_computes_can_save_an_optimizer_that_needs_the_group(tmp_path):
    class Saving(InTheHooks):
        def configure_optimizers(self):
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam)

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / f"{total_of(torch.ones(5)):.0f}.ckpt")

    run(fitting(Saving, DATA[0]), 2)
    assert len(torch.load(tmp_path / "5.ckpt", weights_only=False)["optimizer_states"][0]["state"]) == 4


def test_a_library_that_cannot_do_without_the_group_is_refused_and_the_next_call_works():
    class Summing(Regression):
        def on_validation_epoch_end(self):
            of_a_library._gather_all_tensors(total_of(torch.ones(1)))

    with pytest.raises(RuntimeError, match="runs as on one device"):
        run(evaluating("validate", Summing, DATA[1]), 2, TuneDDPStrategy)
    assert_one_answer(fitting(Regression, *DATA))
