"""Programs that use Lightning's own means of saving, stopping and scheduling end as unbroken ones do."""

import copy
import itertools
import math
import random
import shutil
import uuid
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger, Logger
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_tune_dp import TuneReportCallback
from tests.integration.test_resumed_state import (
    Data,
    NotesItsSteps,
    assert_ends_alike,
    assert_resumes,
    fit,
    paused_and_unbroken,
)
from tests.integration.test_snapshots import attempt, resumed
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


def test_the_best_checkpoint_in_a_folder_that_the_trial_clears_first():
    def program(ranks):
        shutil.rmtree("saved", ignore_errors=True)
        Path("saved/plots").mkdir(parents=True)
        report = TuneReportCallback(on=["validation_end", "test_end"])
        callbacks = [report, NotesItsSteps(), ModelCheckpoint("saved", monitor="score")]
        trainer = trainer_for(pl, ranks, callbacks=callbacks, enable_checkpointing=True, max_epochs=4)
        trainer.fit(model := build(pl, Worsening), datamodule=Data())
        trainer.test(model, loader(4, 4), ckpt_path="best", verbose=False)
        return model

    assert_ends_alike(*paused_and_unbroken(program, [1]))


def test_folds_whose_best_checkpoints_have_one_name():
    def program(ranks):
        for rate in (0.05, 0.1):
            saver = ModelCheckpoint("saved", "best", monitor="score", enable_version_counter=False)
            callbacks = [TuneReportCallback(), NotesItsSteps(), saver]
            trainer = trainer_for(pl, ranks, callbacks=callbacks, enable_checkpointing=True, max_epochs=4)
            trainer.fit(model := build(pl, Worsening, lr=rate), datamodule=Data())
            trainer.test(model, loader(4, 4), ckpt_path="best", verbose=False)
        return model

    assert_ends_alike(*paused_and_unbroken(program, [1]))


class BestAtFirst(Regression):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            torch.save(self.state_dict(), "best.pt")


@pytest.mark.parametrize("saves_first", [False, True])
def test_a_hooks_best_weights_that_the_function_may_save_over(saves_first):
    def program(ranks):
        model = build(pl, BestAtFirst)
        if saves_first:
            torch.save(model.state_dict(), "best.pt")
        trainer = trainer_for(pl, ranks, callbacks=[TuneReportCallback(), NotesItsSteps()], max_epochs=4)
        trainer.fit(model, datamodule=Data())
        model.load_state_dict(torch.load("best.pt"))
        return model

    paused, unbroken = paused_and_unbroken(program, [1])
    assert_ends_alike(paused, unbroken)
    assert (paused.steps == unbroken.steps) != saves_first


def test_folds_that_save_their_best_weights_in_one_file():
    class Model(Regression):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                with open("best.pt", "wb") as file:
                    torch.save(self.state_dict(), file)

    def program(ranks):
        for rate in (0.05, 0.1):
            trainer = trainer_for(pl, ranks, callbacks=[TuneReportCallback(), NotesItsSteps()], max_epochs=3)
            trainer.fit(model := build(pl, Model, lr=rate), datamodule=Data())
            model.load_state_dict(torch.load("best.pt"))
        return model

    assert_ends_alike(*paused_and_unbroken(program, [1]))


class LoggingEarly(Regression):
    def __init__(self):
        super().__init__()
        self.largest = torchmetrics.MaxMetric()

    def on_train_epoch_start(self):
        self.log("epoch's start", self.current_epoch + 2.0, reduce_fx="sum")

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 0:
            self.largest.update(loss.detach())
            self.log_dict({"first": loss, "largest": self.largest}, on_step=False, on_epoch=True)
        self.log("loss", loss)
        return loss


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_epochs_values_that_are_logged_only_before_the_break(ranks):
    def program(ranks):
        trainer = trainer_for(pl, ranks, split=True, callbacks=[TuneReportCallback(on="train_batch_end")], max_epochs=2)
        trainer.fit(build(pl, LoggingEarly), loader(24, 8))
        return {name: float(value) for name, value in trainer.callback_metrics.items()}

    assert resumed(program, [ranks])[1] == pytest.approx(attempt(partial(program, 1), None, pauses=False)[1])


def test_the_file_that_a_pause_leaves_through_on_exception_checkpoint_is_not_resumed_from():
    def program(ranks):
        callbacks = [TuneReportCallback(), NotesItsSteps(), OnExceptionCheckpoint("on exception")]
        trainer = trainer_for(pl, ranks, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(model := build(pl), datamodule=Data())
        shutil.rmtree("on exception", ignore_errors=True)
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


class SavesNoOptimizer(Regression):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["optimizer_states"], checkpoint["lr_schedulers"]


class SetsUpWithItsOptimizer(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.teacher, self.groups = copy.deepcopy(self.net), optimizer.param_groups
        self.anchor, self.is_fresh = self.net[0].weight.detach().clone(), True
        return optimizer

    def on_load_checkpoint(self, checkpoint):
        self.is_fresh = False

    def on_train_batch_end(self, *args):
        self.groups[0]["lr"] *= 0.9

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.is_fresh * (self.net[0].weight - self.anchor).square().sum()


class PrunedAtFirst(Regression):
    def on_train_start(self):
        prune.l1_unstructured(self.net[0], "weight", 0.25)

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            prune.remove(self.net[0], "weight")


class AfterAWarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.later = lr_scheduler.ExponentialLR(optimizer, 0.7)
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]

    def step(self):
        self.later.step() if self.last_epoch >= 2 else super().step()


class WrapsAScheduler(Regression):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": AfterAWarmUp(optimizer), "interval": "step"}]


class ValidatesMoreOften(Regression):
    def on_train_epoch_end(self):
        self.trainer.val_check_batch = 1


@pytest.mark.parametrize(
    ("mixin", "ranks"),
    [
        (SavesNoOptimizer, 1),
        (SetsUpWithItsOptimizer, 1),
        (PrunedAtFirst, 1),
        (WrapsAScheduler, 1),
        (ValidatesMoreOften, 1),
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


class WithAnUnseededSplit(Data):
    def setup(self, stage):
        self.indices = random.sample(range(1000), 24)

    def train_dataloader(self):
        return DataLoader(Subset(rows(1000), self.indices), 6)

    def state_dict(self):
        return {"indices": self.indices}

    def load_state_dict(self, state):
        self.indices = state["indices"]


class WithAnId(Regression):
    def setup(self, stage):
        self.run = uuid.uuid4().hex

    def on_save_checkpoint(self, checkpoint):
        checkpoint["run"] = self.run

    def on_load_checkpoint(self, checkpoint):
        self.run = checkpoint["run"]

    def on_validation_epoch_end(self):
        self.log("run", float(int(self.run[:5], 16)))


class WithItsRows(Regression):
    def on_validation_epoch_end(self):
        self.log("run", float(sum(self.trainer.train_dataloader.dataset.indices)))


@pytest.mark.parametrize(("mixin", "is_seeded"), [(WithItsRows, False), (WithAnId, True)])
def test_the_users_hooks_bring_back_what_differs_from_start_to_start(mixin, is_seeded):
    def program(ranks):
        pl.seed_everything(0, verbose=False) if is_seeded else random.seed()
        trainer = trainer_for(pl, ranks, callbacks=[TuneReportCallback()], num_sanity_val_steps=0)
        trainer.fit(build(pl, mixin), datamodule=WithAnUnseededSplit())

    first, *later = (each["run"] for each in resumed(program, [1])[0])
    assert later == [first, first]


class SavingItsLoader(Data):
    def setup(self, stage):
        self.loader = StatefulDataLoader(rows(24), 6, shuffle=True)

    def train_dataloader(self):
        return self.loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def test_a_data_module_that_saves_its_loaders_state():
    assert_resumes(partial(fit, Regression, data=SavingItsLoader, max_epochs=2), [1])


class Mined(Data):
    def train_dataloader(self):
        x, y, _ = (data := rows(40)).tensors
        model = self.trainer.lightning_module
        errors = (model(x.to(model.device)).cpu() - y).abs()[:, 0]
        return DataLoader(Subset(data, errors.topk(24).indices.tolist()), 6)


class ByTheProgress(Data):
    def train_dataloader(self):
        seed = self.trainer.global_step + int(100 * self.trainer.callback_metrics.get("val_loss", 0))
        return DataLoader(rows(24, seed), 6)


def test_loaders_that_are_made_from_the_state_of_the_training():
    program, reloads = partial(fit, Regression, max_epochs=2), {"reload_dataloaders_every_n_epochs": 1}
    assert_resumes(partial(program, data=Mined), [1])
    assert_resumes(partial(program, data=ByTheProgress, **reloads), [1])
    assert_resumes(partial(program, data=Mined, val_check_interval=1.0, max_epochs=3, **reloads), [1])
    assert_ends_alike(*paused_and_unbroken(partial(program, data=Mined, **reloads), [1]))


def test_reloaded_loaders_beside_a_schedule_of_accumulation():
    def program(ranks):
        callbacks = [TuneReportCallback(), NotesItsSteps(), GradientAccumulationScheduler({1: 2})]
        trainer = trainer_for(pl, ranks, callbacks=callbacks, max_epochs=4, reload_dataloaders_every_n_epochs=1)
        trainer.fit(model := build(pl, Regression), datamodule=ByTheProgress())
        return model

    assert_resumes(program, [1])


class History(Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.losses = []

    def log_metrics(self, metrics, step=None):
        self.losses.extend(value for name, value in metrics.items() if name == "val_loss")

    def log_hyperparams(self, params):
        pass


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_history_in_a_logger_of_the_users(ranks):
    def program(ranks):
        trainer = trainer_for(pl, ranks, callbacks=[TuneReportCallback(), NotesItsSteps()], logger=History())
        trainer.fit(model := build(pl, Regression), datamodule=Data())
        with torch.no_grad():
            model.net[0].bias += sum(trainer.logger.losses)
        return model

    assert_resumes(program, [ranks])


class KeepsItsBest(Regression):
    def __init__(self):
        super().__init__()
        self.best, self.average = math.inf, [self.net[0].weight.detach().clone()]

    def on_validation_epoch_end(self):
        self.best = min(self.best, 1.0 if self.global_step == 2 else 5.0)
        self.average[0].fill_(self.best)


def test_from_another_trial_come_an_average_and_what_a_sanity_check_has_touched():
    def program(seed):
        trainer = trainer_for(pl, 1, callbacks=[TuneReportCallback()], val_check_interval=2, max_steps=3)
        trainer.fit(model := build(pl, KeepsItsBest, seed=seed), datamodule=Data())
        return model

    _, _, checkpoint = attempt(partial(program, 0), None, pauses=True)
    _, model, _ = attempt(partial(program, 1), checkpoint, pauses=False, trial_id="another")
    assert (model.best, model.average[0].unique().tolist()) == (1, [1])


def test_weight_averaging_does_not_start_over():
    def averaging():
        return [StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)]

    assert_resumes(partial(fit, Regression, callbacks=averaging), [1])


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


class Buckets:
    def __len__(self):
        return 6

    def __iter__(self):
        for start in (0, 12):
            yield from (torch.randperm(12) + start).view(3, 4).tolist()


def forever():
    while True:
        yield from loader(18, 6, shuffle=True)


class Holding:
    def __init__(self):
        self.batches = forever()

    def __len__(self):
        return 4

    def __iter__(self):
        return itertools.islice(self.batches, 4)


class Restarting(Holding):
    def __iter__(self):
        self.batches = forever()
        return super().__iter__()


class Scaled(Dataset):
    scale = 1

    def __len__(self):
        return 24

    def __getitem__(self, index):
        x, y, number = rows(24)[index]
        return self.scale * x, y, number


class ScalesItsData(Regression):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.scale /= 2  # the first epoch's workers have started already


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
        (Regression, lambda: DataLoader(rows(24), batch_sampler=Buckets()), 1),
        (Regression, Restarting, 1),
        (ScalesItsData, lambda: DataLoader(Scaled(), 6, num_workers=1), 1),
    ],
    ids=["sampler", "eager sampler", "asked for early", "stream", "buckets", "new iterator", "workers"],
)
def test_a_sampler_or_stream_with_a_state_is_read_again_from_where_its_pass_began(mixin, make_loader, ranks):
    assert_resumes(partial(fit, mixin, data=data_with(make_loader), max_epochs=2), [ranks])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_generator_as_the_loader_goes_on_within_its_first_pass(ranks):
    assert_resumes(partial(fit, Regression, data=data_with(forever), max_steps=8), [ranks])


@pytest.mark.parametrize("make_loader", [forever, Holding])
def test_an_iterator_that_outlasts_a_pass_starts_over(make_loader):
    program = partial(fit, Regression, data=data_with(make_loader), limit_train_batches=4, max_epochs=2)
    assert_ends_alike(*paused_and_unbroken(program, [1]))


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


class Playing(Regression):
    """Its data are made with the weights that the epoch begins with, as in PPO."""

    def play(self):
        x, y, number = rows(24).tensors
        yield from zip(x, y + self(x.to(self.device)).detach().cpu(), number, strict=True)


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


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            (master,) = self.state[weight].setdefault("masters", [weight.detach().float()])
            weight.data.copy_(master.sub_(1e-3 * weight.grad.float()))


class InBfloat16(Regression):
    def configure_optimizers(self):
        return WithMasterWeights(self.parameters())


class WithAVersion(WithMasterWeights):
    def state_dict(self):
        return super().state_dict() | {"version": 2}


class SavedInFloat32(Regression):
    def configure_optimizers(self):
        return WithAVersion(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: each.float() for key, each in checkpoint["state_dict"].items()}


class Nesting(WithMasterWeights):
    def state_dict(self):
        return {"inner": super().state_dict(), "version": 2}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


class SavedInANest(Regression):
    def configure_optimizers(self):
        return Nesting(self.parameters())


@pytest.mark.parametrize("mixin", [InBfloat16, SavedInFloat32, SavedInANest])
def test_an_optimizers_state_is_not_rounded_to_the_dtype_of_the_weights(mixin):
    assert_resumes(partial(fit, mixin, precision="bf16-true"), [1])


A_SCRIPT_WITH_A_LAMBDA = """
shift = 0.0
class Shifted(Regression):
    def on_train_epoch_start(self):
        global shift
        shift += 0.5
        if self.global_step == 0:
            self.net.register_forward_hook(lambda layer, inputs, output: output + shift)
"""


def test_a_lambda_that_the_fit_has_made_reads_its_scripts_variables():
    def program(ranks):
        exec(A_SCRIPT_WITH_A_LAMBDA, script := {"__name__": "a script", "Regression": Regression})
        return fit(script["Shifted"], ranks)

    assert_resumes(program, [1])


class FollowingFlatWeights(Regression):
    """Each layer's weights lie in one memory, as cuDNN keeps those of an RNN."""

    def setup(self, stage):
        self.target = copy.deepcopy(self.net).requires_grad_(False)
        for net in (self.net, self.target):
            vector_to_parameters(parameters_to_vector(net.parameters()).detach(), net.parameters())

    def loss(self, batch):
        return super().loss(batch) + (self.target(batch[0]) * self(batch[0])).mean()

    def on_train_epoch_end(self):
        for old, new in zip(self.target.parameters(), self.net.parameters(), strict=True):
            old.data = new.data


def test_weights_that_come_to_share_stretches_of_one_memory():
    assert_resumes(partial(fit, FollowingFlatWeights), [1])
