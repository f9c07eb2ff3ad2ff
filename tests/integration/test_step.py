"""One training step: what it costs, and the ways in which a rank can have no part in it."""

import inspect
import sys

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from lightning_tune_dp._ranks.internals import torch_internals
from lightning_tune_dp._ranks.transport.channel import Channel
from tests.models import Regression, build, from_every_rank, loader, trainer_for
from tests.one_device import assert_one_answer, fitting, needs_sharding
from tests.steps import TwoTowers

pytestmark = pytest.mark.usefixtures("cluster")
READS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__", "__index__", "equal", "nonzero"}
COLLECTIVES = (dist.all_gather, dist.all_reduce, dist.barrier, dist.broadcast)
WAITS = {inspect.unwrap(function).__code__ for function in (Channel._round, *COLLECTIVES)}


class Counting(torch.overrides.TorchFunctionMode):
    """Notes each read of a tensor's value, each round trip, and the stages of a step."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS:
            self.events.append("read")
        return function(*args, **kwargs or {})

    def on_call(self, frame, event, arg):
        if event == "call" and frame.f_code is pl.LightningModule.backward.__code__:
            self.events.append("backward")
        waits = frame.f_code in WAITS and not frame.f_locals.get("async_op")
        if event == "call" and waits:
            self.events.append("round trip")


def events_of_a_step(logged, reading, **options):
    """From its first hook to the next step's. It must be the same in four steps between two rehearsals."""

    class Model(Regression):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            for number in range(logged):
                self.log(f"value {number}", loss + number, on_epoch=number % 2 == 0)
            if reading:
                self.trainer.strategy.broadcast(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Watch(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 8:
                counting = Counting().__enter__()
                sys.setprofile(counting.on_call)
            elif batch_idx == 12:
                counting = sys.getprofile().__self__
                sys.setprofile(None)
                counting.__exit__(None, None, None)
                module.events = from_every_rank(counting.events)

    trainer = trainer_for(pl, 2, split=True, max_epochs=1, callbacks=[Watch()], **options)
    trainer.fit(model := build(pl, Model), loader(70, 5))
    step = model.events[0][: len(model.events[0]) // 4]
    assert model.events == [step * 4] * 2
    return step


@pytest.mark.parametrize("logged", [0, 5])
def test_an_ordinary_step_has_one_round_trip_and_one_read_before_the_backward_pass(logged):
    assert events_of_a_step(logged, reading=False) == ["read", "round trip", "backward"]


def test_the_count_sees_what_a_model_adds():
    assert events_of_a_step(5, reading=True) == ["read", "round trip"] * 2 + ["backward"]


def test_a_divided_call_has_one_collective_in_each_pass():
    class Model(TwoTowers):
        def on_train_batch_start(self, _, batch_idx):
            self.counts = [*(self.counts if batch_idx else []), torch_internals.collectives_of(dist.group.WORLD)]

    trainer_for(pl, 2, split=True, max_epochs=1).fit(model := build(pl, Model), loader(96, 16))
    assert model.counts[5] - model.counts[4] == 2 * 2


class CountsOnItsStep(Regression):
    def training_step(self, batch, batch_idx):
        self.pending = [self(batch[0]).detach()]
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.pending.pop()
        self.log("after the step", outputs["loss"])


class NoneInEveryOther(Regression):
    backward_passes = 0

    def training_step(self, batch, batch_idx):
        return None if batch_idx % 2 else self.loss(batch)

    def on_after_backward(self):
        self.backward_passes += 1
        self.log("norm", self.net[0].weight.grad.norm() + self.backward_passes, reduce_fx="max", on_epoch=True)


class EndsTheEpoch(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if 17 in batch[2] else None


class StopsInTheStep(Regression):
    def training_step(self, batch, batch_idx):
        if 17 in batch[2]:
            raise StopIteration
        return self.loss(batch)


class StopsAfterTheStep(Regression):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if 17 in batch[2]:
            raise StopIteration


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("mixin", [CountsOnItsStep, NoneInEveryOther, EndsTheEpoch, StopsInTheStep, StopsAfterTheStep])
def test_steps_in_which_a_rank_has_no_part(mixin, accumulate):
    def program(make_trainer):
        trainer = make_trainer(accumulate_grad_batches=accumulate)
        trainer.fit(model := build(pl, mixin), loader(25, 6), loader(4, 2))
        progress = trainer.fit_loop.epoch_loop.batch_progress.state_dict()
        return trainer.global_step, progress, model.state_dict(), dict(trainer.callback_metrics)

    assert_one_answer(program, 3)


@pytest.mark.parametrize("mixin", [CountsOnItsStep, EndsTheEpoch])
@needs_sharding
def test_the_same_under_sharding(mixin):
    assert_one_answer(fitting(mixin, lambda: loader(25, 6)), strategy=TuneFSDPStrategy, warns=["Every rank runs"])


def test_a_forgotten_return_gets_lightnings_warning():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            self.loss(batch)

    pl.loops.optimization.automatic.Closure.warning_cache.clear()  # Lightning says it once in a process
    with pytest.warns(UserWarning, match="`training_step` returned `None`"):
        trainer_for(pl, 2).fit(build(pl, Model), loader(4, 2))


def test_none_for_some_samples_skips_their_batch():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            return None if 17 in batch[2] else self.loss(batch)

    assert_one_answer(fitting(Model, lambda: loader(25, 6)))


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("operation", ["sum", "mean", "max", "min"])
def test_reduce_leaves_out_stand_ins(size, operation):
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            own = torch.full((size,), [2.0, 4.0, -9.0 if operation == "min" else 9.0][self.global_rank])
            self.log("reduced", self.trainer.strategy.reduce(own, reduce_op=operation)[-1])
            return self.loss(batch)

    (trainer := trainer_for(pl, 3, split=False, max_epochs=1)).fit(build(pl, Model), loader(2, 1))
    assert trainer.callback_metrics["reduced"] == {"sum": 6, "mean": 3, "max": 4, "min": 2}[operation]


def test_different_backward_passes_are_an_error():
    class Model(Regression):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            if self.global_rank:
                self.manual_backward(self.loss(batch))

    with pytest.raises(RuntimeError, match="rank 0 at the end, rank 1 at a backward pass"):
        trainer_for(pl, 2).fit(build(pl, Model), loader(4, 2))


def test_settings_made_after_construction_reach_the_trainer():
    strategy = TuneDDPStrategy()
    strategy.split_batches, strategy.checkpoint_io = True, pl.plugins.TorchCheckpointIO()
    trainer = trainer_for(pl, 2, strategy=strategy, max_epochs=1)
    trainer.fit(build(pl), loader(8, 4))
    assert trainer.global_step == 2
    assert trainer.strategy.checkpoint_io is strategy.checkpoint_io
    with pytest.raises(TypeError, match="must be True or False"):
        strategy.split_batches = "yes"


def test_a_short_last_batch_makes_no_slice_of_one_sample():
    class Model(Regression):
        def loss(self, batch):
            return torch.dot(*[(self(batch[0]) - batch[1]).squeeze()] * 2) / len(batch[0])

    assert_one_answer(fitting(Model, lambda: loader(19, 8)))
