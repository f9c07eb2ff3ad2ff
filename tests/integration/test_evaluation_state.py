"""Validation steps that keep state give one device's values, and are divided unless they depend on each other."""

import collections
import importlib
import io
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch
from torch import nn

from tests.models import Regression, build, loader
from tests.one_device import assert_one_answer, evaluating, run
from tests.searches import note, notes

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
BATCHES = 21


class Keeping(Regression):
    """Subclasses make their state in `prepare`, change it in `keep`, and give it in `kept`."""

    def __init__(self):
        super().__init__()
        self.outputs = []
        self.prepare()

    def prepare(self):
        pass

    def validation_step(self, batch, batch_idx):
        note("steps", os.getpid())
        loss = self.loss(batch)
        self.keep(loss.item(), batch_idx)
        self.log("val_loss", loss)

    def kept(self):
        return self.outputs


def compare(mixin, ranks=2):
    """Validates twice, so that the second pass meets what the first has left. Returns our warnings."""

    def program(make_trainer):
        Path("steps").unlink(missing_ok=True)
        model, trainer = build(pl, mixin), make_trainer()
        results = [trainer.validate(model, loader(3 * BATCHES - 1, 3), verbose=False) for _ in range(2)]
        return results, list(model.kept())

    expected, _ = run(program, None)
    actual, said = run(program, ranks)
    assert expected[1]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-9)
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-6)
    return said


class ReadsTheLastEntry(Keeping):
    def keep(self, loss, batch_idx):
        self.outputs.append(loss + self.outputs[-1] / 2 if batch_idx > 3 else loss)


class AsksWhatItHasSeen(Keeping):
    def keep(self, loss, batch_idx):
        if batch_idx % 7 not in self.outputs:
            self.outputs.append(batch_idx % 7)


class AsksASet(Keeping):
    def prepare(self):
        self.seen = set()

    def keep(self, loss, batch_idx):
        if batch_idx % 7 not in self.seen:
            self.seen.add(batch_idx % 7)
            self.outputs.append(loss)


class AppendsOnItsClass(Keeping):
    def prepare(self):
        AppendsOnItsClass.losses = []

    def keep(self, loss, batch_idx):
        type(self).losses.append(loss)

    def kept(self):
        return AppendsOnItsClass.losses


class Archive:
    pass


class AppendsOnAnotherClass(Keeping):
    def prepare(self):
        Archive.losses = []

    def keep(self, loss, batch_idx):
        Archive.losses.append(loss)

    def kept(self):
        return Archive.losses


class WritesASeries(Keeping):
    def prepare(self):
        self.series = pd.Series(0.0, index=range(BATCHES))

    def keep(self, loss, batch_idx):
        self.series.iloc[batch_idx] += loss

    def kept(self):
        return self.series.tolist()


class UpdatesAParameter(Keeping):
    def prepare(self):
        self.threshold = nn.Parameter(torch.zeros(2, dtype=torch.float64))

    def keep(self, loss, batch_idx):
        self.threshold.data.mul_(0.9).add_(loss)

    def kept(self):
        return self.threshold.tolist()


class ActsOnce(Keeping):
    """Each rank would set the flag alike, and each would keep its own first batch."""

    def on_validation_start(self):
        self.done = False

    def keep(self, loss, batch_idx):
        if not self.done:
            self.outputs.append(loss)
            self.done = True


class ActsOnceLater(ActsOnce):
    def keep(self, loss, batch_idx):
        if batch_idx > 8:
            super().keep(loss, batch_idx)


class RaisesAFlagForAWhile(Keeping):
    """At the end it is as it was, on the rank that has both batches too."""

    def prepare(self):
        self.is_raised = False

    def keep(self, loss, batch_idx):
        if batch_idx in (8, 12):
            self.is_raised = batch_idx == 8
        self.outputs.append(loss + self.is_raised)


class WritesText(Keeping):
    def prepare(self):
        self.text = io.StringIO()

    def keep(self, loss, batch_idx):
        print(batch_idx, file=self.text)

    def kept(self):
        return map(int, self.text.getvalue().split())


class CountsOnATensor(Keeping):
    def prepare(self):
        self.statistics = torch.zeros(1)
        self.statistics.batches = 0

    def keep(self, loss, batch_idx):
        self.statistics.batches += 1

    def kept(self):
        return [self.statistics.batches]


@pytest.mark.parametrize(
    "mixin",
    [
        ReadsTheLastEntry,
        AsksWhatItHasSeen,
        AsksASet,
        AppendsOnItsClass,
        AppendsOnAnotherClass,
        WritesASeries,
        UpdatesAParameter,
        ActsOnce,
        ActsOnceLater,
        RaisesAFlagForAWhile,
        WritesText,
        CountsOnATensor,
    ],
)
def test_the_state_is_one_devices(mixin):
    compare(mixin)


@pytest.fixture
def other_module(tmp_path, monkeypatch):
    (tmp_path / "kept_losses.py").write_text("losses = []\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("kept_losses")
    del sys.modules["kept_losses"]


def test_a_list_in_another_module(other_module):
    class Model(Keeping):
        def prepare(self):
            other_module.losses.clear()

        def keep(self, loss, batch_idx):
            other_module.losses.append(loss)

        def kept(self):
            return other_module.losses

    compare(Model)


class AppendsToEarlierEntries(Keeping):
    def prepare(self):
        self.outputs += [-1.0, -2.0]

    def keep(self, loss, batch_idx):
        self.outputs.append(loss)


class ReadsItsOwnEntry(Keeping):
    def keep(self, loss, batch_idx):
        self.outputs.append(loss)
        self.outputs.append(2 * self.outputs[-1])


class KeepsTheLatest(Keeping):
    def prepare(self):
        self.outputs = collections.deque([-1.0], maxlen=5)

    def keep(self, loss, batch_idx):
        self.outputs.append(loss)


class OverwritesAKey(Keeping):
    def prepare(self):
        self.latest = {-1: 0.0}

    def keep(self, loss, batch_idx):
        self.latest[-1] = self.latest[batch_idx % 3] = loss

    def kept(self):
        return self.latest.items()


class WritesBeforeItReads(Keeping):
    def forward(self, x):
        self.centre = x.mean(0)
        return self.net(x - self.centre) + self.centre.sum()

    def keep(self, loss, batch_idx):
        pass

    def kept(self):
        return self.centre.tolist()


class CachesOnFirstUse(Keeping):
    def prepare(self):
        self.positions = None

    def forward(self, x):
        if self.positions is None:
            self.positions = torch.arange(x.shape[1]).cos()
        return self.net(x + self.positions)

    def keep(self, loss, batch_idx):
        self.outputs.append(loss)

    def kept(self):
        return [*self.outputs, *self.positions.tolist()]


@pytest.mark.parametrize(
    "mixin",
    [AppendsToEarlierEntries, ReadsItsOwnEntry, KeepsTheLatest, OverwritesAKey, WritesBeforeItReads, CachesOnFirstUse],
)
def test_steps_that_do_not_depend_on_each_other_stay_divided(mixin):
    assert compare(mixin) == []
    assert notes("steps").count(os.getpid()) <= 2 * (BATCHES // 2 + 4)  # the first batches may run everywhere


SCRIPT = """
class Model(Regression):
    def validation_step(self, batch, batch_idx):
        self.net.train(False)
        self.log("val_loss", self.loss(batch))

def train(trainer):
    return trainer.val_dataloaders.batch_size
"""


def test_a_scripts_function_that_is_named_like_an_attribute_is_not_taken_for_the_steps():
    exec(SCRIPT, script := {"__name__": "__main__", "Regression": Regression})
    assert_one_answer(evaluating("validate", script["Model"], lambda: loader(12, 4)))
