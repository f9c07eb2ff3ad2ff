"""A divided call must look like an ordinary one to the step around it, whatever that does before and after."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models import loader
from tests.one_device import fitting, in_pieces, run
from tests.steps import Classifier, dense
from tests.ways import CALLS, assert_exact

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def training(mixin):
    return fitting(mixin, lambda: loader(48, 8), max_epochs=1, limit_val_batches=0)


class Rooted(Classifier):
    def criterion(self, logits, labels, batch):
        return functional.cross_entropy(logits, labels).sqrt()


class KeepsItsOutput(Classifier):
    def loss(self, batch):
        self.logits = self(batch[0])
        return self.criterion(self.logits, self.labels(batch), batch)


class DetachesItsStateInside(Classifier):
    state = torch.zeros(8, 3, dtype=torch.float64)

    def forward(self, x, state):
        return self.net(x) + state.detach().tanh()

    def loss(self, batch):
        self.state = self(batch[0], self.state.to(self.device))
        return self.criterion(self.state, self.labels(batch), batch)


@pytest.mark.parametrize("size", [None, 2], ids=["slices", "pieces"])
@pytest.mark.parametrize("mixin", [KeepsItsOutput, DetachesItsStateInside])
def test_a_tensor_from_an_earlier_step_whose_graph_has_been_freed(mixin, size):
    assert_exact(training(mixin), CALLS, strategy=in_pieces(size), because="`model` (100%")


def test_an_output_that_the_model_keeps_holds_no_earlier_one():
    outputs = []

    class Model(KeepsItsOutput):
        def on_train_batch_end(self, *_):
            outputs.append(weakref.ref(self.logits))

        def on_train_end(self):
            gc.collect()
            self.kept = [each() is not None for each in outputs]

    program = fitting(Model, lambda: loader(32, 8), keep=["kept"], max_epochs=1, limit_val_batches=0)
    assert run(program, 1, in_pieces(3))[0][-1] == [[False, False, False, True]]


@pytest.mark.parametrize("size", [None, 2], ids=["slices", "pieces"])
def test_an_argument_that_a_call_uses_only_between_rehearsals(size):
    class Choosing(nn.Linear):
        def forward(self, levels):
            return super().forward(levels[self.level[0] % 2])

    class Model(Rooted):
        def __init__(self):
            super().__init__()
            self.head = Choosing(3, 3).double()

        def loss(self, batch):
            self.head.level = [10 + (self.global_step == 4)]
            logits = self.net(batch[0])
            return self.criterion(self.head([logits, logits.sin()]), self.labels(batch), batch)

    assert_exact(training(Model), CALLS, strategy=in_pieces(size))


def test_a_call_that_zips_its_rows_with_flags_that_are_rarely_set():
    class Model(Rooted):
        def forward(self, x, flags):
            return self.net(torch.stack([row * (1 + flag) for row, flag in zip(x, flags.tolist(), strict=False)]))

        def loss(self, batch):
            return self.criterion(self(batch[0], batch[2] == 45), self.labels(batch), batch)

    assert_exact(training(Model), CALLS, because="`model.net`")


def test_pieces_of_an_encoder_that_has_other_values_without_gradients():
    class Model(Rooted):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).double()
            self.encoder.eval()

        def forward(self, x, is_padding):
            return self.net(self.encoder(torch.stack([x, x.sin()], 1), src_key_padding_mask=is_padding).mean(1))

        def loss(self, batch):
            is_padding = torch.stack([batch[2] < 0, batch[2] % 3 == 1], 1)
            return self.criterion(self(batch[0], is_padding), self.labels(batch), batch)

    assert_exact(training(Model), CALLS, 1, in_pieces(3), because="`model` (100%")


def test_pieces_of_a_call_that_begins_to_have_a_gradient():
    class Model(Rooted):
        def forward(self, x):
            with torch.set_grad_enabled(self.global_step >= 4):
                return self.net(x)

        def loss(self, batch):
            return super().loss(batch) + self.net[0].weight.square().mean()

    assert_exact(training(Model), CALLS, 1, in_pieces(3), because="`model` (100%")


def queueing(length, write, start=0):
    class Model(Rooted):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.randn(length, 3, dtype=torch.float64))

        def forward(self, x):
            return self.net(x) @ self.queue[:8].clone().T

        def loss(self, batch):
            loss = super().loss(batch)
            if self.global_step >= start:
                write(self.queue, batch[0][:, :3])
            return loss

    return Model


class AveragesATarget(Rooted):
    def __init__(self):
        super().__init__()
        self.target = dense(4, 3)

    def forward(self, x):
        with torch.no_grad():
            target = self.target(x)
        return self.net(x) * target

    def loss(self, batch):
        loss = super().loss(batch)
        for old, new in zip(self.target.parameters(), self.net.parameters(), strict=True):
            old.data = old.data.lerp(new.data, 0.3)
        return loss


class OverwritesItsInput(Rooted):
    def forward(self, x):
        return self.net(x.sin())

    def loss(self, batch):
        x = batch[0].clone()
        first = self(x)
        x[:, :2] = 0
        return self.criterion(first + self(x), self.labels(batch), batch)


class ChangesItsConfig(Rooted):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(width=0.5)

    def forward(self, x):
        return self.net(x * self.config.width)

    def loss(self, batch):
        loss = super().loss(batch)
        self.config.width *= 1.1
        return loss


class HooksOneCall(Rooted):
    def loss(self, batch):
        with self.net[1].register_forward_hook(lambda layer, given, made: made / 2):
            return super().loss(batch)


class ClampsAScale(Rooted):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        return self.net(x) * self.scale.exp()

    def loss(self, batch):
        loss = super().loss(batch)
        self.scale.data.clamp_(max=0.5 if self.global_step == 4 else 2)
        return loss


LARGE = 100_000
CHANGES = {
    "a queue": queueing(8, lambda queue, keys: queue[:8].copy_(keys)),
    "a small one, from the third step": queueing(8, lambda queue, keys: queue[:8].copy_(keys), start=2),
    "a large one, through data": queueing(LARGE, lambda queue, keys: queue.data[:8].copy_(keys)),
    "a large one, where it is not read": queueing(LARGE, lambda queue, keys: queue[-8:].copy_(keys), start=2),
    "a target network": AveragesATarget,
    "a trained weight, between rehearsals": ClampsAScale,
    "the input": OverwritesItsInput,
    "a config": ChangesItsConfig,
    "a hook": HooksOneCall,
}


@pytest.mark.parametrize("name", CHANGES)
def test_pieces_run_again_with_what_the_step_has_changed_since(name):
    assert_exact(training(CHANGES[name]), CALLS, 1, in_pieces(3), because="`model` (100%")


def test_pieces_run_again_at_the_global_step_that_they_have_read():
    class Model(Rooted):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.other = False, nn.Parameter(torch.ones((), dtype=torch.float64))

        def forward(self, x):
            return self.net(x * (1 + self.global_step / 8))

        def training_step(self, batch, batch_idx):
            first, second = self.optimizers()
            loss = self.loss(batch)
            for optimizer, own in ((first, self.other.square()), (second, loss)):
                optimizer.zero_grad()
                self.manual_backward(own)
                optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SGD([self.other], 0.1), torch.optim.SGD(self.net.parameters(), 0.1)

    assert_exact(training(Model), CALLS, 1, in_pieces(3), because="`model` (100%")


def test_pieces_run_again_with_the_running_statistics_that_they_have_read():
    class Model(Rooted):
        def __init__(self):
            super().__init__()
            self.net = dense(4, 3, nn.BatchNorm1d(8)).eval()

        def loss(self, batch):
            loss = super().loss(batch)
            self.net[1].running_mean.data += 0.1
            return loss

    assert_exact(training(Model), CALLS, 1, in_pieces(3), because="`model` (100%")


def test_pieces_that_cannot_run_again_as_they_did_are_refused():
    program = training(queueing(LARGE, lambda queue, keys: queue[:8].copy_(keys), start=2))
    with pytest.raises(RuntimeError, match=r"`model` runs in pieces.*after the backward pass"):
        run(program, 1, in_pieces(3))


def with_features(use):
    class Model(Classifier):
        def forward(self, x):
            features = self.net[1](self.net[0](x))
            return self.net[2](features), features

        def loss(self, batch):
            logits, features = self(batch[0])
            return use(self.criterion(logits, self.labels(batch), batch).sqrt() + features.square().mean(), features)

    return Model


def with_a_hook(loss, features):
    features.register_hook(lambda gradient: gradient / 10)
    return loss


def with_a_penalty(loss, features):
    return loss + torch.autograd.grad(loss, features, create_graph=True)[0].square().sum()


@pytest.mark.parametrize("use", [with_a_hook, with_a_penalty])
def test_the_gradient_of_an_output_from_which_another_is_computed(use):
    assert_exact(training(with_features(use)), CALLS, because="`model.net.0`")


def test_a_forward_hook_that_looks_at_such_a_gradient():
    class Model(with_features(lambda loss, _: loss)):
        def on_train_start(self):
            self.register_forward_hook(lambda layer, given, made: (with_a_hook(*made), made[1]))

    assert_exact(training(Model), CALLS, because="`model.net.0`")


def test_such_outputs_leave_the_call_divided_while_nothing_looks_at_that_gradient():
    assert_exact(training(with_features(lambda loss, _: loss)), CALLS, because="`model` (100%")


@pytest.mark.parametrize("use", [with_a_hook, with_a_penalty])
def test_a_look_at_it_that_the_code_does_not_show_is_refused(use):
    hidden = [use]
    with pytest.raises(RuntimeError, match="`model` returns a tensor along with one that is computed from it"):
        run(training(with_features(lambda *args: hidden[0](*args))), 2)


class TwoNetworks(Rooted):
    def __init__(self):
        super().__init__()
        self.critic = dense(4, 1)


def test_outputs_that_get_a_backward_pass_each():
    class Model(TwoNetworks):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def forward(self, x):
            return self.net(x), self.critic(x)

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            for output in self(batch[0]):
                self.manual_backward(output.square().mean())
            self.optimizers().step()

    assert_exact(training(Model), CALLS, because="`model.critic`")


def test_pieces_of_two_heads_of_which_one_has_stepped():
    class Model(Rooted):
        def __init__(self):
            super().__init__()
            self.heads, self.automatic_optimization = nn.ModuleList([dense(3, 1), dense(3, 1)]), False

        def forward(self, x):
            features = self.net(x)
            return [head(features) for head in self.heads]

        def training_step(self, batch, batch_idx):
            for output, optimizer in zip(self(batch[0]), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(output.square().mean(), retain_graph=True)
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(head.parameters(), lr=0.1) for head in self.heads]

    assert_exact(training(Model), CALLS, 1, in_pieces(3), because="`model` (100%")


@pytest.mark.parametrize("size", [None, 2], ids=["slices", "pieces"])
def test_gradient_hooks_on_weights_that_a_call_does_not_use(size):
    class Model(TwoNetworks):
        def on_train_start(self):
            for each in self.parameters():
                each.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
                each.register_post_accumulate_grad_hook(lambda weight: self.kept.append(weight.grad.sum().item()))

        def on_train_end(self):
            self.kept.sort()

    program = fitting(Model, lambda: loader(48, 8), keep=["kept"], max_epochs=1, limit_val_batches=0)
    assert_exact(program, CALLS, strategy=in_pieces(size))


@pytest.mark.parametrize("second", [lambda logits: logits, lambda logits: logits[:, :2]], ids=["itself", "a view"])
def test_outputs_that_share_their_memory(second):
    class Model(Rooted):
        def forward(self, x):
            return (logits := self.net(x)), second(logits)

        def loss(self, batch):
            logits, scaled = self(batch[0])
            scaled *= 2
            return self.criterion(logits, self.labels(batch), batch)

    assert_exact(training(Model), CALLS)


def test_an_output_keeps_its_order_in_memory():
    class Model(Rooted):
        def forward(self, x):
            return self.net(torch.stack([x, x.sin()])).transpose(0, 1)

        def loss(self, batch):
            return self.criterion(self(batch[0]).transpose(0, 1).view(-1, 3), self.labels(batch).repeat(2), batch)

    assert_exact(training(Model), CALLS, because="`model` (100%")


def test_that_order_may_follow_the_inputs():
    class Model(Rooted):
        def forward(self, x):
            return x.sin() * self.net(x)[:, :1].detach().sign() + self.net[0].weight[0]

        def loss(self, batch):
            by_column, by_row = self(batch[0].T.contiguous().T), self(batch[0])
            return (by_column.T.view(-1) * by_row.view(-1)).square().mean().sqrt()

    assert_exact(training(Model), CALLS, because="`model` (100%")


def test_pieces_of_a_call_that_returns_an_empty_tensor_too():
    class Model(Rooted):
        def forward(self, x):
            return x.new_empty(0), self.net(x)

        def loss(self, batch):
            return self.criterion(self(batch[0])[1], self.labels(batch), batch)

    assert_exact(training(Model), CALLS, 1, in_pieces(3), because="`model` (100%")
