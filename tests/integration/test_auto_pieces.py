"""`micro_batch_size="auto"`: a step that runs out of memory is run again, as if nothing had happened."""

import re
from collections import defaultdict
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
from ray import tune

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback, with_devices
from tests.integration.test_piece_noise import Noisy
from tests.integration.test_pieces import KEPT, Busy, held_out, shuffled
from tests.marks import slow_after
from tests.models import QUIET, Regression, build, loader, trainer_for
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces, needs_sharding, run
from tests.searches import assert_no_errors, search
from tests.steps import StepsItsSchedulers

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


class Root(Regression):
    def loss(self, batch):
        return super().loss(batch).sqrt()


def cramped(base, where, fits, *, rank=None, from_step=0):
    """Under our strategies, more than `fits` samples are too many at that point."""

    class Cramped(base):
        def is_too_large(self, batch, point):
            is_ours = isinstance(self.trainer.strategy, TuneDDPStrategy) and rank in (None, self.global_rank)
            is_late = self.trainer.fit_loop.epoch_loop.total_batch_idx >= from_step
            return point == where and is_ours and is_late and len(batch[0]) > fits

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return run_out() if self.is_too_large(batch, "transfer") else batch

        def training_step(self, batch, batch_idx):
            batch[0].requires_grad_()
            if self.is_too_large(batch, "the end of backward"):
                batch[0].register_hook(run_out)
            with self.net[0].register_forward_hook(
                lambda layer, inputs, output: (
                    (self.is_too_large(batch, "backward") and output.register_hook(run_out) and None) or None
                )
            ):
                loss = super().training_step(batch, batch_idx)
            return run_out() if self.is_too_large(batch, "forward") else loss

        def validation_step(self, batch, batch_idx):
            output = super().validation_step(batch, batch_idx)
            return run_out() if self.is_too_large(batch, "evaluation") else output

        def predict_step(self, batch, batch_idx):
            return run_out() if self.is_too_large(batch, "evaluation") else super().predict_step(batch, batch_idx)

    return Cramped


@pytest.mark.parametrize(
    ("where", "ranks", "rank", "from_step"),
    slow_after(
        4,
        [
            ("forward", 1, None, 1),
            ("backward", 1, None, 0),
            ("transfer", 2, None, 0),
            ("forward", 2, 1, 4),
            ("backward", 2, 1, 0),
            ("backward", 2, 0, 1),
            ("backward", 3, 1, 4),
            ("the end of backward", 2, 1, 1),
            ("evaluation", 2, 1, 3),
        ],
    ),
)
def test_nothing_is_lost_or_counted_twice(where, ranks, rank, from_step):
    mixin = cramped(Busy, where, 3, rank=rank, from_step=from_step)
    program = fitting(mixin, shuffled, held_out, keep=KEPT, accumulate_grad_batches=2, num_sanity_val_steps=0)
    assert_one_answer(program, ranks, strategy=in_pieces("auto"), warns=["ran out of memory"], tolerance=1e-7)


class Narrow(torch.nn.Tanh):
    """It runs out of memory twice, in the backward pass of one step."""

    is_narrow = False

    def forward(self, x):
        if self.is_narrow and len(x) > 4 and x.requires_grad:
            x.register_hook(run_out)
        return super().forward(x)


def narrowed(base, from_step):
    class Narrowed(base):
        def __init__(self):
            super().__init__()
            self.net[1] = Narrow()

        def on_train_batch_start(self, batch, batch_idx):
            self.net[1].is_narrow = torch.distributed.is_initialized() and self.global_step >= from_step

    return Narrowed


class Teaching(Root):
    def __init__(self):
        super().__init__()
        self.teacher = torch.nn.Linear(4, 8).double().requires_grad_(False)

    def follow(self):
        self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)


class TeachingInTheStep(Teaching):
    def loss(self, batch):
        self.follow()
        return super().loss(batch)


class TeachingInAHook(Teaching):
    def on_before_zero_grad(self, optimizer):
        self.follow()


class Decaying(Root):
    def loss(self, batch):
        self.net[0].weight.data.mul_(0.9)
        return super().loss(batch)


class CoolingLate(Root):
    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.ones(()).double())

    def loss(self, batch):
        self.temperature.data.mul_(0.9 if self.global_step == 2 else 1)
        return super().loss(batch) * self.temperature


@pytest.mark.parametrize(
    ("base", "from_step"),
    slow_after(
        2, [(StepsItsSchedulers, 2), (TeachingInTheStep, 0), (TeachingInAHook, 2), (Decaying, 2), (CoolingLate, 2)]
    ),
)
def test_what_a_failed_try_has_done_to_weights_and_learning_rates_is_done_once(base, from_step):
    program = fitting(narrowed(base, from_step), lambda: loader(64, 16), max_epochs=2)
    assert_one_answer(program, 1, strategy=in_pieces("auto"), warns=["ran out of memory"])


class WarmingUp(Regression):
    def loss(self, batch):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * (1 + self.global_step)
        return super().loss(batch)


def test_pieces_that_run_in_sequence_may_each_set_the_learning_rate():
    program = fitting(cramped(WarmingUp, "forward", 4), lambda: loader(64, 16))
    assert_one_answer(program, 1, strategy=in_pieces("auto"), warns=["ran out of memory"])


class Shrinking(Regression):
    def loss(self, batch):
        self.net[0].weight.data.mul_(0.9)
        return super().loss(batch)


def keeping(update, start=lambda: 1e7):
    class Keeping(Regression):
        def __init__(self):
            super().__init__()
            self.seen, self.total = 0, start()

        def loss(self, batch):
            loss = super().loss(batch)
            self.seen += len(batch[0])
            self.total = update(self, self.total, loss, batch[2])
            return loss

    return Keeping


def adding(amounts):
    def update(self, total, loss, rows):
        for key, amount in amounts(loss.item(), len(rows)).items():
            total[key] += amount
        return total

    return update


ONCE_FOR_A_BATCH = {
    "a scheduler": (StepsItsSchedulers, "`.*param_groups"),
    "a weight": (Shrinking, "`.*weight"),
    "a slow decay": (keeping(lambda _, total, *__: total * (1 - 1e-8)), "`model.total"),
    "a large sum of means": (keeping(lambda _, total, loss, __: total + loss.item()), "`model.total"),
    "a mean beside a large count": (
        keeping(adding(lambda loss, rows: {"tokens": 1e9 * rows, "loss": loss}), lambda: {"tokens": 0.0, "loss": 0.0}),
        r"`model.total\['loss'\]",
    ),
    "the same in a new list": (
        keeping(lambda _, total, loss, rows: [total[0] + 1e9 * len(rows), total[1] + loss.item()], lambda: [0.0, 0.0]),
        r"`model.total\[1\]",
    ),
    "a large sum of means in a dict": (
        keeping(adding(lambda loss, _: {"loss": loss}), lambda: {"loss": 1e9}),
        r"`model.total\['loss'\]",
    ),
    "in one step only": (keeping(lambda self, total, *_: total + (self.global_step == 2)), "`model.total"),
    "a rare flag": (
        keeping(lambda _, total, __, rows: total + (rows // 2 % 2 * (rows > 42)).any().item()),
        "its state",
    ),
}


@pytest.mark.parametrize("name", ONCE_FOR_A_BATCH)
def test_pieces_do_not_each_repeat_what_a_step_does_once(name):
    base, what = ONCE_FOR_A_BATCH[name]
    with pytest.raises(torch.OutOfMemoryError, match=f"needs its whole batch, since it changes {what}"):
        run(fitting(cramped(base, "forward", 4), lambda: loader(64, 16), max_epochs=1), 1, in_pieces("auto"))


@pytest.mark.parametrize("where", ["forward", "evaluation"])
def test_pieces_in_sequence_add_to_a_large_sum_over_samples(where):
    base = keeping(lambda _, total, loss, rows: total + loss.item() * len(rows))
    program = fitting(cramped(base, where, 4), lambda: loader(64, 16), lambda: loader(32, 16), keep=["total", "seen"])
    assert_one_answer(program, 1, strategy=in_pieces("auto"), warns=["ran out of memory"], tolerance=1e-7)


def test_pieces_in_sequence_add_to_sums_of_any_kind_in_a_dict():
    update = adding(lambda loss, rows: {"samples": rows, "tokens": 1e3 * rows, "loss": loss * rows})
    base = keeping(update, lambda: defaultdict(int))
    program = fitting(cramped(base, "forward", 4), lambda: loader(64, 16), keep=["total"])
    assert_one_answer(program, 1, strategy=in_pieces("auto"), warns=["ran out of memory"])


class AddingErrors(Regression):
    """In float32. The errors shrink until little but rounding is left of them."""

    def __init__(self):
        super().__init__()
        self.net.float()
        self.seen, self.total, self.outputs = 0, 0.0, []

    def loss(self, batch):
        outputs = self(batch[0].float())
        loss = (outputs - batch[1].float()).square().mean()
        errors = outputs.detach().sin() * 0.01**self.global_step + 1 - 1
        self.seen += len(outputs)
        self.total += (errors + 0.5).sum().item() - 0.5 * len(errors)
        self.outputs.extend(each + 1e-9 * len(outputs) for each in outputs[:, 0].tolist())  # as another kernel would
        return loss


def test_pieces_in_sequence_may_round_otherwise():
    program = fitting(
        cramped(AddingErrors, "forward", 4), lambda: loader(64, 16), keep=["total", "outputs"], max_epochs=1
    )
    assert_one_answer(program, 1, strategy=in_pieces("auto"), warns=["ran out of memory"], tolerance=1e-5)


def test_a_first_write_to_a_trained_weight_in_a_failed_try_is_refused():
    class Model(Root):
        def loss(self, batch):
            self.net[0].weight.data.mul_(0.9 if self.global_step == 2 else 1)
            return super().loss(batch)

    with pytest.raises(torch.OutOfMemoryError, match=r"`model\.net\.0\.weight` cannot be taken back"):
        run(fitting(narrowed(Model, 2), lambda: loader(64, 16)), 1, in_pieces("auto"))


def test_the_size_that_was_found_pins_noise_and_batchnorm():
    def program(mixin):
        return fitting(mixin, lambda: loader(32, 16, shuffle=True, num_workers=1), held_out, num_sanity_val_steps=0)

    found, said = run(program(cramped(Noisy, "backward", 5, rank=1)), 2, in_pieces("auto"))
    assert "`micro_batch_size=4`" in said[-1]
    torch.testing.assert_close(found, run(program(Noisy), 1, in_pieces(4))[0], rtol=0, atol=1e-9)


class History(list):
    pass


def test_a_list_with_attributes_and_an_input_that_the_model_keeps():
    class Model(Root):
        def on_train_start(self):
            self.history = History([0.0])

        def loss(self, batch):
            self.inputs = batch[0].clone().requires_grad_()
            return super().loss([self.inputs, *batch[1:]])

    program = fitting(narrowed(Model, 0), lambda: loader(32, 16), max_epochs=1)
    assert_one_answer(program, 1, strategy=in_pieces("auto"), warns=["ran out of memory"])


def test_predictions():
    program = evaluating("predict", cramped(Regression, "evaluation", 4, from_step=-1), lambda: loader(10, 10))
    assert_one_answer(program, 2, strategy=in_pieces("auto"), warns=["in pieces of 3"])


@pytest.mark.parametrize(
    ("mixin", "strategy", "message"),
    [
        (cramped(Regression, "forward", 0, rank=1), in_pieces("auto"), "two samples do not fit.*`TuneFSDPStrategy`"),
        (cramped(Root, "forward", 4), in_pieces("auto"), "needs its whole batch, since the loss is not a mean"),
        (cramped(Regression, "forward", 4), in_pieces(8), "in training, with a piece of 8.*such as 4"),
        (
            cramped(Regression, "forward", 4),
            TuneDDPStrategy,
            'in training, with a batch of 8.*`micro_batch_size="auto"`',
        ),
        (
            cramped(Regression, "evaluation", 4),
            TuneDDPStrategy,
            'in validation.*however many.*`micro_batch_size="auto"`',
        ),
    ],
    ids=["two samples", "no mean", "a number", "without the option", "validation without it"],
)
def test_the_error_says_what_would_help(mixin, strategy, message):
    with pytest.raises(torch.OutOfMemoryError, match=re.compile(message, re.DOTALL)):
        run(fitting(mixin, shuffled, held_out), 2, strategy)


@needs_sharding
def test_under_sharding_the_error_does_not_wait_for_the_timeout():
    """Rank 0 is inside a collective of the backward pass."""
    strategy = TuneFSDPStrategy(micro_batch_size="auto", timeout=timedelta(days=1))
    with pytest.raises(torch.OutOfMemoryError, match="sharded step cannot be run again"):
        trainer_for(pl, 2, strategy=strategy).fit(build(pl, cramped(Regression, "backward", 4, rank=1)), shuffled())


def test_another_error_is_not_caught():
    class Failing(Regression):
        def loss(self, batch):
            raise RuntimeError("a fault of the model's")

    with pytest.raises(RuntimeError, match="a fault of the model's"):
        run(fitting(Failing, shuffled), 1, in_pieces("auto"))


@pytest.mark.slow
def test_a_resumed_trial_keeps_the_size_and_its_noise():
    def train(config):
        is_resumed = tune.get_checkpoint() is not None

        class Crash(pl.Callback):
            def on_train_epoch_start(self, trainer, module):
                if config["crashes"] and trainer.current_epoch == 1 and not is_resumed:
                    raise RuntimeError("the trial's one crash")

        model = build(pl, Noisy if is_resumed else cramped(Noisy, "forward", 5))
        strategy, callbacks = TuneDDPStrategy(micro_batch_size="auto"), [Crash(), TuneReportCallback()]
        trainer = pl.Trainer(strategy=strategy, callbacks=callbacks, max_epochs=3, **QUIET)
        trainer.fit(model, shuffled(), held_out())

    results = search(with_devices(train, 1), {"crashes": tune.grid_search([False, True])}, failures=1)
    assert_no_errors(results)
    assert [each.metrics["ranks/micro_batch_size"] for each in results] == [4, 4]
    assert results[1].metrics["val_loss"] == pytest.approx(results[0].metrics["val_loss"], abs=1e-9)
