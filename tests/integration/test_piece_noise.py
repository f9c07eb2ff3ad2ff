"""`micro_batch_size` as a number gives one answer on any number of ranks, with noise and BatchNorm too."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lightning_tune_dp import TuneFSDPStrategy
from tests.models import Regression, build, loader, rows
from tests.one_device import assert_one_answer, assert_warns, fitting, in_pieces, needs_sharding, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def noise():
    return torch.randn((), dtype=torch.float64) + np.random.randn() + random.random()


class Augmented(Dataset):
    def __init__(self, count):
        self.rows, self.own = rows(count), np.random.default_rng(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        assert get_worker_info() is None or get_worker_info().dataset is self
        x, y, number = self.rows[index]
        return x + 0.1 * (noise() + self.own.normal()), y, number


class Shuffling(IterableDataset):
    def __iter__(self):
        data = Augmented(37)
        return (data[index] for index in torch.randperm(37).tolist())


class Noisy(Regression):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.BatchNorm1d(8, momentum=None)
        self.net = nn.Sequential(*layers, nn.Linear(8, 1)).double()
        self.ids = []

    def training_step(self, batch, batch_idx):
        self.ids.append(batch[2])
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


class Sampling(Noisy):
    def forward(self, x):
        return super().forward(x) + 0.1 * noise()


def noisy(workers=0, mixin=Noisy):
    return fitting(
        mixin,
        lambda: DataLoader(Augmented(37), batch_size=16, shuffle=True, num_workers=workers),
        lambda: DataLoader(Augmented(23), batch_size=10, num_workers=workers),
        keep=["ids"],
        max_epochs=2,
    )


def assert_as_on_one_rank(program, ranks, strategy, on_one=None):
    expected, said_on_one = run(on_one or program, 1, in_pieces(3))
    actual, said = run(program, ranks, strategy)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    assert_warns(said + said_on_one)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (2, 1), (3, 0), (4, 0)])
def test_one_answer(ranks, workers):
    assert_as_on_one_rank(noisy(workers), ranks, in_pieces(3), on_one=noisy())


@pytest.mark.parametrize(("ranks", "workers"), [(2, 1), (3, 0)])
def test_one_answer_by_the_calls(ranks, workers):
    assert_as_on_one_rank(noisy(workers, Sampling), ranks, in_pieces(3), on_one=noisy(mixin=Sampling))


def test_one_answer_from_a_stream():
    def stream():
        return DataLoader(Shuffling(), batch_size=16)

    assert_as_on_one_rank(fitting(Noisy, stream, stream, keep=["ids"]), 2, in_pieces(3))


@needs_sharding
def test_one_answer_under_sharding():
    assert_as_on_one_rank(noisy(), 3, in_pieces(3, TuneFSDPStrategy))


def test_the_noise_does_not_disturb_the_shuffle():
    class Quiet(Noisy):
        def forward(self, x):
            return self.net[-1](self.net[0](x))

    (*_, expected), _ = run(
        fitting(Quiet, lambda: loader(37, 16, shuffle=True), held_out, keep=["ids"], max_epochs=2), None
    )
    torch.testing.assert_close(run(noisy(), 2, in_pieces(3))[0][-1], expected)


def held_out():
    return loader(23, 10)


def test_batchnorm_sees_one_piece_after_another():
    class Normed(Noisy):
        def forward(self, x):
            return self.net[-1](self.net[-2](self.net[1](self.net[0](x))))

    (_, state, *_), _ = run(fitting(Normed, lambda: loader(20, 20), max_epochs=1), 3, in_pieces(4))
    by_hand = build(pl, Normed)
    for piece in loader(20, 4):
        by_hand(piece[0])
    torch.testing.assert_close(
        {name: state[name] for name, _ in by_hand.named_buffers()}, dict(by_hand.named_buffers())
    )


class Drawing(Regression):
    def __init__(self):
        super().__init__()
        self.drawn = []

    def draw(self, batch):
        numbers = [[torch.rand(()).item(), np.random.rand(), random.random()] for _ in batch[2]]
        self.drawn.append(torch.tensor(numbers, dtype=torch.float64))
        return self.loss(batch)

    def training_step(self, batch, batch_idx):
        return self.draw(batch)

    def validation_step(self, batch, batch_idx):
        self.draw(batch)

    def predict_step(self, batch, batch_idx):
        return self.draw(batch).expand(len(batch[0]))


def test_steps_that_sample_draw_the_numbers_of_a_plain_trainer():
    def program(make_trainer):
        model, trainer = build(pl, Drawing), make_trainer(max_epochs=2)
        trainer.fit(model, loader(16, 8), loader(16, 8))
        for _ in range(2):
            trainer.predict(model, loader(16, 8, generator=torch.Generator()))  # it leaves torch's own alone
        return model.drawn

    assert len(assert_one_answer(program, strategy=in_pieces(2))) == 14
