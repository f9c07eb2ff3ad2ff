"""A fit that moves to other ranks again and again ends as one that never does.

The borrower is played by `Script`, on the caller's warm ranks. test_growth.py has the real one.
"""

import os
import random
import threading
from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace

import lightning.pytorch as PL
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback
from lightning_tune_dp._lightning.resize import running_fit
from lightning_tune_dp._lightning.strategies import growing
from lightning_tune_dp._ranks import local_ray
from lightning_tune_dp._ranks.process.layout import Device, first_devices
from lightning_tune_dp._tune.growth.borrower import CannotGrowError
from tests.integration import test_snapshots as snapshots
from tests.marks import slow_after
from tests.models import (
    SHARE_A_CARD,
    Regression,
    assert_same_weights,
    build,
    from_every_rank,
    loader,
    rows,
    trainer_for,
)
from tests.one_device import assert_warns, warnings_said

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
STRENGTH, CONFIG, CRITERION = 1.0, {"train": {}}, None


def devices_for(ranks):
    return (Device(0),) * ranks if SHARE_A_CARD else first_devices(ranks, gpu=False)


class Script:
    is_measuring = False

    def __init__(self, counts, every, changes):
        self.counts, self.every, self.changes, self.steps = cycle(counts), every, changes, 0
        self.sizes, self.failures, self.refusals = [], [], []

    def wants_a_change(self, fit, seconds):
        self.steps += 1
        if self.steps % self.every or self.failures or self.refusals or len(self.sizes) == self.changes:
            return False
        try:
            fit.check()
        except CannotGrowError as error:
            self.refusals.append(str(error))
        return not self.refusals

    def next_layout(self):
        return local_ray.layout_for(devices_for(next(self.counts)))

    def give_up(self, error):
        self.failures.append(error)
        return local_ray.layout_for(devices_for(1))

    def has_changed(self, fit):
        self.sizes.append(torch.distributed.get_world_size())

    def close(self):
        pass


@contextmanager
def moving(counts=(2, 1, 3), every=2):
    """With one count it moves once, so that no later move can mend what the first has lost."""
    script = Script(counts, every, 1 if len(counts) == 1 else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(growing, "borrower_for", lambda trainer, _: script if trainer.state.fn == "fit" else None)
        yield script


def check(make_model, *data, pl=PL, pieces=None, every=2, counts=(2, 1, 3), keep=(), callbacks=list, **options):
    """The reports, the weights, the attributes in `keep` and the next random number are those of one rank."""

    def program():
        pl.seed_everything(0, verbose=False)
        strategy = TuneDDPStrategy(split_batches=True, micro_batch_size=pieces)
        all_callbacks = [TuneReportCallback(on=["validation_end", "train_epoch_end"]), *callbacks()]
        trainer = trainer_for(pl, 1, strategy=strategy, callbacks=all_callbacks, **{"max_epochs": 2} | options)
        trainer.fit(model := make_model(), *(each() for each in data))
        assert trainer.state.finished
        assert (trainer.world_size, trainer.num_devices) == (1, 1)
        return model, [getattr(model, name) for name in keep], (trainer.global_step, torch.rand(()).item())

    expected_reports, (unmoved, expected, ending), _ = snapshots.attempt(program, None, pauses=False)
    with moving(counts, every) as script, warnings_said() as said:
        reports, (model, kept, own_ending), _ = snapshots.attempt(program, None, pauses=False)
    assert (script.failures, script.refusals, said) == ([], [], [])
    assert set(script.sizes) == set(counts)
    assert_same_weights(model, unmoved)
    torch.testing.assert_close(reports, expected_reports, rtol=0, atol=1e-6)
    assert own_ending == ending
    for one, other in zip(kept, expected, strict=True):
        if not (isinstance(one, list) and one and isinstance(one[0], str)):
            torch.testing.assert_close(one, other, rtol=0, atol=1e-9)
        else:
            assert one == other


@pytest.mark.parametrize("data", ["shuffled", "generator", "numpy", "in place", "workers", "subset", "two"])
def test_the_order_of_the_data(data):
    reloads = {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 3} if data == "subset" else {}
    check(lambda: build(PL, snapshots.Model, data, 0.0), every=3, counts=(2, 1), val_check_interval=4, **reloads)


def test_a_rank_that_stays_keeps_what_was_set_in_a_module_before_the_fit(monkeypatch):
    class Model(Regression):
        def on_train_end(self):
            self.strengths = from_every_rank(strength())

    monkeypatch.setitem(globals(), "STRENGTH", 5.0)
    with moving(counts=(3,)):
        trainer_for(PL, 2, split=True, max_epochs=2).fit(model := build(PL, Model), loader(24, 6))
    assert model.strengths == [5.0] * 3


def strength():
    """A class that goes by value would bring a copy of the variable."""
    return STRENGTH


class Noisy(snapshots.Model):
    def __init__(self, data):
        super().__init__(data, 0.3)
        self.net.insert(2, nn.BatchNorm1d(8).double())

    def on_train_batch_start(self, batch, batch_idx):
        self.net[-1].bias.data += 0.01 * random.random() * torch.rand(())


@pytest.mark.parametrize(("data", "every"), slow_after(1, [("augmented", 1), ("workers", 3)]))
def test_noise_and_batch_norm_in_pieces_inside_an_accumulation(pl, data, every):
    check(lambda: build(pl, Noisy, data), pl=pl, pieces=2, every=every, accumulate_grad_batches=2)


class Lookahead(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05, momentum=0.9)
        self.taken = 0

    def step(self, closure):
        self.taken += 1
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"] if self.taken % 3 == 0 else ():
            parameter.data *= 0.9
        return loss


class Habits(Regression):
    """Keeps state wherever a program does, and none of it in a checkpoint."""

    def __init__(self):
        global STRENGTH
        super().__init__()
        STRENGTH, self.calls, self.seen, self.predictions = 1.0, [], [], []

    def setup(self, stage):
        self.calls.append("setup")
        self.weights = torch.ones(26)

    def train_dataloader(self):
        self.calls.append("train_dataloader")
        self.sampler = WeightedRandomSampler(self.weights, 26)
        return DataLoader(rows(26), 6, sampler=self.sampler)

    def on_fit_start(self):
        self.calls.append("on_fit_start")
        self.net[0].weight.register_hook(lambda gradient: 0.5 * gradient)

    def on_train_start(self):
        self.calls.append("on_train_start")

    def on_train_epoch_start(self):
        global STRENGTH
        STRENGTH, self.temperature = STRENGTH * 0.7, 1 + self.current_epoch
        self.calls.append("on_train_epoch_start")
        self.log("temperature", float(self.temperature), reduce_fx="sum")

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * STRENGTH / self.temperature
        self.seen.append(batch[2])
        self.log("by steps", loss, on_step=False, on_epoch=True, batch_size=1)
        self.log("by samples", loss, on_step=True, on_epoch=True)
        self.log("rows", float(len(batch[2])), reduce_fx="sum", on_step=False, on_epoch=True)
        if batch_idx == 0:
            self.log("only at first", loss, on_step=False, on_epoch=True)
        return loss

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.sampler.weights[self.global_step % 26] += 5

    def on_train_epoch_end(self):
        self.calls.append("on_train_epoch_end")
        self.predictions.append(torch.cat(self.seen))
        self.seen.clear()

    def on_train_end(self):
        self.calls.append("on_train_end")

    def on_fit_end(self):
        self.calls.append("on_fit_end")

    def teardown(self, stage):
        self.calls.append("teardown")

    def val_dataloader(self):
        return loader(7, 3)

    def configure_optimizers(self):
        self.calls.append("configure_optimizers")
        optimizer = Lookahead(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8), "interval": "step"}]


def test_no_hook_runs_twice_and_what_the_hooks_have_set_moves_along(pl):
    options = {"enable_progress_bar": True, "enable_checkpointing": True, "profiler": "simple", "log_every_n_steps": 1}
    options |= {"logger": pl.loggers.CSVLogger("."), "val_check_interval": 2, "max_epochs": 3}
    check(lambda: build(pl, Habits), pl=pl, counts=(2, 1), keep=["calls", "predictions"], **options)


class Aliases(Regression):
    """It changes things under one name, and reads them under another."""

    def setup(self, stage):
        CONFIG["train"]["scale"], self.config = 1.0, CONFIG["train"]
        x, y, numbers = rows(30).tensors
        self.targets = y.numpy().copy()
        self.data = TensorDataset(x[:24], torch.from_numpy(self.targets[:24]), numbers[:24])
        self.first = self.targets[::-1, 0][-3:]
        self.mask = self.net[0].weight.register_hook(torch.zeros_like)
        self.net[1].register_forward_hook(lambda layer, given, made: 0.8 * made)

    def train_dataloader(self):
        return DataLoader(self.data, 6)

    def on_train_epoch_start(self):
        global CRITERION
        CRITERION = [nn.SmoothL1Loss(beta=0.3), nn.functional.l1_loss][self.current_epoch // 2]
        self.net[1].register_forward_hook(lambda layer, given, made: made + 0.1)

    def training_step(self, batch, batch_idx):
        self.log("last gradient", 0.0 if (last := self.net[0].bias.grad) is None else last.norm(), on_epoch=True)
        return CRITERION(self(batch[0]), batch[1] + np.sum(self.first)) * self.config["scale"]

    def on_train_epoch_end(self):
        CONFIG["train"]["scale"] *= 0.5
        self.targets *= 0.5
        self.mask.remove()


def test_what_had_two_names_is_still_one_thing():
    plugins = [PL.plugins.AsyncCheckpointIO()]
    check(lambda: build(PL, Aliases), every=2, counts=(2,), max_epochs=3, limit_val_batches=0, plugins=plugins)


class WithLateDropout(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(2, torch.nn.Dropout(0.0))

    def on_train_epoch_start(self):
        self.net[2].p = 0.3 * (self.current_epoch > 0)


class LookingAtTheStudy(Regression):
    def on_train_epoch_end(self):
        self.trials = getattr(self, "trial", None) and self.trial.study.trials


def under_auto(mixin, monkeypatch):
    this = SimpleNamespace(reservation=SimpleNamespace(is_automatic=True), obstacle_to_growth="")
    monkeypatch.setattr(running_fit, "trial", SimpleNamespace(current=lambda: this))
    trainer_for(PL, 1, split=True).fit(model := build(PL, mixin), loader(24, 4))
    return model


def test_dropout_that_begins_after_a_search_has_let_the_fit_grow_draws_as_on_one_device(monkeypatch):
    with moving(counts=(2,)) as script:
        model = under_auto(WithLateDropout, monkeypatch)
    assert script.sizes == [2]
    assert_same_weights(model, under_auto(WithLateDropout, monkeypatch))


def test_a_search_does_not_let_a_fit_grow_whose_hook_uses_the_study(monkeypatch):
    with moving(counts=(2,)) as script:
        under_auto(LookingAtTheStudy, monkeypatch)
    assert "`LookingAtTheStudy.on_train_epoch_end` seems to use `trial.study`" in script.refusals[0]


class SummingAtTheStart(Regression):
    def on_train_epoch_start(self):
        self.log("at the start", 2.0, reduce_fx="sum")


def test_a_sum_that_was_logged_before_a_rank_joined():
    check(lambda: build(PL, SummingAtTheStart), lambda: loader(24, 4), lambda: loader(6, 3), counts=(2,))


class Manual(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_start(self):
        self.optimizer = self.optimizers()

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) * (1 + self.global_step))
        if batch_idx % 3 == 2:
            self.optimizer.step()
            self.optimizers().zero_grad()


def test_manual_optimization_keeps_its_gradients_and_its_optimizer():
    check(lambda: build(PL, Manual), lambda: loader(24, 4, shuffle=True), lambda: loader(6, 3))


def test_lightnings_own_callbacks_go_on():
    def callbacks():
        return [
            PL.callbacks.LearningRateFinder(num_training_steps=12),
            PL.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None),
            # Lightning 2.4 leaves out the first validation after the finder, on one device too.
            PL.callbacks.EarlyStopping(
                "val_loss", min_delta=10, patience=2, strict=not PL.__version__.startswith("2.4.")
            ),
        ]

    check(
        lambda: build(PL), lambda: loader(16, 4, shuffle=True), lambda: loader(6, 3), callbacks=callbacks, max_epochs=5
    )


def test_a_checkpoint_from_after_a_change_resumes():
    def program(ranks):
        PL.seed_everything(0, verbose=False)
        strategy, callbacks = TuneDDPStrategy(micro_batch_size=2), [TuneReportCallback()]
        trainer = trainer_for(PL, 1, strategy=strategy, callbacks=callbacks, val_check_interval=4, max_epochs=2)
        trainer.fit(model := build(PL, snapshots.Model, "augmented", 0.3))
        return model

    expected, unbroken, _ = snapshots.attempt(lambda: program(1), None, pauses=False)
    with moving((2, 1, 2), 2) as script:
        actual, model = snapshots.resumed(program, [1])
    assert 2 in script.sizes
    assert_same_weights(model, unbroken)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


class Homebound(Regression):
    def __setstate__(self, state):
        os._exit(1)


def test_a_rank_that_dies_as_it_takes_over_costs_nothing():
    def program():
        trainer = trainer_for(PL, 1, split=True)
        trainer.fit(model := build(PL, Homebound), loader(24, 4, shuffle=True))
        return model.state_dict(), trainer.callback_metrics["train_loss_epoch"]

    with moving([2], every=15) as script:
        actual = program()
    assert ["rank 1" in str(error) for error in script.failures] == [True]
    torch.testing.assert_close(actual, program(), rtol=0, atol=1e-9)


class Locked(Regression):
    def setup(self, stage):
        self.lock = threading.Lock()


class Correlating(Regression):
    def __init__(self):
        super().__init__()
        self.pearson = torchmetrics.PearsonCorrCoef()

    def training_step(self, batch, batch_idx):
        self.pearson.update(self(batch[0]).flatten().float(), batch[1].flatten().float())
        return self.loss(batch)


def test_a_metric_of_running_moments_moves_with_the_fit():
    trainer_for(PL, None, max_epochs=2).fit(expected := build(PL, Correlating), loader(24, 6))
    with moving() as script:
        trainer_for(PL, 1, split=True, max_epochs=2).fit(model := build(PL, Correlating), loader(24, 6))
    assert {1, 2} <= set(script.sizes)
    assert model.pearson.compute().item() == pytest.approx(expected.pearson.compute().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("mixin", "data", "options", "reason"),
    [
        (Locked, "shuffled", {}, "`model.lock` (lock) cannot be pickled"),
        (Regression, "stream", {}, "could not take up its training loader"),
        (Regression, "stateful", {}, "could not take up its training loader"),
        (Regression, "shuffled", {"use_distributed_sampler": False}, "would add to the batch"),
    ],
)
def test_what_cannot_move_stays_and_says_why(mixin, data, options, reason):
    with moving() as script:
        trainer_for(PL, 1, split=True, max_epochs=1, **options).fit(build(PL, mixin), snapshots.DATA[data](0))
    assert script.sizes == []
    assert_warns(script.refusals, reason)


class Levelled(Dataset):
    def __init__(self):
        self.rows, self.settings = rows(12), {"level": 0}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        x, *rest = self.rows[index]
        return x + self.settings["level"], *rest


class Levelling(Regression):
    def on_train_epoch_end(self):
        for each in (self.trainer.train_dataloader, self.trainer.val_dataloaders):
            getattr(each.dataset, "settings", {})["level"] = self.current_epoch + 1


@pytest.mark.slow
def test_new_workers_would_see_what_the_old_ones_do_not():
    def data(**options):
        return DataLoader(Levelled(), 3, num_workers=1, **options)

    check(lambda: build(PL, Levelling), data, data, every=5, counts=(2,))
    for loaders in [data(persistent_workers=True), loader(3, 3)], [loader(12, 3), data(persistent_workers=True)]:
        with moving(every=5) as script:
            trainer_for(PL, 1, split=True, max_epochs=2).fit(build(PL, Levelling), *loaders)
        assert_warns(script.refusals, "`dataset.settings['level']` has changed since the loader's workers started")
    with moving([2], every=4) as script, warnings_said() as said:  # it changes between the look and the move
        trainer_for(PL, 1, split=True, max_epochs=2).fit(
            build(PL, Levelling), data(persistent_workers=True), loader(3, 3)
        )
    assert_warns(said, "so the result differs from a fixed run's")
