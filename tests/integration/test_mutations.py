"""A trial that goes on from a donor's checkpoint, as under PBT, trains with its own settings."""

import copy
from argparse import Namespace
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, EarlyStopping
from omegaconf import OmegaConf
from torch.optim import lr_scheduler

from lightning_tune_dp import TuneReportCallback
from tests.integration.test_snapshots import attempt
from tests.models import Regression, assert_same_weights, build, loader, trainer_for

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


class Scheduled(Regression):
    make_optimizer, make_scheduler, interval = partial(torch.optim.SGD, lr=0.01), None, "epoch"

    def configure_optimizers(self):
        optimizer, self.rates = self.make_optimizer(self.parameters()), []
        schedules = (
            [{"scheduler": self.make_scheduler(optimizer), "interval": self.interval}] if self.make_scheduler else []
        )
        return [optimizer], schedules

    def on_train_batch_start(self, batch, batch_idx):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        for config in self.trainer.lr_scheduler_configs:
            assert config.scheduler.get_last_lr()[0] == self.rates[-1]


def fit(batch_size=8, ranks=1, mixin=Scheduled, **attributes):
    trainer = trainer_for(pl, ranks, split=True, callbacks=[TuneReportCallback(on="train_epoch_end")], max_epochs=4)
    vars(model := build(pl, mixin)).update(attributes)
    trainer.fit(model, loader(16, batch_size))
    return model


def after_the_exploit(donor, taker):
    """The taker's model. The donor has trained for one epoch."""
    _, _, checkpoint = attempt(partial(fit, **donor), None, pauses=True)
    return attempt(partial(fit, **taker), checkpoint, pauses=False, trial_id="another")[1]


class OwnWarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, peak):
        self.peak = peak
        super().__init__(optimizer)

    def get_lr(self):
        return [self.peak * (self.last_epoch + 1) / 4]


class Wrapping(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, peak):
        self.inner = OwnWarmUp(optimizer, peak)
        super().__init__(optimizer)

    def get_lr(self):
        self.inner.last_epoch = self.last_epoch
        return self.inner.get_lr()


class FromATable(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, table):
        self.table = table
        super().__init__(optimizer)

    def get_lr(self):
        return [float(self.table[self.last_epoch])]


class Clock:
    def __init__(self, peak):
        self.peak, self.ticks, self.scheduler = peak, -1, None


class Configured(lr_scheduler.LRScheduler):
    """It keeps its setting, and its place too, on another object."""

    def __init__(self, optimizer, holder):
        self.holder = holder
        if isinstance(holder, Clock):
            holder.scheduler = self
        super().__init__(optimizer)

    def step(self):
        self.holder.ticks += 1
        super().step()

    def get_lr(self):
        return [self.holder.peak * (self.holder.ticks + 1) / 4]


class WithAConfig(OwnWarmUp):
    def __init__(self, optimizer, config):
        self.config = config
        lr_scheduler.LRScheduler.__init__(self, optimizer)

    peak = property(lambda self: self.config.peak)


def in_sequence(optimizer, value):
    inner = [lr_scheduler.ConstantLR(optimizer, 1.0), lr_scheduler.ExponentialLR(optimizer, value)]
    return lr_scheduler.SequentialLR(optimizer, inner, [2])


SAME_PAST = {
    "a decay that has not begun": lambda optimizer, value: lr_scheduler.StepLR(optimizer, 2, gamma=value),
    "milestones": lambda optimizer, value: lr_scheduler.MultiStepLR(optimizer, [2] if value < 0.3 else [3]),
    "the top of a cycle": lambda optimizer, value: lr_scheduler.CyclicLR(optimizer, 0.01, value, 2),
    "a shorter warm-up": lambda optimizer, value: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=round(0.8 / value)),
    "a warm-up that is over": lambda optimizer, value: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 4)],
        [3 if value < 0.3 else 1],
    ),
    "a function": lambda optimizer, value: lr_scheduler.LambdaLR(optimizer, lambda epoch: value**epoch),
    "the user's scheduler": OwnWarmUp,
    "a scheduler in the user's": Wrapping,
    "an array": lambda optimizer, value: FromATable(optimizer, np.linspace(0.01, value, 5)),
    "a tensor": lambda optimizer, value: FromATable(optimizer, torch.linspace(0.01, value, 5)),
    "the script's arguments": lambda optimizer, value: Configured(optimizer, Namespace(peak=value, ticks=-1)),
    "an object of the user's": lambda optimizer, value: Configured(optimizer, Clock(value)),
    "a config": lambda optimizer, value: WithAConfig(optimizer, OmegaConf.create({"peak": value})),
    "a scheduler in a sequence": in_sequence,
}
"""The rate at a place does not depend on what the setting was before."""


@pytest.mark.parametrize("name", SAME_PAST)
def test_a_schedulers_mutated_setting_gives_the_rates_of_the_new_config(name):
    donor, taker = ({"make_scheduler": lambda each, v=value: SAME_PAST[name](each, v)} for value in (0.2, 0.4))
    assert fit(**donor).rates[2:] != pytest.approx(wanted := fit(**taker).rates[2:])
    assert after_the_exploit(donor, taker).rates[-6:] == pytest.approx(wanted)


def test_a_mutated_decay_goes_on_from_the_donors_rate_on_every_rank():
    donor, taker = ({"make_scheduler": partial(lr_scheduler.ExponentialLR, gamma=each)} for each in (0.5, 0.1))
    assert after_the_exploit(donor, taker | {"ranks": 2}).rates[-6::2] == pytest.approx([5e-3, 5e-4, 5e-5])


@pytest.mark.parametrize("batch_size", [4, 16])
def test_with_another_batch_size_a_cycle_is_as_far_along_as_the_donors(batch_size):
    def config(size):
        cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=4 * 16 // size)
        return {"batch_size": size, "make_scheduler": cycle, "interval": "step"}

    steps = 3 * 16 // batch_size
    model = after_the_exploit(config(8), config(batch_size))
    assert model.rates[-steps:] == pytest.approx(fit(**config(batch_size)).rates[-steps:])
    assert model.global_step == 2 + steps


@pytest.mark.parametrize(
    ("optimizer", "flag"),
    [
        (partial(torch.optim.SGD, lr=0.01, momentum=0.9), "nesterov"),
        (torch.optim.Adam, "amsgrad"),
        (torch.optim.RMSprop, "momentum"),
    ],
)
def test_an_optimizers_mutated_flag_wins(optimizer, flag):
    model = after_the_exploit({"make_optimizer": optimizer}, {"make_optimizer": partial(optimizer, **{flag: True})})
    assert model.trainer.optimizers[0].param_groups[0][flag] is True


def test_a_mutated_rate_that_is_a_tensor_wins():
    donor, taker = ({"make_optimizer": partial(torch.optim.Adam, lr=torch.tensor(each))} for each in (0.25, 0.5))
    assert after_the_exploit(donor, taker).rates[-1] == 0.5


class WithBuffers(Regression):
    def __init__(self, value, length=3):
        super().__init__()
        self.criterion = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, value]))
        self.register_buffer("lowered", torch.tensor(value))
        self.register_buffer("assigned", torch.tensor(value))
        self.register_buffer("alike", torch.tensor(8.0))
        self.register_buffer("schedule", torch.linspace(0, value, 3))
        self.register_buffer("steps", torch.arange(length))
        self.register_buffer("projection", torch.randn(4))
        self.register_buffer("average", torch.full((2,), value))

    def on_train_epoch_end(self):
        self.lowered /= 2
        self.alike /= 2
        self.assigned = self.assigned / 2
        self.average += 1


def fit_with_buffers(seed, *arguments, ranks=1):
    pl.seed_everything(seed)
    model = build(pl, WithBuffers, *arguments, seed=seed)
    trainer = trainer_for(pl, ranks, split=True, callbacks=[TuneReportCallback(on="train_epoch_end")], max_epochs=3)
    trainer.fit(model, loader(16, 8))
    return {name: each.tolist() for name, each in model.named_buffers()}


@pytest.mark.parametrize(("seed", "ranks"), [(0, 1), (0, 2), (1, 1)])
def test_buffers_that_follow_from_the_config_stay_and_the_others_go_with_the_weights(seed, ranks, caplog):
    donors = fit_with_buffers(0, 16.0)
    _, _, checkpoint = attempt(partial(fit_with_buffers, 0, 16.0), None, pauses=True)
    taker = partial(fit_with_buffers, seed, 64.0, 5, ranks=ranks)
    _, _, later = attempt(taker, checkpoint, pauses=True, trial_id="another")
    for start in (checkpoint, later):
        assert attempt(taker, start, pauses=False, trial_id="another")[1] == donors | {
            "criterion.pos_weight": [1, 64],
            "lowered": 16,
            "assigned": 16,
            "steps": [0, 1, 2, 3, 4],
            "schedule": [0, 32, 64] if seed == 0 else donors["schedule"],
        }
    assert ("The buffer `schedule` differs" in caplog.text) == (seed == 1)


class ByHand(Scheduled):
    def on_train_start(self):
        group = self.optimizers().param_groups[0]
        self.base = group["lr"]
        group.setdefault("initial_lr", group["lr"])

    def on_train_epoch_start(self):
        group = self.optimizers().param_groups[0]
        group["lr"] = (self.base + group["initial_lr"]) / 2 ** (self.current_epoch + 2)


def test_a_schedule_in_the_hooks_has_the_new_rate_as_its_base():
    donor, taker = ({"mixin": ByHand, "make_optimizer": partial(torch.optim.SGD, lr=each)} for each in (0.01, 0.04))
    assert after_the_exploit(donor, taker).rates[-6::2] == pytest.approx([0.01, 0.005, 0.0025])


class FineTuned(Regression):
    def __init__(self, value):
        super().__init__()
        self.value, self.backbone = value, torch.nn.Linear(4, 4).double()

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), self.value, weight_decay=self.value)


def test_an_added_group_follows_the_first_and_the_patience_is_the_trials_own():
    def program(value):
        stopping = EarlyStopping("train_loss", patience=round(1000 * value))
        callbacks = [TuneReportCallback(on="train_epoch_end"), BackboneFinetuning(0, verbose=False), stopping]
        trainer = trainer_for(pl, 1, split=True, callbacks=callbacks, max_epochs=2)
        trainer.fit(build(pl, FineTuned, value), loader(16, 8))
        return [group["weight_decay"] for group in trainer.optimizers[0].param_groups], stopping.patience

    _, _, checkpoint = attempt(partial(program, 0.01), None, pauses=True)
    assert attempt(partial(program, 0.05), checkpoint, pauses=False, trial_id="another")[1] == ([0.05, 0.05], 50)


class Collecting(Regression):
    def __init__(self):
        super().__init__()
        self.errors, self.rank_order = [], torchmetrics.SpearmanCorrCoef()

    def validation_step(self, batch, batch_idx):
        self.errors.append(self.loss(batch))
        self.rank_order.update(self(batch[0])[:, 0], batch[1][:, 0])
        self.log("rank order", self.rank_order)

    def on_validation_epoch_end(self):
        self.log("error", torch.stack(self.errors).mean())
        self.errors = []


class Hooked(Regression):
    def on_train_start(self):
        self.net[0].register_forward_hook(lambda layer, given, output: output / 2)


class WithALateTeacher(Regression):
    teacher = None

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        return super().loss(batch) + (self(batch[0]) - (self.teacher or self)(batch[0])).square().mean()


class WithMoreAndMoreData(Regression):
    rows = 8

    def train_dataloader(self):
        return loader(self.rows, 8)

    def on_train_epoch_end(self):
        self.rows += 8


class WithARateFromItsState(Regression):
    epochs = 0

    def on_train_epoch_start(self):
        self.epochs += 1

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda _: 1 / (1 + self.epochs))]


@pytest.mark.parametrize("mixin", [WithARateFromItsState, Collecting, Hooked, WithALateTeacher, WithMoreAndMoreData])
def test_with_the_same_config_a_trial_goes_on_as_its_donor_would(mixin):
    def program():
        callbacks, data = (
            [TuneReportCallback(on="train_epoch_end")],
            None if mixin is WithMoreAndMoreData else loader(16, 8),
        )
        trainer = trainer_for(pl, 1, split=True, callbacks=callbacks, max_epochs=4, reload_dataloaders_every_n_epochs=1)
        trainer.fit(model := build(pl, mixin), data, loader(8, 4))
        return model

    expected, unbroken, _ = attempt(program, None, pauses=False)
    checkpoint = None
    for _ in range(2):
        _, _, checkpoint = attempt(program, checkpoint, pauses=True)
    results, model, _ = attempt(program, checkpoint, pauses=False, trial_id="another")
    assert results == [pytest.approx(each) for each in expected[2:]]
    assert_same_weights(model, unbroken)
