"""Evaluation steps that draw random numbers draw those of one device, and leave its generators where it would."""

import os
import random
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_tune_dp import TuneFSDPStrategy
from tests.models import Regression, build, loader, rows
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces, needs_sharding, run
from tests.searches import note, notes
from tests.ways import dense_layers_counted

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
FORMS = pytest.mark.parametrize(("ranks", "size"), [(2, None), (3, 2), (1, 2), (2, "auto")])


class Sampling(Regression):
    """As a VAE does, in every stage."""

    def forward(self, x):
        output = self.net(x)
        return output + 0.1 * (torch.randn_like(output) + np.random.randn() + random.random())


def drawing_in(*positions):
    class Model(Regression):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            note("steps", os.getpid())
            self.log("val_loss", self.loss(batch) + (torch.rand(()) if batch_idx in positions else 0))

    return Model


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(rows(23))


def shuffled():
    return loader(24, 8, shuffle=True)


HELD_OUT = {
    "indexed": lambda: loader(23, 4),
    "shuffled": lambda: loader(23, 4, shuffle=True),
    "several": lambda: [loader(3, 4), loader(23, 4), loader(9, 4)],
    "a stream": lambda: DataLoader(Streamed(), batch_size=4),
}


@FORMS
def test_a_fit_whose_steps_all_sample(ranks, size):
    program = fitting(Sampling, shuffled, HELD_OUT["indexed"])
    assert_one_answer(program, ranks, strategy=in_pieces(size))


@pytest.mark.parametrize("data", HELD_OUT)
@pytest.mark.parametrize("positions", [(0,), (1,), (4,), range(9)], ids=str)
def test_the_next_shuffle_is_that_of_one_device(positions, data):
    assert_one_answer(fitting(drawing_in(*positions), shuffled, HELD_OUT[data], num_sanity_val_steps=0))


class Wide(Sampling):
    """Its calls are worth dividing at a batch of 64."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Linear(1024, 1)).double()


class Picturing(Wide):
    def validation_step(self, batch, batch_idx):
        if self.trainer.is_global_zero and batch_idx in (10, 20):
            (self.net if batch_idx == 10 else torch.randn_like)(batch[0])  # as for a picture
        self.log("val_loss", self.net(batch[0] + torch.randn_like(batch[0])).square().mean())


@pytest.mark.parametrize("mixin", [Wide, Picturing])
def test_the_calls_of_layers_are_divided_in_steps_that_sample(mixin):
    program = evaluating("validate", mixin, lambda: loader(2560, 64))
    with dense_layers_counted() as whole:
        expected, _ = run(program, None)
    with dense_layers_counted() as own:
        actual, _ = run(program, 2)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
    assert sum(own) < 0.75 * sum(whole)


@pytest.mark.parametrize("size", [None, 2])
def test_a_draw_on_rank_0_alone_leaves_the_epochs_score_right(size):
    class Model(Sampling):
        def on_validation_batch_start(self, batch, batch_idx):
            if self.trainer.is_global_zero:
                torch.rand(3)

        def on_validation_epoch_start(self):
            self.losses = []

        def validation_step(self, batch, batch_idx):
            self.losses.append(self.loss(batch))

        def on_validation_epoch_end(self):
            self.log("val_loss", torch.stack(self.losses).mean())

    assert_one_answer(evaluating("validate", Model, HELD_OUT["indexed"]), strategy=in_pieces(size))


def test_steps_stay_divided_if_only_the_first_draws():
    run(evaluating("validate", drawing_in(0), lambda: loader(80, 4)), 2)
    assert notes("steps").count(os.getpid()) < 15


@FORMS
def test_noise_that_a_hook_has_seeded(ranks, size):
    class Model(Sampling):
        def on_test_start(self):
            pl.seed_everything(3)

    assert_one_answer(evaluating("test", Model, HELD_OUT["indexed"]), ranks, strategy=in_pieces(size))


def test_a_step_that_puts_the_generator_back():
    class Model(Sampling):
        def forward(self, x):
            with torch.random.fork_rng([]):
                return self.net(x) + torch.randn(len(x), 1).to(x) + torch.initial_seed()

    assert_one_answer(evaluating("predict", Model, HELD_OUT["indexed"]))


@needs_sharding
def test_a_sharded_model():
    assert_one_answer(evaluating("predict", Sampling, lambda: loader(19, 4)), strategy=TuneFSDPStrategy)


class WithDropout(Wide):
    def forward(self, x):
        return nn.functional.dropout(self.net(x).expand(-1, 9))


def test_predictions_with_dropout():
    assert_one_answer(evaluating("predict", WithDropout, lambda: loader(200, 64)), 3)


def test_predictions_with_dropout_in_pieces_differ_from_call_to_call():
    def program(make_trainer):
        model, trainer = build(pl, WithDropout), make_trainer()
        return [trainer.predict(model, loader(16, 8, generator=torch.Generator())) for _ in range(2)]

    first, second = run(program, 2, in_pieces(4))[0]
    assert not torch.equal(torch.cat(first), torch.cat(second))
    torch.testing.assert_close([first, second], run(program, 1, in_pieces(4))[0])


class ByBatch(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        note("writers", os.getpid())  # one that knows of no processes would get a single rank
        note("written", list(zip(indices, prediction[:, 0].tolist(), strict=True)))


class ByRank(pl.callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        print("rank", trainer.global_rank)
        for prediction, batch in zip(predictions, indices[0], strict=True):
            note("written", list(zip(batch, prediction[:, 0].tolist(), strict=True)))


def test_a_writer_that_counts_gets_each_prediction_once():
    class Counting(ByBatch):
        def setup(self, *_, **__):
            self.count = 0

        def write_on_batch_end(self, *args):
            self.count += 1
            note("writers", os.getpid())
            note("written", self.count)

    def program(make_trainer):
        Path("written").unlink(missing_ok=True)
        make_trainer(callbacks=[Counting("batch")]).predict(build(pl), loader(23, 4))
        return notes("written")

    assert assert_one_answer(program, warns=["`Counting.count`"]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("writer", [lambda: ByBatch("batch"), lambda: ByRank("epoch")], ids=["by batch", "by rank"])
@pytest.mark.parametrize(("mixin", "returns"), [(Sampling, True), (Regression, True), (Regression, False)])
def test_a_writer_gets_each_prediction_once(writer, mixin, returns):
    def program(make_trainer):
        Path("written").unlink(missing_ok=True)
        trainer = make_trainer(callbacks=[writer()])
        return trainer.predict(build(pl, mixin), loader(23, 4), return_predictions=returns), sorted(notes("written"))

    assert len(assert_one_answer(program)[1]) == 6
