"""A fit that is broken off after every report ends as an unbroken one does.

Tune is played by `resumed`, on the caller's warm ranks. test_resume.py has the real one.
"""

import copy
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from pyarrow import fs
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback
from lightning_tune_dp._tune import reservation, trial
from tests.marks import slow_after
from tests.models import Regression, Witness, assert_same_weights, build, loader, rows, trainer_for
from tests.one_device import needs_sharding, warnings_said
from tests.stored import search as stored_search

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


class Paused(BaseException):
    pass


@dataclass
class PlayedTrial(trial.Trial):
    results: list = field(default_factory=list)


def attempt(program, checkpoint, *, pauses, trial_id="trial"):
    """Returns the results, and the last checkpoint if the attempt has ended in a pause."""
    this = PlayedTrial(trial_id, reservation.Reservation((), False, 1.0, False), checkpoint)

    def report(result, checkpoint=None):
        this.results.append({name: value for name, value in result.items() if not name.startswith("ranks/")})
        if pauses:
            shutil.rmtree(folder := Path("paused").resolve(), ignore_errors=True)
            folder.mkdir()
            fs.copy_files(checkpoint.path, str(folder), source_filesystem=checkpoint.filesystem, use_threads=False)
            raise Paused(tune.Checkpoint(str(folder)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "of_tune", lambda: this)
        patch.setattr(tune, "report", report)
        try:
            return this.results, program(), None
        except Paused as paused:
            return this.results, None, paused.args[0]


def resumed(program, counts):
    results, checkpoint = [], None
    for number in range(40):
        new, model, checkpoint = attempt(lambda: program(counts[number % len(counts)]), checkpoint, pauses=True)  # noqa: B023
        results += new
        if checkpoint is None:
            return results, model
    raise AssertionError("it makes no progress")


class NumpyOrder:
    def __len__(self):
        return 24

    def __iter__(self):
        return iter(np.random.permutation(24).tolist())


class ShufflesInPlace:
    def __init__(self):
        self.order, self.passes = list(range(24)), 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


class Buffered(IterableDataset):
    def __iter__(self):
        data, buffer = rows(24), []
        for row in range(24):
            buffer.append(row)
            if len(buffer) > 6:
                yield data[buffer.pop(int(torch.randint(7, ())))]
        yield from map(data.__getitem__, buffer)


class Augmented(Dataset):
    def __init__(self):
        self.data, self.generator = rows(24), np.random.default_rng(0)
        self.of_python, self.legacy = random.Random(0), np.random.RandomState(0)
        self.twister = np.random.Generator(np.random.MT19937(0))

    def __len__(self):
        return 24

    def __getitem__(self, index):
        x, y, row = self.data[index]
        generators = (self.generator, self.of_python, self.legacy, self.twister, random)
        return x + 0.1 * sum(each.random() for each in generators), y, row


DATA = {
    "shuffled": lambda epoch: loader(24, 4, shuffle=True),
    "generator": lambda epoch: loader(24, 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "numpy": lambda epoch: loader(24, 4, sampler=NumpyOrder()),
    "in place": lambda epoch: loader(24, 4, sampler=ShufflesInPlace()),
    "workers": lambda epoch: loader(24, 4, shuffle=True, num_workers=1, persistent_workers=True),
    "stateful": lambda epoch: StatefulDataLoader(rows(24), 4, shuffle=True),
    "stream": lambda epoch: DataLoader(Buffered(), 4),
    "subset": lambda epoch: DataLoader(Subset(rows(40), random.sample(range(30 + epoch), 24)), 4, shuffle=True),
    "two": lambda epoch: {"long": loader(24, 4, shuffle=True), "short": loader(8, 4, shuffle=True)},
    "augmented": lambda epoch: DataLoader(Augmented(), 4, shuffle=True),
}


class Model(Regression):
    def __init__(self, data, dropout):
        super().__init__()
        self.data, self.dropout = data, nn.Dropout(dropout)
        self.error, self.best = torchmetrics.MeanAbsoluteError().set_dtype(torch.float64), torchmetrics.MinMetric()

    def forward(self, x):
        return self.net(self.dropout(x))

    def train_dataloader(self):
        return DATA[self.data](self.current_epoch)

    def val_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True} if self.data == "workers" else {}
        return loader(6, 3, **workers)

    def training_step(self, batch, batch_idx):
        if isinstance(batch, dict):
            return self.loss(batch["long"]) + self.loss(batch["short"])
        self.error.update(self(batch[0]), batch[1])
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.log("largest", batch[1].max(), reduce_fx="max", on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.best.update(-self.trainer.callback_metrics.get("largest", 1) * (random.random() + 1))
        self.log("best", self.best.compute())

    def on_train_end(self):
        """As weight averaging does. It draws, too, as a later fold would."""
        self.net[0].bias.data += torch.rand(())

    def configure_optimizers(self):
        assert self.data != "subset" or self.trainer.estimated_stepping_batches  # that asks for the loader early
        return super().configure_optimizers()


def check(
    data, counts, *, dropout=0.0, on="validation_end", strategy=TuneDDPStrategy, pieces=None, schedule=None, **options
):
    def program(ranks):
        pl.seed_everything(0, verbose=False)
        ours = strategy(split_batches=True, micro_batch_size=pieces)
        callbacks = [TuneReportCallback(on=on), *([GradientAccumulationScheduler(schedule)] if schedule else [])]
        trainer = trainer_for(pl, ranks, strategy=ours, callbacks=callbacks, **options)
        trainer.fit(model := build(pl, Model, data, dropout))
        return model

    expected, unbroken, _ = attempt(lambda: program(counts[0]), None, pauses=False)
    actual, model = resumed(program, counts)
    assert_same_weights(model, unbroken)
    assert len(expected) > 2
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("data", slow_after(2, [name for name in DATA if name not in ("augmented", "two")]))
def test_the_order_of_the_data_on_changing_counts(data):
    reloads = {"reload_dataloaders_every_n_epochs": 2} if data == "subset" else {}
    check(data, [2, 1], val_check_interval=3, max_epochs=3 if reloads else 2, **reloads)


def test_loaders_that_are_reloaded_in_each_epoch():
    check("subset", [2], reload_dataloaders_every_n_epochs=1)


@pytest.mark.parametrize("strategy", [TuneDDPStrategy, pytest.param(TuneFSDPStrategy, marks=needs_sharding)])
def test_inside_an_accumulation(strategy):
    check("shuffled", [2, 2, 1], strategy=strategy, val_check_interval=2, accumulate_grad_batches=3, max_epochs=1)


def test_noise_on_the_same_count_after_each_step():
    check("augmented", [2], dropout=0.3, on="train_batch_end", max_epochs=2, limit_train_batches=3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loader_that_starts_over_in_mid_epoch_and_a_schedule_of_accumulation(ranks):
    check("two", [ranks], dropout=0.3, val_check_interval=3, max_epochs=2, schedule={1: 2})


def test_noise_in_pieces_on_any_count():
    check("augmented", [2, 1], dropout=0.3, pieces=2, val_check_interval=3, max_epochs=2, accumulate_grad_batches=2)


class Staged(Regression):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3)).double()

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net.parameters(), lr=self.lr)


class StagedByHand(Staged):
    def setup(self, stage):
        self.backbone.requires_grad_(False).eval()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.requires_grad_(True).train()
            self.net[0].requires_grad_(False)

    def configure_optimizers(self):
        return Regression.configure_optimizers(self)


class SwitchedAhead(StagedByHand):
    """Before the first epoch, in ways that a resumed fit does not repeat."""

    def on_train_start(self):
        if self.global_step == 0:
            self.net[2].bias.requires_grad_(False)

    def on_validation_model_train(self):
        self.train()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.accumulate_grad_batches = 2


def staged(kind, callbacks=list, strategy=TuneDDPStrategy, **options):
    def program(ranks):
        all_callbacks = [TuneReportCallback(), *callbacks()]
        trainer = trainer_for(pl, ranks, strategy=strategy(split_batches=True), callbacks=all_callbacks, **options)
        trainer.fit(model := build(pl, kind), loader(16, 8), loader(4, 4))
        return model

    return program


def averaging():
    class Subclass(StochasticWeightAveraging):
        """The base's attributes are not the user's."""

    return [Subclass(0.01, swa_epoch_start=2, annealing_epochs=2)]


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(staged(StagedByHand, val_check_interval=1), id="by hand"),
        pytest.param(staged(StagedByHand, strategy=TuneFSDPStrategy), id="sharded", marks=needs_sharding),
        pytest.param(staged(Staged, lambda: [BackboneFinetuning(1, train_bn=False)], max_epochs=4), id="callback"),
        pytest.param(staged(SwitchedAhead, val_check_interval=1, num_sanity_val_steps=1), id="ahead"),
        pytest.param(staged(Staged, averaging, max_epochs=4, val_check_interval=1), id="averaged in mid-epoch"),
        pytest.param(staged(Staged, averaging, max_epochs=4), id="averaged"),
    ],
)
@pytest.mark.slow
def test_what_hooks_have_switched_stays_so(program):
    _, unbroken, _ = attempt(lambda: program(2), None, pauses=False)
    with warnings_said() as said:
        assert_same_weights(resumed(program, [2])[1], unbroken)
    assert not [each for each in said if "unbroken" in each]


def test_another_trials_checkpoint_leaves_frozen_what_the_new_config_freezes():
    class Donor(Staged):
        def on_train_epoch_start(self):
            if self.current_epoch == 0:
                self.net[0].requires_grad_(False)

    class Mutated(Donor):
        def setup(self, stage):
            self.backbone.requires_grad_(False)

    _, _, checkpoint = attempt(lambda: staged(Donor)(1), None, pauses=True)
    _, model, _ = attempt(lambda: staged(Mutated)(1), checkpoint, pauses=False, trial_id="another")
    trained = {name for name, each in model.named_parameters() if each.requires_grad}
    assert trained == {"net.2.weight", "net.2.bias"}


class Annealed(Staged):
    def __init__(self):
        super().__init__()
        self.temperature, self.saved, self.constant, self.outputs = 1.0, 0, np.ones((3, 3)), []
        self.shadows = {name: torch.zeros(600, 2, dtype=torch.bfloat16) for name in "abcdefghij"}
        self.teachers, self.criterion = [copy.deepcopy(self.net[2])], nn.functional.mse_loss
        self.backbone.append(nn.LazyBatchNorm1d(dtype=torch.float64))

    def on_validation_batch_end(self, *args):
        self.outputs.append(1)

    def on_validation_end(self):
        self.outputs.clear()

    def on_train_epoch_end(self):
        self.temperature, self.saved = self.temperature / 2, self.saved + 1
        self.shadows["j"] += 1
        self.teachers[0].bias.data += 1
        self.backbone[2].p, self.net[1], self.criterion = 0, nn.ReLU(), nn.functional.l1_loss

    def on_save_checkpoint(self, checkpoint):
        checkpoint["saved"] = self.saved

    def on_load_checkpoint(self, checkpoint):
        self.saved = checkpoint["saved"]


def test_layers_functions_and_copies_that_hooks_have_changed_are_resumed():
    program = staged(Annealed, max_epochs=3)
    _, unbroken, _ = attempt(lambda: program(2), None, pauses=False)
    _, model = resumed(program, [2])
    assert_same_weights(model, unbroken)
    assert_same_weights(model.teachers[0], unbroken.teachers[0])
    assert (model.temperature, model.saved, model.shadows["j"][0, 0]) == (0.125, 3, 3)
    assert (model.backbone[2].p, type(model.net[1]), model.criterion) == (0, nn.ReLU, nn.functional.l1_loss)


def test_an_asynchronous_writer_has_written_when_tune_looks():
    check("shuffled", [1], plugins=[AsyncCheckpointIO(TorchCheckpointIO())])


def test_a_later_format_is_refused():
    def program():
        trainer_for(pl, 1, callbacks=[TuneReportCallback()]).fit(build(pl), loader(8, 4), loader(4, 2))

    _, _, checkpoint = attempt(program, None, pauses=True)
    assert torch.load("paused/checkpoint", weights_only=True)[trial.KEY]["format"] == 3
    checkpoint.set_metadata({trial.KEY: checkpoint.get_metadata()[trial.KEY] | {"format": 4}})
    with pytest.raises(ValueError, match=r"has format 4, .* up to 3\. .*upgrade"):
        attempt(program, checkpoint, pauses=True)


@pytest.mark.parametrize("case", stored_search.OPTIONS)
def test_checkpoints_of_format_1_resume(case):
    options, folder = stored_search.OPTIONS[case], Path(stored_search.__file__).parent / "format_1/tune" / case

    def program(ranks):
        trainer = trainer_for(pl, ranks, split=True, callbacks=[TuneReportCallback()], **options)
        trainer.fit(model := build(pl, Witness), loader(29, 7), loader(11, 3))
        return model

    _, model, _ = attempt(lambda: program(2), tune.Checkpoint(str(folder)), pauses=False)
    assert_same_weights(model, program(None))
    assert len(model.steps) == {"end": 10, "middle": 8}[case]
