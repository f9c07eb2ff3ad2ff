"""Rehearsals and divided calls on cards."""

from functools import partial

import pytest
from torch import nn

from tests.gpu.ranks import on_cards
from tests.integration import test_hidden_differences as hidden
from tests.integration.test_any_step import Normalized, NormalizedDice, training
from tests.integration.test_new_metrics import DATA, InTheHooks, Manual
from tests.models import loader
from tests.one_device import assert_one_answer, fitting
from tests.steps import STEPS, Classifier, dice
from tests.ways import CALLS, STEP, assert_exact

pytestmark = pytest.mark.usefixtures("two_ranks")
CASES = {
    name: STEPS[name][:2]
    for name in ("RarelyIgnored", "Masked", "Bookkeeping", "LateCentre", "Adversarial", "FixedBatchSize")
}
CASES |= {name: STEPS[name][:2] for name in ("RarelyMasked", "RarelyLeftOut")}
CASES |= {"BatchNorm": (Normalized, STEP), "BatchNorm in a call": (NormalizedDice, CALLS)}
CASES |= {
    name: (hidden.with_term(hidden.TERMS[name]), CALLS)
    for name in ("a rare class's mean", "a mask by its mean", "a scale that a branch chooses")
}


def assert_exact_on_cards(mixin, way, size=None, tolerance=1e-7, because="", **options):
    program = training(mixin, accelerator="gpu", devices=1, **options)
    assert_exact(program, way, strategy=partial(on_cards, micro_batch_size=size), because=because, tolerance=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_step(name):
    assert_exact_on_cards(*CASES[name])


@pytest.mark.parametrize("mixin", [hidden.LogsItsLossInBits, hidden.LogsUnderTheMaskOfItsLoss])
def test_a_logged_mean_whose_divisor_stays_on_the_card(mixin):
    program = hidden.training(mixin, accelerator="gpu", devices=1, max_epochs=1)
    assert_one_answer(program, tolerance=1e-6, strategy=on_cards)


@pytest.mark.parametrize("size", [None, 2], ids=["slices", "pieces"])
def test_a_batch_whose_targets_are_all_ignored(size):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch[0]), self.labels(batch).masked_fill(batch[2] // 8 == 5, -100))

    program = hidden.training(Model, accelerator="gpu", devices=1, max_epochs=1)
    assert_one_answer(program, strategy=partial(on_cards, micro_batch_size=size))


def test_divided_calls_save_work():
    program = training(STEPS["TwoTowers"][0], lambda: loader(1024, 32), max_epochs=1, accelerator="gpu", devices=1)
    assert_exact(program, CALLS, strategy=on_cards, most_work=0.8)


class Convolving(Classifier):
    """On a card, cuDNN runs both layers."""

    def __init__(self):
        super().__init__()
        layers = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Tanh()
        self.net = nn.Sequential(*layers, nn.Linear(8, 3)).double()


class Recurrent(Classifier):
    """cuDNN packs an LSTM's weights into one buffer, while rehearsals and divided calls replace them one by one."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 2, num_layers=2, batch_first=True, bidirectional=True).double()

    def forward(self, x):
        return self.net(self.lstm(x[..., None])[0].mean(1))


def taking(way, mixin):
    class Dice(mixin):
        def criterion(self, logits, labels, batch):
            return dice(logits, labels, batch)

    return mixin if way == STEP else Dice


WAYS = pytest.mark.parametrize("way", [STEP, CALLS], ids=["the step", "calls"])


@WAYS
def test_batchnorm_of_images_where_the_last_batch_leaves_a_rank_idle(way):
    assert_exact_on_cards(taking(way, Convolving), way, data=lambda: loader(49, 16))


@WAYS
@pytest.mark.parametrize("size", [None, 4], ids=["slices", "pieces"])
def test_an_lstm(way, size):
    assert_exact_on_cards(taking(way, Recurrent), way, size, because="" if way == STEP else "100% of the weights")


@pytest.mark.parametrize("name", ["ByClass", "TwoTowers"])
@pytest.mark.parametrize("size", [None, 4], ids=["slices", "pieces"])
def test_a_rehearsal_under_autocast(name, size):
    class Model(STEPS[name][0]):
        def __init__(self):
            super().__init__()
            self.float()

        def loss(self, batch):
            return super().loss([batch[0].float(), *batch[1:]])

        def criterion(self, logits, labels, batch):
            return super().criterion(logits.float(), labels, batch)

    assert_exact_on_cards(Model, STEPS[name][1], size, 2e-2, precision="bf16-mixed")


@pytest.mark.parametrize("model", [InTheHooks, Manual])
def test_a_new_metric_counts_each_sample_once(model):
    assert_one_answer(fitting(model, *DATA, accelerator="gpu", devices=1), tolerance=1e-4, strategy=on_cards)
