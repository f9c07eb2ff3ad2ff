"""Evaluation steps that mention ranks, or end their loop, in a program that has only ever run on one device."""

from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from tests.models import Regression, build, loader
from tests.one_device import assert_one_answer, evaluating, fitting
from tests.ways import dense_layers_counted

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def held_out():
    return loader(23, 4)


def guarding(keep):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.losses, self.mean = [], torchmetrics.MeanMetric()

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", loss := self.loss(batch))
            if self.trainer.is_global_zero:
                keep(self, loss)

        def on_validation_epoch_end(self):
            self.log("kept", sum(self.losses) + (self.mean.compute() if self.mean.update_count else 0.0))
            self.log("read back", self.trainer.callback_metrics["kept"])

    return Model


@pytest.mark.parametrize(
    ("keep", "warns"),
    [
        (lambda model, loss: model.log("guarded", loss, rank_zero_only=True), ["`guarded` on rank 0 alone"]),
        (lambda model, loss: model.losses.append(loss), ["`model.losses` on rank 0 alone"]),
        (lambda model, loss: model.mean.update(loss), ["`model.mean` on rank 0 alone"]),
        (lambda model, loss: print(loss), []),
    ],
    ids=["a logged value", "a list", "a metric", "nothing"],
)
def test_what_rank_0_alone_keeps_covers_all_batches(keep, warns):
    assert_one_answer(fitting(guarding(keep), held_out, held_out), 3, warns=warns, tolerance=1e-6)


def test_a_hook_for_rank_0_only_keeps_all_batches():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.seen = []

        @rank_zero_only
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(batch_idx)

    assert_one_answer(evaluating("validate", Model, held_out, keep=["seen"]), warns=["`model.seen` on rank 0 alone"])


class Album(CSVLogger):
    pictures = frozenset()

    @rank_zero_only
    def log_image(self, key):
        self.pictures |= {key}


@pytest.mark.parametrize(
    ("wanted", "warns", "is_divided"), [(1, [], True), (4, [], True), (24, ["write to a logger directly"], False)]
)
def test_pictures_of_any_batch_reach_the_logger(wanted, warns, is_divided, tmp_path):
    work = []

    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            if batch_idx < wanted:
                self.logger.log_image(batch_idx)

    def program(make_trainer):
        trainer, model = make_trainer(logger=Album(tmp_path)), build(pl, Model)
        with dense_layers_counted() as made:
            trainer.validate(model, loader(96, 4))
        work.append(sum(made))
        return sorted(trainer.logger.pictures), trainer.callback_metrics["val_loss"]

    assert_one_answer(program, warns=warns, tolerance=1e-6)
    assert (work[1] < 0.75 * work[0]) == is_divided


def test_a_value_that_is_logged_for_rank_0_only_covers_all_batches():
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), rank_zero_only=True)

    assert_one_answer(evaluating("validate", Model, held_out), tolerance=1e-6)


def test_a_step_that_ends_the_loop():
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 3:
                raise StopIteration
            super().validation_step(batch, batch_idx)

    assert_one_answer(fitting(Model, held_out, held_out), warns=["StopIteration"], tolerance=1e-6)


@pytest.mark.skipif(not hasattr(pl.trainer.setup, "_parse_time_interval_seconds"), reason="Lightning is too old")
def test_validation_by_the_clock():
    def program(make_trainer):
        trainer = make_trainer(val_check_interval=timedelta(microseconds=1), max_epochs=1)
        trainer.fit(model := build(pl), held_out(), held_out())
        return model.state_dict(), torch.as_tensor(trainer.callback_metrics["val_loss"])

    assert_one_answer(program, tolerance=1e-6)
