"""What a fit has changed on the user's objects is there again after a pause."""

import copy
import itertools
import os
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import PearsonCorrCoef

from lightning_tune_dp import TuneReportCallback
from tests.integration.test_hidden_differences import Cursor
from tests.integration.test_snapshots import attempt, resumed
from tests.models import Regression, assert_same_weights, build, loader, trainer_for
from tests.searches import note, notes

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
penalty = 0.0


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.batch_size, self.difficulty = 6, 1.0

    def train_dataloader(self):
        return loader(24, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return loader(6, 3)


class NotesItsSteps(pl.Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.is_global_zero:
            note("steps", trainer.global_step)


def fit(mixin, ranks, callbacks=list, arguments=(), data=Data, **options):
    """By default it reports in the middle and at the end of each of 3 epochs."""
    global penalty
    penalty = 0.0  # as in a new process
    pl.seed_everything(0, verbose=False)
    everything = [TuneReportCallback(), NotesItsSteps(), *callbacks()]
    options = {"val_check_interval": 2, "num_sanity_val_steps": 0} | options
    trainer = trainer_for(pl, ranks, split=True, callbacks=everything, **options)
    trainer.fit(model := build(pl, mixin, *arguments), datamodule=data())
    return model


@dataclass
class Run:
    results: list
    model: pl.LightningModule
    steps: list
    """The number of each step that was trained, in any attempt."""


def take_steps():
    steps = notes("steps")
    os.remove("steps")
    return steps


def paused_and_unbroken(program, counts=(2,)):
    results, model, _ = attempt(lambda: program(counts[0]), None, pauses=False)
    unbroken = Run(results, model, take_steps())
    assert len(results) > 2
    return Run(*resumed(program, counts), take_steps()), unbroken


def assert_ends_alike(paused, unbroken):
    torch.testing.assert_close(paused.results, unbroken.results, rtol=0, atol=1e-6)
    assert_same_weights(paused.model, unbroken.model)


def assert_resumes(program, counts=(2,)):
    paused, unbroken = paused_and_unbroken(program, counts)
    assert_ends_alike(paused, unbroken)
    assert paused.steps == unbroken.steps  # it has not started over


class Warming(pl.Callback):
    def __init__(self):
        self.warmth = 0.0

    def on_train_batch_end(self, *args):
        self.warmth += 0.125


class Scheduled(Regression):
    """Each of its values is changed by the fit, moves the weights, and is reported."""

    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"margin": 0.5})
        self.temperature, self.dropout = 2.0, nn.Dropout(0.5)
        self.config = OmegaConf.create({"loss": {"scale": 1.0}})

    def values(self):
        return {
            "temperature": self.temperature,
            "dropout": self.dropout.p,
            "hparams": self.hparams.margin,
            "OmegaConf": self.config.loss.scale,
            "global": penalty,
            "data module": self.trainer.datamodule.difficulty,
            "callback": next(each.warmth for each in self.trainer.callbacks if isinstance(each, Warming)),
        }

    def forward(self, x):
        return self.net(self.dropout(x)) + sum(self.values().values()) / 10

    def on_train_epoch_start(self):
        global penalty
        penalty += 0.25
        self.dropout.p -= 0.125
        self.config.loss.scale *= 1.5

    def on_train_epoch_end(self):
        self.temperature /= 2
        self.hparams.margin += 1
        self.trainer.datamodule.difficulty *= 2

    def on_validation_epoch_end(self):
        self.log_dict(self.values())


scheduled = partial(fit, Scheduled, callbacks=lambda: [Warming()])


@cache
def scheduled_runs():
    return paused_and_unbroken(scheduled)


@pytest.mark.parametrize(
    "name", ["temperature", "dropout", "hparams", "OmegaConf", "global", "data module", "callback"]
)
def test_a_value_that_the_fit_changes_goes_on(name):
    paused, unbroken = ([result[name] for result in each.results] for each in scheduled_runs())
    assert len(set(unbroken)) > 2
    assert paused == unbroken


def test_those_values_are_back_on_every_rank_and_no_step_is_repeated():
    paused, unbroken = scheduled_runs()
    assert_ends_alike(paused, unbroken)
    assert paused.steps == unbroken.steps


def test_the_lightning_file_needs_nothing_of_this_package():
    _, _, checkpoint = attempt(lambda: scheduled(2, val_check_interval=1.0), None, pauses=True)
    path = Path(checkpoint.path, "checkpoint")
    content = torch.load(path, weights_only=True)
    assert b"lightning_tune_dp." not in path.read_bytes()
    assert b"lightning_tune_dp\n" not in path.read_bytes()  # as pickle spells the module of a class
    plain = trainer_for(pl, None, callbacks=[Warming()], max_epochs=2)
    plain.fit(build(pl, Scheduled), datamodule=Data(), ckpt_path=path)
    assert plain.global_step == 8
    assert content["lightning_tune_dp"]["format"] == checkpoint.get_metadata()["lightning_tune_dp"]["format"] == 3


@pytest.mark.parametrize("rewinds", [False, True], ids=["plain", "lottery ticket"])
def test_the_masks_of_model_pruning(rewinds):
    def pruning():
        options = {"parameter_names": ["weight"], "amount": 0.2, "use_lottery_ticket_hypothesis": rewinds}
        return [ModelPruning("l1_unstructured", **options)]

    assert_resumes(partial(fit, Regression, callbacks=pruning, val_check_interval=1.0 if rewinds else 2))


class Correlated(Regression):
    def __init__(self):
        super().__init__()
        self.correlation = PearsonCorrCoef().set_dtype(torch.float64)

    def training_step(self, batch, batch_idx):
        self.correlation.update(self(batch[0]).detach()[:, 0], batch[1][:, 0])
        self.log("correlation", self.correlation, on_step=False, on_epoch=True)
        return self.loss(batch)


@pytest.mark.parametrize("counts", [(2,), (2, 1, 1, 2)], ids=["two ranks", "changing counts"])
def test_a_metric_that_keeps_a_row_for_each_rank(counts):
    assert_resumes(partial(fit, Correlated, max_epochs=2), counts)


class WithACursor(Data):
    def train_dataloader(self):
        return DataLoader(Cursor(24), 6)


class ReadsItsLog(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        self.factor = float(self.trainer.logged_metrics.get("val_loss", 1))
        self.factor += self.trainer.progress_bar_metrics.get("shown", 0)

    def on_validation_epoch_end(self):
        self.log("shown", self.global_step / 10, prog_bar=True)

    def training_step(self, batch, batch_idx):
        return self.factor * self.loss(batch)


def test_a_hook_finds_what_was_logged_before_the_pause():
    assert_resumes(partial(fit, ReadsItsLog, max_epochs=2), (1,))


@pytest.mark.parametrize("ranks", [1, 2])
def test_reading_past_the_batches_that_are_done_leaves_a_datasets_state(ranks):
    assert_resumes(partial(fit, Regression, data=WithACursor, max_epochs=2), (ranks,))


class Anchored(Regression):
    def on_train_start(self):
        self.anchor = self.net[0].weight.detach().clone()

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.net[0].weight - self.anchor).square().sum()


class Distilled(Regression):
    def on_train_start(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self(batch[0]) - self.teacher(batch[0])).square().mean()


@pytest.mark.parametrize("mixin", [Anchored, Distilled])
def test_a_copy_of_the_first_weights_is_not_taken_anew(mixin):
    assert_resumes(partial(fit, mixin, max_epochs=2))


class Pretrained(Regression):
    def on_fit_start(self):
        self.net[0].load_state_dict({"weight": torch.ones(8, 4) / 4, "bias": torch.zeros(8)})


class KeepsTheGroups(Regression):
    def on_train_start(self):
        self.groups = self.trainer.optimizers[0].param_groups

    def on_train_batch_end(self, *args):
        self.groups[0]["lr"] *= 0.8


class WarmingUp(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.01 * self.steps
        return super().step(closure)


class CountsInItsOptimizer(Regression):
    def configure_optimizers(self):
        return WarmingUp(self.parameters())


@pytest.mark.parametrize("mixin", [Pretrained, KeepsTheGroups, CountsInItsOptimizer])
def test_what_is_done_to_the_weights_and_the_optimizer_beside_lightning(mixin):
    assert_resumes(partial(fit, mixin, max_epochs=2))


def halve(layer, inputs, output):
    return output / 2


class Hooked(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 3:
            self.net[0].register_forward_hook(halve)


def test_a_hook_that_is_added_in_mid_fit():
    assert_resumes(partial(fit, Hooked, max_epochs=2))


class Growing(Regression):
    def on_train_epoch_end(self):
        self.trainer.datamodule.batch_size *= 2


def test_a_batch_size_that_each_epoch_changes():
    assert_resumes(partial(fit, Growing, reload_dataloaders_every_n_epochs=1, val_check_interval=1))


class Configured(Regression):
    def __init__(self, temperature, constant):
        super().__init__()
        self.save_hyperparameters({"temperature": temperature, "margin": 1.0})
        self.temperature, self.margin, self.constant = temperature, 1.0, constant

    def on_train_epoch_start(self):
        values = {"temperature": self.temperature, "margin": self.margin, "constant": self.constant}
        note(f"values of rank {self.global_rank}", [self.current_epoch, values, dict(self.hparams)])

    def on_train_epoch_end(self):
        self.temperature, self.margin = self.temperature / 2, self.margin + 1
        self.hparams.update(temperature=self.temperature, margin=self.margin)


def test_from_another_trial_only_what_the_new_config_sets_alike_goes_on():
    program = partial(fit, Configured, 2, val_check_interval=1.0, max_epochs=2)
    _, _, checkpoint = attempt(lambda: program(arguments=(2.0, 3)), None, pauses=True)
    attempt(lambda: program(arguments=(16.0, 5)), checkpoint, pauses=False, trial_id="another")
    expected = {"temperature": 16.0, "margin": 2.0}
    for rank in range(2):
        assert notes(f"values of rank {rank}")[1:] == [[1, expected | {"constant": 5}, expected]]


class MakesItAtFirstUse(Regression):
    def __init__(self, temperature):
        super().__init__()
        self.temperature, self.scale = temperature, None

    def training_step(self, batch, batch_idx):
        self.scale = self.scale or 1 / self.temperature
        return self.loss(batch) * self.scale


def test_from_another_trial_what_is_made_at_its_first_use_is_made_from_the_new_config():
    program = partial(fit, MakesItAtFirstUse, 2, max_epochs=2)
    _, _, checkpoint = attempt(lambda: program(arguments=(2.0,)), None, pauses=True)
    _, model, _ = attempt(lambda: program(arguments=(16.0,)), checkpoint, pauses=False, trial_id="another")
    assert model.scale == 1 / 16


class Unstorable(Regression):
    def on_train_start(self):
        self.discounts = (0.8**number for number in itertools.count())

    def on_train_batch_start(self, batch, batch_idx):
        self.discount = next(self.discounts)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.discount


class UnstorableInTheStep(Unstorable):
    def on_train_batch_start(self, batch, batch_idx):
        pass

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * next(self.discounts)


class SwitchesItsOptimizer(Regression):
    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)]


class MakesItsOptimizerAnew(Regression):
    def on_train_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class AddsAGroup(Regression):
    def configure_optimizers(self):
        return torch.optim.Adam(self.net[2].parameters(), 0.05)

    def on_train_batch_end(self, *args):
        if self.global_step == 3:
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})


@pytest.mark.parametrize(
    ("mixin", "ranks"),
    [(Unstorable, 2), (UnstorableInTheStep, 1), (SwitchesItsOptimizer, 2), (MakesItsOptimizerAnew, 1), (AddsAGroup, 2)],
)
def test_a_fit_with_something_unstorable_starts_over_and_gives_each_result_once(mixin, ranks):
    assert_ends_alike(*paused_and_unbroken(partial(fit, mixin, max_epochs=2), [ranks]))


def test_from_another_trial_it_cannot_start_over_and_names_the_attribute():
    program = partial(fit, UnstorableInTheStep, 2)
    _, _, checkpoint = attempt(program, None, pauses=True)
    with pytest.raises(Exception, match=r"model\.discounts"):
        attempt(program, checkpoint, pauses=False, trial_id="another")
