"""What steps and hooks write to sharded weights takes effect as on one device, or is refused."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.functional import softplus

from lightning_tune_dp import TuneFSDPStrategy
from tests.integration.test_late_differences import Limited
from tests.models import Regression, loader
from tests.one_device import fitting, needs_sharding, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster"), needs_sharding]
DATA = lambda: loader(56, 8), lambda: loader(12, 4)
POLICIES = pytest.mark.parametrize("policy", [None, lambda _: False], ids=["units", "no unit"])


def assert_same(model, tolerance=1e-9, **arguments):
    program = fitting(model, *DATA, max_epochs=2, num_sanity_val_steps=2)
    actual, _ = run(program, 2, partial(TuneFSDPStrategy, **arguments))
    torch.testing.assert_close(actual, run(program, None)[0], rtol=0, atol=tolerance, check_device=False)


class WithATeacher(Regression):
    first_step = 0

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def follow(self):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data.mul_(0.9).add_(0.1 * fast.detach())

    def training_step(self, batch, batch_idx):
        if self.global_step >= self.first_step:
            self.follow()
        return self.loss(batch) + (self(batch[0]) - self.teacher(batch[0])).square().mean()


class WithALateTeacher(WithATeacher):
    first_step = 5

    @torch.no_grad()
    def follow(self):
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.net.parameters()), 0.1)


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data[:, 0] = 0
        return super().forward(x)


class WithAMask(Regression):
    layer = Masked

    def __init__(self):
        super().__init__()
        self.net[0] = self.layer(4, 8).double()


class WithALimit(WithAMask):
    layer = Limited


class WithAClampedScale(Regression):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1).double())

    def forward(self, x):
        self.scale.data.clamp_(0, 0.5)
        return self.net(x) * self.scale


class Drawing(Regression):
    def on_before_optimizer_step(self, optimizer):
        for each in self.parameters():
            each.grad += 0.1 * torch.randn_like(each)

    def on_validation_epoch_end(self):
        self.net[0].reset_parameters()


class ValidatesOtherWeights(Regression):
    def on_validation_start(self):
        self.backup = [each.data for each in self.parameters()]
        for each in self.parameters():
            each.data = each.data / 2

    def on_validation_end(self):
        for each in self.parameters():
            each.data = self.backup.pop(0)


MODELS = WithATeacher, WithALateTeacher, WithAMask, WithALimit, WithAClampedScale, Drawing, ValidatesOtherWeights


@POLICIES
@pytest.mark.parametrize("model", MODELS)
def test_the_one_device_answer(model, policy):
    assert_same(model, 1e-6 if model is WithALimit else 1e-9, auto_wrap_policy=policy)


class Adversarial(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4)).double()

    def training_step(self, batch, batch_idx):
        of_the_judge, of_the_maker = self.optimizers()
        of_the_judge.zero_grad()
        self.manual_backward(softplus(-self(batch[0])).mean())
        softplus(self(self.maker(batch[0]).detach())).mean().backward()
        of_the_judge.step()
        with of_the_maker.toggle_model():
            of_the_maker.zero_grad()
            self.manual_backward(softplus(-self(self.maker(batch[0]))).mean())
            of_the_maker.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.1) for each in (self.net, self.maker)]


class OnePassByHand(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


class InGroupsOfEight(Regression):
    def forward(self, x):
        return self.net(x - x.mean(0) if len(x) % 8 == 0 else x)


class WithExperts(Regression):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 1 + number).double() for number in range(4))

    def training_step(self, batch, batch_idx):
        x, chosen = batch[0], batch[2] // 2 % 4
        terms = [self.experts[number](x[chosen == number]).square().sum() for number in set(chosen.tolist())]
        return self.loss(batch) + sum(terms) / len(x)


@pytest.mark.parametrize("model", [InGroupsOfEight, WithExperts])
def test_a_step_whose_path_depends_on_its_samples(model):
    assert_same(model)


def test_several_backward_passes_in_a_step():
    assert_same(Adversarial)


def test_a_backward_pass_by_hand_that_goes_through_no_unit():
    assert_same(OnePassByHand, auto_wrap_policy=lambda _: False)


class WithAGradientPenalty(Regression):
    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return self.loss(batch) + gradient.square().mean()


class Replacing(Regression):
    def training_step(self, batch, batch_idx):
        self.net[2].bias = nn.Parameter(batch[1].mean(0))
        return self.loss(batch)


class AdaptingInValidation(WithAClampedScale):
    def validation_step(self, batch, batch_idx):
        self.scale.data *= 0.5


class WithAnEmbeddingThatLimitsItself(Regression):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 4, max_norm=1)


class WithAnOddComplexWeight(Regression):
    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.ones(3, dtype=torch.cdouble))


class WithFastWeights(Regression):
    def forward(self, x):
        return torch.func.functional_call(self.net, {"0.bias": x.new_zeros(8)}, x)


class ZeroingARow(Regression):
    def on_train_epoch_end(self):
        self.net[0].weight[5].data.zero_()


ROUNDED = {"mp_policy": MixedPrecisionPolicy(torch.float32)}


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (WithAGradientPenalty, {}, "cannot take the gradient of a gradient"),
        (Replacing, {}, "replaces the sharded parameter `model.net.2.bias`"),
        (AdaptingInValidation, {}, "keep changing the sharded weight `model.scale`"),
        (WithAnEmbeddingThatLimitsItself, {}, "`table`, an embedding with `sparse` or `max_norm`"),
        (WithAnOddComplexWeight, {}, "`phase`, a complex parameter"),
        (WithFastWeights, {}, "called with another tensor as `model.net.0.bias`"),
        (ZeroingARow, {}, "A part of a sharded weight"),
        (WithAMask, ROUNDED, "changes `model.net.0.weight`, which `mp_policy` has rounded"),
    ],
)
def test_what_cannot_be_right_is_refused(model, arguments, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        run(fitting(model, *DATA), 2, partial(TuneFSDPStrategy, **arguments))
