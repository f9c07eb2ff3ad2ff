"""`loss_weight` names what a loss is divided by, across ranks and pieces."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from lightning_tune_dp import TuneFSDPStrategy
from tests.integration.test_pieces import held_out, shuffled
from tests.models import Regression, loader
from tests.one_device import assert_one_answer, fitting, in_pieces, needs_sharding, run
from tests.steps import STEPS
from tests.ways import STEP, assert_exact

pytestmark = pytest.mark.usefixtures("cluster")

CLASS_WEIGHTS = torch.tensor([1.0, 7.0], dtype=torch.float64)


def tokens(batch):
    """None at all in some rows."""
    return (batch[2] % 4 * (batch[2] % 16 > 5)).double()


class ByToken(Regression):
    def __init__(self):
        super().__init__()
        self.losses = []

    def loss(self, batch):
        return ((self(batch[0]) - batch[1]).square().flatten() * tokens(batch)).sum() / tokens(batch).sum()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("nll", loss, on_epoch=True)
        self.log("by_token", 2 * loss, on_epoch=True, batch_size=int(tokens(batch).sum()))
        self.log("by_sample", batch[1].mean(), on_epoch=True)
        self.losses.append(loss.detach())
        return loss


class ByClass(Regression):
    def loss(self, batch):
        logits = self(batch[0])
        return cross_entropy(torch.cat([logits, -logits], 1), (batch[1][:, 0] > 0).long(), weight=CLASS_WEIGHTS)


class Summed(Regression):
    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().sum()


@pytest.mark.parametrize(("ranks", "size"), [(1, 3), (2, None), (3, 2), (2, "auto")])
def test_a_mean_over_tokens(ranks, size):
    program = fitting(ByToken, shuffled, held_out, keep=["losses"], accumulate_grad_batches=2, limit_val_batches=2)
    assert_one_answer(program, ranks, strategy=in_pieces(size, loss_weight=lambda batch: tokens(batch).sum()))


def class_weights(batch):
    return CLASS_WEIGHTS[(batch[1][:, 0] > 0).long()].sum()


def test_class_weights():
    program = fitting(ByClass, shuffled, held_out)
    assert_one_answer(program, 2, strategy=in_pieces(3, loss_weight=class_weights))
    assert_one_answer(program, 2, strategy=in_pieces(3, loss_weight=lambda batch: batch[2].sum()))  # a wrong one


def test_it_lets_a_step_with_a_fused_loss_be_divided():
    strategy = in_pieces(None, loss_weight=lambda batch: (batch[2] % 16 < 13).sum())
    assert_exact(fitting(STEPS["FusedMean"][0], lambda: loader(64, 16)), STEP, 2, strategy)


@pytest.mark.parametrize(("mixin", "weight"), [(ByClass, class_weights), (Summed, lambda batch: 1)])
def test_it_weighs_ranks_that_have_batches_of_their_own(mixin, weight):
    expected, _ = run(fitting(mixin, lambda: loader(32, 16)), None)
    actual, _ = run(fitting(mixin, lambda: loader(32, 8)), 2, in_pieces(None, split_batches=False, loss_weight=weight))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


@needs_sharding
def test_under_sharding():
    strategy = in_pieces(6, TuneFSDPStrategy, loss_weight=class_weights)
    assert_one_answer(fitting(ByClass, shuffled, held_out), 2, strategy=strategy)


@pytest.mark.parametrize("size", [None, 3])
def test_a_summed_loss(size):
    assert_one_answer(fitting(Summed, shuffled, held_out), 2, strategy=in_pieces(size, loss_weight=lambda batch: 1))


@pytest.mark.parametrize("weight", [lambda batch: batch[2], lambda batch: -len(batch), lambda batch: None])
def test_what_is_no_weight_is_refused(weight):
    with pytest.raises(ValueError, match="`loss_weight` must return one number"):
        run(fitting(Regression, shuffled), 1, in_pieces(4, loss_weight=weight))
