"""Random nests of state, which the steps change at random, are exactly undone, merged and resumed.

For more seeds, call `check_seeds(range(100))` from a folder of its own, with Ray started as the `cluster` fixture does.
"""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch

from lightning_tune_dp import TuneDDPStrategy
from tests import nests
from tests.integration.test_resumed_state import fit, paused_and_unbroken
from tests.models import Regression, build, loader
from tests.one_device import in_pieces, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
PIECE, BATCHES = 7, 11


class Nested(Regression):
    def __init__(self, seed):
        super().__init__()
        self.nests, self.seed = nests.grow(seed), seed

    def change(self, *numbers):
        nests.change(self.nests, f"{self.seed} {numbers}")


def compare(method, mixin, seed, data, ranks, strategy=TuneDDPStrategy):
    """Returns our warnings."""

    def program(make_trainer):
        getattr(make_trainer(max_epochs=1), method)(model := build(pl, mixin, seed), data)
        return model.nests

    expected, _ = run(program, None)
    actual, said = run(program, ranks, strategy)
    nests.assert_same(actual, expected)
    return said


class Cramped(Nested):
    """Each sample makes one change. From the second step on, a try that is too large makes others, and fails."""

    def training_step(self, batch, batch_idx):
        rows = batch[2].tolist()
        is_too_large = len(rows) > PIECE and rows[-1] >= 6 * PIECE
        fails = is_too_large and isinstance(self.trainer.strategy, TuneDDPStrategy)
        for row in rows:
            self.change(row, fails)
        if fails:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.loss(batch)


def check_undo(seed):
    said = compare("fit", Cramped, seed, loader(12 * PIECE, 4 * PIECE), 1, in_pieces("auto"))
    assert any("ran out of memory" in each for each in said)


class Adding(Nested):
    def __init__(self, seed):
        super().__init__(seed)
        self.ways = nests.collectors(self.nests)

    def validation_step(self, batch, batch_idx):
        for row in batch[2].tolist():
            nests.add(self.nests, self.ways, f"{self.seed} {row}")


class Changing(Nested):
    def validation_step(self, batch, batch_idx):
        for row in batch[2].tolist():
            self.change(row)


class ChangingOnce(Nested):
    """Late and not on rank 0, with no other change that could give it away."""

    def validation_step(self, batch, batch_idx):
        if batch_idx == 7:
            self.change()


def validate(mixin, seed, ranks):
    return compare("validate", mixin, seed, loader(8 * BATCHES - 3, 8), ranks)


def check_merge(seed, ranks):
    assert validate(Adding, seed, ranks) == []  # and so it was divided


def check_other_changes(seed, ranks):
    validate(Changing, seed, ranks)
    for number in range(3):
        validate(ChangingOnce, f"{seed} {ranks} {number}", ranks)


class Drifting(Nested):
    def drift(self, moment):
        for number in range(5):
            self.change(moment, self.global_step, number)

    def on_train_start(self):
        if self.global_step == 0:
            self.drift("start")

    def training_step(self, batch, batch_idx):
        self.drift("step")
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.drift("epoch")


def check_resume(seed, ranks):
    paused, unbroken = paused_and_unbroken(partial(fit, Drifting, arguments=[seed], max_epochs=2), [ranks])
    nests.assert_same(paused.model.nests, unbroken.model.nests)
    assert paused.steps == unbroken.steps


def check_seeds(seeds):
    for seed in seeds:
        print("seed", seed, flush=True)
        check_undo(seed)
        check_merge(seed, 2 + seed % 2)
        check_other_changes(seed, 2 + seed % 2)
        check_resume(seed, 1 + seed % 2)


@pytest.mark.parametrize("seed", range(3))
def test_a_failed_try_is_undone(seed):
    check_undo(seed)


@pytest.mark.parametrize(("seed", "ranks"), [(0, 2), (1, 3)])
def test_what_validation_adds_is_merged(seed, ranks):
    check_merge(seed, ranks)


@pytest.mark.parametrize(("seed", "ranks"), [(0, 2), (1, 3)])
def test_any_other_change_in_validation_is_one_devices(seed, ranks):
    check_other_changes(seed, ranks)


@pytest.mark.parametrize(("seed", "ranks"), [(0, 1), (3, 2)])
def test_a_paused_fit_is_resumed(seed, ranks):
    check_resume(seed, ranks)
