"""Programs that use Lightning's own means of saving, stopping and scheduling end as unbroken ones do."""

import copy
import random
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from lightning_tune_dp import TuneReportCallback
from tests.integration.test_resumed_state import (
    Data,
    NotesItsSteps,
    assert_ends_alike,
    assert_resumes,
    fit,
    paused_and_unbroken,
)
from tests.models import Regression, build, loader, rows, trainer_for

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


class Worsening(Regression):
    def on_validation_epoch_end(self):
        self.log("score", abs(self.current_epoch - 1.0))


def test_the_best_checkpoint_stays_the_best_when_the_logger_takes_a_new_folder():
    def program(ranks):
        callbacks = [TuneReportCallback(), NotesItsSteps(), ModelCheckpoint(monitor="score")]
        options = {"logger": CSVLogger("logs"), "enable_checkpointing": True, "max_epochs": 4}
        trainer = trainer_for(pl, ranks, callbacks=callbacks, **options)
        trainer.fit(model := build(pl, Worsening), datamodule=Data())
        trainer.test(model, loader(4, 4), ckpt_path="best", verbose=False)
        return model

    assert_resumes(program, [1])


class Averaged(Regression):
    """Its average is kept up through tensors that share the weights' memory."""

    def on_train_start(self):
        self.average = [copy.deepcopy(self.net).requires_grad_(False)]
        self.pairs = list(zip(self.average[0].state_dict().values(), self.net.state_dict().values(), strict=True))

    def on_train_batch_end(self, *args):
        for average, live in self.pairs:
            average.lerp_(live, 0.5)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self.average[0](batch[0]) - batch[1]).square().mean())


class SavesItsAverage(Averaged):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = self.average[0].state_dict(prefix="net.")


class LoadsItsAverage(Averaged):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.average[0].state_dict(prefix="net.")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = checkpoint["average"]


class LeavesOutALayer(Regression):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.0.weight"]


class HasItsOwnStateDict(Regression):
    def state_dict(self):
        return {name: each.half() for name, each in super().state_dict().items() if "0" not in name}


class GrowsABuffer(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1, dtype=torch.float64))

    def on_train_batch_end(self, *args):
        self.seen.resize_(len(self.seen) + 1)[-1] = self.global_step

    def forward(self, x):
        return self.net(x) + self.seen.mean() / 10


class DecaysLessAndLess(Regression):
    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] = 0.5

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["weight_decay"] /= 2


@pytest.mark.parametrize(
    ("mixin", "ranks"),
    [
        (Averaged, 1),
        (SavesItsAverage, 2),
        (LoadsItsAverage, 1),
        (LeavesOutALayer, 1),
        (HasItsOwnStateDict, 1),
        (GrowsABuffer, 2),
        (DecaysLessAndLess, 1),
    ],
)
def test_weights_and_settings_go_on_as_they_were(mixin, ranks):
    assert_resumes(partial(fit, mixin, max_epochs=2), [ranks])


class Saving(Data):
    def state_dict(self):
        return {"batch_size": self.batch_size}

    def load_state_dict(self, state):
        self.batch_size = state["batch_size"]


class ChangesItsDataOnce(Regression):
    def on_train_batch_end(self, *args):
        if self.global_step == 1:
            self.trainer.datamodule.batch_size = 4  # which no loader sees, since none is asked for again


def test_a_data_modules_state_is_loaded_only_after_its_loaders_are_made():
    assert_resumes(partial(fit, ChangesItsDataOnce, data=Saving, max_epochs=2), [1])


def counting():
    steps = 0

    def warm_up(trainer, *args):
        nonlocal steps
        steps += 1
        trainer.optimizers[0].param_groups[0]["lr"] = steps / 100

    return [LambdaCallback(on_train_batch_start=warm_up)]


def test_the_variables_of_a_lambda_callback():
    assert_resumes(partial(fit, Regression, callbacks=counting, max_epochs=2), [2])


class ActsAtItsEpochsEnd(Regression):
    def on_train_epoch_end(self):
        self.net[0].bias.data /= 2


class Stops(ActsAtItsEpochsEnd):
    def on_validation_end(self):
        self.trainer.should_stop = self.global_step == 6


@pytest.mark.parametrize(("mixin", "options"), [(ActsAtItsEpochsEnd, {"max_steps": 6}), (Stops, {})])
def test_an_epoch_that_is_cut_short_has_its_end(mixin, options):
    assert_resumes(partial(fit, mixin, **options), [1])


def test_a_trainer_that_fits_twice():
    def program(ranks):
        pl.seed_everything(0, verbose=False)
        trainer = trainer_for(pl, ranks, callbacks=[TuneReportCallback(), NotesItsSteps()], max_epochs=2)
        trainer.fit(model := build(pl), datamodule=Data())
        trainer.fit_loop.max_epochs = 4
        trainer.fit(model, datamodule=Data())
        return model

    assert_ends_alike(*paused_and_unbroken(program, [1]))


class ChangesItsSchedule(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            config = self.trainer.lr_scheduler_configs[0]
            config.scheduler, config.interval = lr_scheduler.CosineAnnealingLR(self.trainer.optimizers[0], 8), "step"


def test_a_scheduler_that_a_hook_replaces():
    assert_ends_alike(*paused_and_unbroken(partial(fit, ChangesItsSchedule, val_check_interval=1.0), [1]))


class FindsAgain(LearningRateFinder):
    def on_fit_start(self, *args):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


@pytest.mark.parametrize("finder", [LearningRateFinder, FindsAgain])
def test_a_callback_that_finds_the_learning_rate(finder):
    program = partial(
        fit, Regression, callbacks=lambda: [finder(num_training_steps=14)], val_check_interval=1.0, max_epochs=4
    )
    assert_ends_alike(*paused_and_unbroken(program, [1]))


class Balanced:
    """Takes three rows from each of two classes, and shuffles a class when it has run out."""

    def __init__(self):
        self.rows = {label: np.arange(label, 20, 2) for label in range(2)}
        self.used = dict.fromkeys(self.rows, 0)

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(len(self)):
            batch = []
            for label, own in self.rows.items():
                batch += own[self.used[label] : self.used[label] + 3].tolist()
                self.used[label] += 3
                if self.used[label] + 3 > len(own):
                    np.random.shuffle(own)
                    self.used[label] = 0
            yield batch


class Eager(Balanced):
    def __iter__(self):
        return iter(list(super().__iter__()))


class Carrying(IterableDataset):
    """What its buffer holds at the end of a pass is for the next."""

    def __init__(self):
        self.waiting = []

    def __iter__(self):
        self.waiting = waiting = list(self.waiting)
        for row in rows(29):
            self.waiting.append(row)
            if len(waiting) > 5:
                yield waiting.pop(random.randrange(5))


def data_with(make_loader):
    return type("Data", (Data,), {"train_dataloader": lambda self: make_loader()})


class AsksForItsLength(Regression):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize(
    ("mixin", "make_loader", "ranks"),
    [
        (Regression, lambda: DataLoader(rows(20), batch_sampler=Balanced()), 2),
        (Regression, lambda: DataLoader(rows(20), batch_sampler=Eager()), 1),
        (AsksForItsLength, lambda: DataLoader(rows(20), batch_sampler=Balanced()), 1),
        (Regression, lambda: DataLoader(Carrying(), 6), 1),
    ],
    ids=["sampler", "eager sampler", "asked for early", "stream"],
)
def test_a_sampler_or_stream_with_a_state_is_read_again_from_where_its_pass_began(mixin, make_loader, ranks):
    assert_resumes(partial(fit, mixin, data=data_with(make_loader), max_epochs=2), [ranks])


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


class Playing(Regression):
    """Its data are made with the weights that the epoch begins with, as in PPO."""

    def play(self):
        x, y, number = rows(24).tensors
        yield from zip(x, y + self(x).detach(), number, strict=True)


class Replaying(Regression):
    """Its data are drawn from what its steps have collected, as in DQN."""

    def __init__(self):
        super().__init__()
        self.memory = list(rows(8))

    def on_train_batch_end(self, *args):
        self.memory.append(rows(1, seed=self.global_step)[0])

    @property
    def play(self):
        return partial(lambda memory: (random.choice(memory) for _ in range(24)), self.memory)


class Played(Data):
    def train_dataloader(self):
        return DataLoader(Stream(self.trainer.lightning_module.play), 6)


@pytest.mark.parametrize("mixin", [Playing, Replaying])
def test_a_stream_that_follows_the_training_starts_over_only_from_mid_epoch(mixin):
    program = partial(fit, mixin, data=Played)
    assert_ends_alike(*paused_and_unbroken(partial(program, max_epochs=2), [1]))
    assert_resumes(partial(program, val_check_interval=1.0), [1])
