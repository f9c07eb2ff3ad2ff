"""All ranks train one model, and the score is that of the model that the caller gets."""

import copy
import threading
import weakref

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lightning_tune_dp import run_on_ranks
from tests.integration.test_collected import OWN_BATCHES
from tests.marks import needs_torchscript
from tests.models import Regression, build, from_every_rank, loader, rows
from tests.one_device import assert_one_answer, assert_warns, fitting, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


class WhollyFrozen(Regression):
    def setup(self, stage):
        self.requires_grad_(False)

    def on_train_epoch_start(self):
        self.requires_grad_(True)


class UnfrozenInMidEpoch(Regression):
    def setup(self, stage):
        self.net[0].requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        self.net[0].requires_grad_(self.global_step % 4 > 1)


class Converted(Regression):
    def on_train_epoch_start(self):
        self.float().double()


class NewHead(Regression):
    def on_train_epoch_start(self):
        self.net[2] = nn.Linear(8, 1).to(self.device, torch.float64)
        self.optimizers().optimizer.add_param_group({"params": list(self.net[2].parameters())})


class RandomlyPruned(Regression):
    def on_train_epoch_end(self):
        prune.random_unstructured(self.net[0], "weight", 0.2)
        prune.remove(self.net[0], "weight")


class OnlyInTheOptimizer(Regression):
    def configure_optimizers(self):
        self.outside = [torch.ones(1, dtype=torch.float64, device=self.device, requires_grad=True)]
        return torch.optim.SGD([*self.parameters(), *self.outside], lr=0.1)

    def forward(self, x):
        return self.net(x) * self.outside[0]


class PlainBackward(Regression):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        self.optimizers().optimizer.step()


class Sparse(Regression):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4, sparse=True).double()

    def loss(self, batch):
        return super().loss((self.table(batch[2] % 9), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1)


class Lazy(Regression):
    def __init__(self):
        super().__init__()
        self.net[0] = nn.LazyLinear(8, dtype=torch.float64)


class OddBuffers(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("strided", torch.rand(5, 4, dtype=torch.float64).T[:, ::2])
        self.register_buffer("expanded", torch.ones(1).expand(3, 3))
        self.register_buffer("flag", torch.tensor(True))


class Averaged(Regression):
    def on_train_start(self):
        self.copies = [copy.deepcopy(self.net)]

    def on_train_batch_end(self, *args):
        for slow, fast in zip(self.copies[0].parameters(), self.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self.copies[0](batch[0]) - batch[1]).square().mean())


CAUSES = [WhollyFrozen, UnfrozenInMidEpoch, Converted, NewHead, RandomlyPruned, OnlyInTheOptimizer, PlainBackward]
CAUSES += [Sparse, Lazy, OddBuffers, Averaged]


@pytest.mark.parametrize("mixin", CAUSES)
def test_the_weights_are_one_devices(mixin):
    options = {"accumulate_grad_batches": 2} if mixin is not PlainBackward else {}
    data = (lambda: loader(25, 6, shuffle=True), lambda: loader(7, 2))
    assert_one_answer(fitting(mixin, *data, num_sanity_val_steps=0, **options), 3)


def test_lazy_layers_that_the_sanity_check_fills():
    assert_one_answer(fitting(Lazy, lambda: loader(25, 6, shuffle=True), lambda: loader(7, 2)), 3)


def test_weights_that_have_drifted_are_named_and_mended():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            if self.global_step == 0:
                self.net[0].bias.data.copy_(batch[0].mean())
            return self.loss(batch)

    def program(make_trainer):
        (trainer := make_trainer()).fit(model := build(pl, Model), loader(24, 6), loader(12, 3))
        return trainer.callback_metrics["val_loss"].item(), model.loss(rows(12).tensors).item()

    assert_one_answer(program, tolerance=1e-6)
    (score, of_the_model), said = run(program, 2, OWN_BATCHES)
    assert score == pytest.approx(of_the_model, abs=1e-6)
    assert_warns(said, "`model.net.0.bias` had drifted apart")


def test_parameters_that_a_callback_trains_are_named():
    class Probe(pl.Callback):
        def on_fit_start(self, trainer, module):
            self.head = nn.Linear(4, 1, bias=False).double()
            self.optimizer = torch.optim.SGD(self.head.parameters(), lr=0.1)

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.optimizer.zero_grad()
            (self.head(batch[0]) - batch[1]).square().mean().backward()
            self.optimizer.step()

        def on_train_end(self, trainer, module):
            assert torch.equal(*from_every_rank(self.head.weight.data))

    _, said = run(fitting(Regression, lambda: loader(24, 6), callbacks=lambda: [Probe()]), 2, OWN_BATCHES)
    assert_warns(said, "`Probe.head.weight` had drifted apart")


def test_stochastic_weight_averaging_copies_the_model_in_mid_call():
    class Model(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            pass

    def callbacks():
        return [pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)]

    assert_one_answer(fitting(Model, lambda: loader(25, 6), callbacks=callbacks), tolerance=1e-6)


class Masked(Regression):
    """All of it is set up before the call, and so must come through the pickle."""

    def __init__(self):
        super().__init__()
        self.mask = self.net[0].weight.register_hook(torch.zeros_like)
        self.net[0].bias.register_hook(lambda gradient: 0.5 * gradient)
        self.table = np.ones((3, 2))
        self.column, self.tensor = self.table[:, 1], torch.from_numpy(self.table[1:])

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.column.sum() * self.tensor.sum() / 12

    def on_train_epoch_end(self):
        self.mask.remove()
        self.table *= 0.5


def test_gradient_hooks_and_views_of_arrays_reach_all_ranks():
    assert_one_answer(fitting(Masked, lambda: loader(12, 4), max_epochs=2))


class Schedule:
    def __init__(self, model):
        self.model = weakref.proxy(model)

    def weight(self):
        return self.model.scale


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(4, 4).double()
        self.register_buffer("centre", torch.zeros(4).double())

    def forward(self, x):
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
        return self.layer((x - self.centre)[None])[0][0]


class ScriptedAndWeaklyHeld(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(0, torch.jit.script(Recurrent()))
        self.schedule, self.scale = Schedule(self), 1.0

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * self.schedule.weight()

    def on_train_batch_end(self, *_):
        self.scale *= 0.9


@needs_torchscript
def test_a_scripted_layer_and_a_proxy_of_the_model_reach_all_ranks():
    assert_one_answer(fitting(ScriptedAndWeaklyHeld, lambda: loader(12, 4), lambda: loader(8, 4), max_epochs=2))


def test_sparse_gradients_and_parameters_outside_an_embedding():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(12, 4).double())
            self.links = nn.Parameter(torch.eye(4).double().to_sparse(), requires_grad=False)

        def training_step(self, batch, batch_idx):
            x = batch[0] @ self.links.to_dense() + nn.functional.embedding(batch[2], self.table, sparse=True)
            return self.loss([x, batch[1]])

        def configure_optimizers(self):
            return torch.optim.SGD([*self.net.parameters(), self.table], lr=0.05)

    assert_one_answer(fitting(Model, lambda: loader(12, 4), max_epochs=2))


def test_autograd_has_no_threads_of_its_own_during_a_call():
    assert run_on_ranks(lambda: from_every_rank(torch.autograd.is_multithreading_enabled()), devices=2) == [False] * 2
    assert torch.autograd.is_multithreading_enabled()


def test_a_gradient_hook_that_cannot_be_pickled_is_named():
    def program(make_trainer):
        model, lock = build(pl), threading.Lock()
        model.net[0].weight.register_hook(lambda gradient: None if lock else gradient)
        make_trainer().fit(model, loader(8, 4))
        return model.state_dict()

    assert_one_answer(program, warns=["<lambda>` cannot be pickled, so only rank 0 has it"])
