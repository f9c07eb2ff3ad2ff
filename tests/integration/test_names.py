"""A program for one device stays one, whatever its variables are called."""

import functools

import numpy as np
import pytest
import torch

from tests.models import Regression, loader
from tests.one_device import assert_one_answer, fitting

pytestmark = pytest.mark.usefixtures("cluster")


class Rooted(Regression):
    """Its loss is no mean, so plain DDP would train it to other weights."""

    def loss(self, batch):
        return self.errors(batch).square().mean().sqrt()

    def errors(self, batch):
        return self(batch[0]) - batch[1]

    def on_train_batch_end(self, *_):
        assert self.global_rank < self.trainer.world_size


class WithALayer(Rooted):
    def __init__(self):
        super().__init__()
        self.reduce = torch.nn.Linear(1, 1).double()

    def errors(self, batch):
        return self.reduce(self(batch[0])) - batch[1]


class WithFunctools(Rooted):
    def errors(self, batch):
        return functools.reduce(torch.sub, [self(batch[0]), batch[1]])


class WithNumpyAndAKey(Rooted):
    def errors(self, batch):
        return super().errors(batch) * {"reduce": np.add.reduce([1.0, 2.0])}["reduce"]


class WithDistances(Rooted):
    def errors(self, batch):
        dist = torch.cdist(self(batch[0]), batch[1])
        return torch.cat([dist.gather(1, dist.argsort(1)[:, at : at + 1]) for at in range(2)])


class WithATable(Rooted):
    def __init__(self):
        super().__init__()
        self.register_buffer("dist", torch.arange(23.0))

    def errors(self, batch):
        return super().errors(batch) * self.dist.gather(0, batch[2])[:, None]


@pytest.mark.parametrize("model", [WithALayer, WithFunctools, WithNumpyAndAKey, WithDistances, WithATable])
def test_the_names_of_collectives_do_not_make_it_a_program_for_ddp(model):
    assert_one_answer(fitting(model, lambda: loader(23, 8), lambda: loader(18, 4)))
