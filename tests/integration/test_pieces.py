"""`micro_batch_size` as a number: without noise it gives the plain Trainer's answer, and the user sees one step."""

from collections import deque

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from tests.models import Regression, build, loader, rows
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces, needs_sharding, run

pytestmark = pytest.mark.usefixtures("cluster")


def shuffled():
    return loader(37, 16, shuffle=True)


def held_out():
    return loader(23, 10)


class Busy(Regression):
    """Logs, counts and collects in all the ordinary ways."""

    def __init__(self):
        super().__init__()
        self.error, self.mean_loss = torchmetrics.MeanAbsoluteError(), torchmetrics.MeanMetric()
        self.error.set_dtype(torch.float64), self.mean_loss.set_dtype(torch.float64)
        self.losses, self.ids, self.validated, self.at_the_end, self.numbers = [], [], [], [], []
        self.steps = 0

    def training_step(self, batch, batch_idx):
        prediction = self(batch[0])
        loss = (prediction - batch[1]).square().mean()
        self.error(prediction, batch[1])
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log("train_loss", loss, on_epoch=True)
        self.log("by_step", loss, on_epoch=True, batch_size=16)
        self.log("by_token", loss, on_epoch=True, batch_size=3 * len(prediction))
        self.log("largest", prediction.max(), on_epoch=True, reduce_fx="max")
        self.log("seen", prediction.new_tensor(len(prediction)), on_epoch=True, reduce_fx="sum")
        self.losses.append(loss.item())
        self.ids.append(batch[2])
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.steps += 1
        self.numbers.append(outputs["loss"])

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("val_loss", loss)
        self.log("val_by_step", loss, batch_size=10)
        self.mean_loss.update(loss)
        self.log("mean_loss", self.mean_loss)
        self.validated.append({"loss": loss, "ids": batch[2], "number": batch_idx})
        return {"loss": loss, "prediction": self(batch[0])}

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.at_the_end.append((outputs["loss"], outputs["prediction"] - batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


KEPT = ("losses", "ids", "validated", "at_the_end", "numbers", "steps")


@pytest.mark.parametrize(("ranks", "size"), [(1, 2), (2, 3), (3, 4), (1, 100), (2, "auto"), (1, "auto")])
def test_the_user_sees_one_step(ranks, size):
    program = fitting(Busy, shuffled, held_out, keep=KEPT, accumulate_grad_batches=2, gradient_clip_val=0.5)
    assert_one_answer(program, ranks, strategy=in_pieces(size), tolerance=1e-7)


class Sizes(Regression):
    def on_fit_start(self):
        self.hooks = []

    def note(self, name, batch=()):
        self.hooks.append(f"{name} {len(batch[0])}" if batch else name)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.note("transfer", batch)
        return batch

    def on_train_batch_start(self, batch, batch_idx):
        self.note("start", batch)

    def training_step(self, batch, batch_idx):
        self.note("step", batch)
        return self.loss(batch)

    def on_after_backward(self):
        self.note("backward")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note("end", batch)


class Once(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.note("once")


def test_hooks_that_read_the_batch_get_all_of_it_once():
    program = fitting(Sizes, lambda: loader(7, 7), keep=["hooks"], max_epochs=1, callbacks=lambda: [Once()])
    (*_, (hooks,)), _ = run(program, 1, in_pieces(4))
    assert hooks == ["transfer 7", "once", "start 7", "step 7", "backward", "end 7"]


def test_a_device_that_would_idle_gets_a_warning():
    assert_one_answer(fitting(Regression, shuffled), 2, strategy=in_pieces(16), warns=["`micro_batch_size=8` or less"])


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(rows(37))


def without_multiples_of_three(samples):
    kept = [each for each in samples if each[2] % 3 and not 4 <= each[2] < 8]
    return default_collate(kept) if kept else None


class Pairs(Regression):
    def loss(self, batch):
        return super().loss(batch["a"]) + super().loss(batch["b"]) if isinstance(batch, dict) else super().loss(batch)


@pytest.mark.parametrize(
    ("data", "warns"),
    [
        (lambda: DataLoader(Streamed(), batch_size=16), ()),
        (lambda: DataLoader(Streamed(), batch_size=16, num_workers=1), ()),
        (lambda: loader(74, 72, num_workers=1, persistent_workers=True, shuffle=True), ()),
        (lambda: loader(37, 8, collate_fn=without_multiples_of_three), ()),
        (lambda: DataLoader(list(loader(37, 16)), batch_size=None), ()),
    ],
    ids=["stream", "stream with a worker", "many pieces from a worker", "filtering", "finished batches"],
)
def test_loaders(data, warns):
    assert_one_answer(fitting(Regression, data, data), 2, strategy=in_pieces(2), warns=warns)


@pytest.mark.parametrize("sizes", [(16, 16), (16, 3)])
def test_several_loaders(sizes):
    program = fitting(Pairs, lambda: {"a": loader(48, sizes[0]), "b": loader(48, sizes[1])})
    assert_one_answer(program, 2, strategy=in_pieces(4))


def test_a_loader_that_shards_itself_is_cut_on_each_rank():
    def sharded(make_trainer):
        model, data = build(pl), rows(40)
        sampler = DistributedSampler(data, num_replicas=2, rank=0, shuffle=False)
        make_trainer().fit(model, DataLoader(data, batch_size=8, sampler=sampler))
        return model.state_dict()

    (_, expected, *_), _ = run(fitting(Regression, lambda: loader(40, 16)), None)
    torch.testing.assert_close(run(sharded, 2, in_pieces(3))[0], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_evaluation_is_cut_too(method, ranks):
    class Small(Regression):
        def forward(self, x):
            assert len(x) in (2, 3, 4, 5, 7) or not isinstance(self.trainer.strategy, TuneDDPStrategy)
            return super().forward(x)  # 5 and 7 are a rehearsal's

    assert_one_answer(evaluating(method, Small, lambda: [held_out(), shuffled()]), ranks, strategy=in_pieces(4))


def test_predictions_that_are_sums():
    class Totals(Regression):
        def predict_step(self, batch, batch_idx):
            return batch[2].sum()

    assert_one_answer(evaluating("predict", Totals, lambda: loader(8, 4)), 2, strategy=in_pieces(2))


class Searching(Regression):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch[0].mul_(2)
        return batch

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


class Lazy(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(1)).double()


class Branching(Regression):
    """Only the first rows reach one of the parameters."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.ones((), dtype=torch.float64))

    def loss(self, batch):
        first = batch[2] < 2
        return super().loss(batch) + ((self.offset * first).square().mean() if first.any() else 0)


class Adversarial(Regression):
    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        self.zero_grad()
        self.loss([x, batch[1]]).backward()
        return self.loss([batch[0] + 0.1 * x.grad.sign(), batch[1]])


@pytest.mark.parametrize("mixin", [Searching, Lazy, Branching, Adversarial])
def test_models(mixin):
    assert_one_answer(fitting(mixin, lambda: loader(37, 16), max_epochs=2), 2, strategy=in_pieces(3), tolerance=1e-8)


def test_a_loss_scaler_scales_every_piece():
    class Single(Regression):
        def __init__(self):
            super().__init__()
            self.float()

        def loss(self, batch):
            with torch.autocast("cpu", enabled=False):
                return super().loss([batch[0].float(), batch[1].float()])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    def scaling():
        return [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]

    assert_one_answer(fitting(Single, shuffled, plugins=scaling), 2, strategy=in_pieces(3), tolerance=1e-5)


@needs_sharding
def test_sharding_with_unequal_numbers_of_pieces():
    program = fitting(Busy, shuffled, held_out, keep=KEPT, accumulate_grad_batches=2)
    assert_one_answer(program, 2, strategy=in_pieces(6, TuneFSDPStrategy), tolerance=1e-7)


def test_steps_are_counted_once():
    class Counting(Regression):
        steps = 0

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return self.loss(batch)

    assert_one_answer(fitting(Counting, shuffled, keep=["steps"]), 1, strategy=in_pieces(4))


def test_a_moving_average_and_a_learning_rate_move_once():
    class Teaching(Regression):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Parameter(self.net[2].bias.detach().clone(), requires_grad=False)

        def training_step(self, batch, batch_idx):
            self.teacher.data.lerp_(self.net[2].bias.data, 0.1)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.99
            return self.loss(batch)

    assert_one_answer(fitting(Teaching, shuffled), 1, strategy=in_pieces(4))


@pytest.mark.parametrize("length", [None, 5])
def test_a_deque(length):
    class Recent(Regression):
        def __init__(self):
            super().__init__()
            self.recent = deque(maxlen=length)

        def training_step(self, batch, batch_idx):
            self.recent.append((loss := self.loss(batch)).item())
            return loss

    assert_one_answer(fitting(Recent, shuffled, keep=["recent"]), 1, strategy=in_pieces(4))


@pytest.mark.parametrize("steps", [3, 4])
def test_predictions_whose_first_axis_is_time(steps):
    class TimeFirst(Regression):
        def predict_step(self, batch, batch_idx):
            return batch[0].T[:steps]

    assert_one_answer(evaluating("predict", TimeFirst, lambda: loader(8, 8)), 1, strategy=in_pieces(4))


def test_a_metric_that_keeps_its_inputs_is_left_to_itself():
    class Ranking(Regression):
        def __init__(self):
            super().__init__()
            self.auroc = torchmetrics.AUROC("multiclass", num_classes=4)

        def validation_step(self, batch, batch_idx):
            self.auroc.update(batch[0].softmax(1), batch[2] % 4)
            self.log("auroc", self.auroc)

    assert_one_answer(evaluating("validate", Ranking, lambda: loader(24, 8)), 2, strategy=in_pieces(4))


class Gathering(Regression):
    def loss(self, batch):
        return self.all_gather(self(batch[0]), sync_grads=True).square().mean()


class GatheringWithTorch(Regression):
    def loss(self, batch):
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.zeros(1))
        return super().loss(batch)


class Iterating(Regression):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


@pytest.mark.parametrize("mixin", [Gathering, GatheringWithTorch])
def test_steps_with_collectives(mixin):
    assert_one_answer(fitting(mixin, shuffled), 2, strategy=in_pieces(3))


def test_a_step_that_reads_its_own_batches_is_refused():
    with pytest.raises(ValueError, match="reads its own batches"):
        run(fitting(Iterating, shuffled), 1, in_pieces(6))


class LogsInHooks(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        self.log("before", float(batch_idx), on_step=False, on_epoch=True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("after", outputs["loss"], on_step=False, on_epoch=True)

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.log("after validation", float(batch_idx))


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_the_hooks_of_a_batch_log_is_weighed_by_the_whole_batch(ranks):
    assert_one_answer(fitting(LogsInHooks, shuffled, held_out), ranks, strategy=in_pieces(2), tolerance=1e-6)
