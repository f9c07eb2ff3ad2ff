"""Rehearsals and divided calls on cards."""

from functools import partial

import pytest

from tests.gpu.ranks import on_cards
from tests.integration.test_any_step import Normalized, NormalizedDice, training
from tests.steps import STEPS
from tests.ways import CALLS, STEP, assert_exact

CASES = {
    name: STEPS[name][:2]
    for name in ("RarelyIgnored", "Masked", "Bookkeeping", "LateCentre", "Adversarial", "FixedBatchSize")
}
CASES |= {"BatchNorm": (Normalized, STEP), "BatchNorm in a call": (NormalizedDice, CALLS)}


def assert_exact_on_cards(mixin, way, size=None, tolerance=1e-7, **options):
    program = training(mixin, accelerator="gpu", devices=1, **options)
    assert_exact(program, way, strategy=partial(on_cards, micro_batch_size=size), tolerance=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_step(name):
    assert_exact_on_cards(*CASES[name])


@pytest.mark.parametrize("name", ["ByClass", "TwoTowers"])
def test_pieces_under_autocast(name):
    class Model(STEPS[name][0]):
        def __init__(self):
            super().__init__()
            self.float()

        def loss(self, batch):
            return super().loss([batch[0].float(), *batch[1:]])

        def criterion(self, logits, labels, batch):
            return super().criterion(logits.float(), labels, batch)

    assert_exact_on_cards(Model, STEPS[name][1], 4, 2e-2, precision="bf16-mixed")
