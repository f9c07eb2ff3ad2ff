"""Programs with a size, a switch or a count that has been the same, or zero, in all that was rehearsed."""

import gc
import os
import time
import weakref
from collections import defaultdict

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import orthogonal
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate
from torchmetrics.functional.classification import binary_accuracy

from tests.integration.test_hidden_differences import FORMS, training, with_term
from tests.models import Regression, build, loader, rows, trainer_for
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces, run
from tests.steps import Classifier
from tests.ways import CALLS, STEP, assert_exact

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def after_a_caught_error(errors, is_rare, _):
    try:
        assert not is_rare.any()
    except AssertionError:
        errors = errors / 2
    return errors.mean()


def with_a_return_before_the_error(errors, is_rare, model):
    if is_rare.any():
        if model.training:
            return errors.mean() / 2
        raise ValueError
    return errors.mean()


def with_jitter(errors, is_rare, _):
    matrices = (~is_rare).double()[:, None, None]
    try:
        roots = torch.linalg.cholesky(matrices)
    except RuntimeError:
        roots = torch.linalg.cholesky(matrices + 0.5)
    return (errors * roots[:, 0, 0]).mean()


def through_numpy(errors, is_rare, _):
    weights = 1 + is_rare.cpu().numpy().cumsum()
    return (errors * torch.from_numpy(weights).to(errors.device)).mean()


def is_on(model):
    return float(model.global_step >= 5)


TERMS = {
    "a look for a value": lambda errors, is_rare, _: (errors * (2 if True in is_rare else 1)).mean(),
    "a tensor from a list": lambda errors, is_rare, _: (errors * torch.tensor([0.5, is_rare.max()]).max()).mean(),
    "a caught error": after_a_caught_error,
    "a return in a check": with_a_return_before_the_error,
    "a library's caught error": with_jitter,
    "NumPy": through_numpy,
    "the length of a count": lambda errors, is_rare, _: (errors * len(torch.bincount(is_rare.long()))).mean(),
    "a hinge on a total": lambda errors, _, model: (9 * is_on(model) - errors.expand(2, -1).std(1)).relu().mean(),
    "a square of a total": lambda errors, _, model: (is_on(model) * errors.expand(2, -1).mean(1).square()).mean(),
    "the load of experts": lambda errors, _, model: (
        is_on(model) * (errors > 0).double()[:, None].expand(-1, 2).mean(0) * errors[:, None].expand(-1, 2).mean(0)
    ).sum(),
    "a penalty for the batch": lambda errors, _, model: (is_on(model) * model.net[0].weight ** 2).sum() / len(errors),
}
UNDER_A_MASK = {
    "a mean of columns": lambda errors: errors[:, None].expand(-1, 2).mean(0).mean(),
    "each by the length": lambda errors: (errors / len(errors)).sum(),
}


@FORMS
@pytest.mark.parametrize("name", TERMS)
def test_a_term_that_shows_only_later(name, size):
    assert_exact(training(with_term(TERMS[name])), CALLS, 2, in_pieces(size))


@FORMS
@pytest.mark.parametrize("name", UNDER_A_MASK)
def test_a_divisor_that_the_graph_does_not_show_in_a_large_batch(name, size):
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            return UNDER_A_MASK[name](logits.square().sum(1)[batch[2] != 190])

    assert_exact(training(Model, lambda: loader(256, 32), max_epochs=1), CALLS, 2, in_pieces(size))


BENDS = {
    "a size": lambda errors: errors.mean().abs(),
    "a floor, in Python": lambda errors: functional.relu(errors.mean(0)).sum().item(),
}


@pytest.mark.parametrize(
    ("name", "ranks", "size"), [("a size", 2, None), ("a size", 1, 3), ("a floor, in Python", 2, 3)]
)
def test_a_logged_value_that_is_linear_until_a_mean_changes_its_sign(name, ranks, size):
    class Model(Regression):
        def loss(self, batch):
            errors = self(batch[0]) + 9 - 99 * (batch[2] == 43)[:, None]
            self.log("bias" if self.training else "val_bias", BENDS[name](errors), on_epoch=True)
            return super().loss(batch)

    data = [lambda: loader(96, 8)] * 2
    assert_one_answer(fitting(Model, *data, max_epochs=1), ranks, strategy=in_pieces(size), tolerance=1e-6)


@FORMS
def test_a_divisor_that_is_a_number_in_some_parts_and_a_tensor_in_others(size):
    class Model(Regression):
        def loss(self, batch):
            return (self(batch[0]) - batch[1]).square().sum() / max(1, (batch[2] % 4 > 1).sum())

    assert_one_answer(fitting(Model, lambda: loader(24, 8), lambda: loader(16, 8)), strategy=in_pieces(size))


class Limited(torch.nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x)


class Clamped(torch.nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


@FORMS
@pytest.mark.parametrize("layer", [Limited, Clamped])
def test_a_layer_that_limits_its_weights_and_finds_them_within_the_limit_after_a_validation(layer, size):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.net[0] = layer(4, 8).double()

    program = fitting(Model, lambda: loader(40, 8), lambda: loader(8, 8))
    torch.testing.assert_close(run(program, 2, in_pieces(size))[0], run(program, None)[0], rtol=0, atol=1e-6)


class Noting(torch.nn.Linear):
    def forward(self, x, cache):
        cache["entries"].append(super().forward(x))
        return torch.cat(cache["entries"], 1)


@FORMS
def test_a_layer_that_adds_to_a_cache_which_it_is_given(size):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.noting = Noting(4, 4).double()

        def forward(self, x):
            return self.net(self.noting(x, {"entries": []}))

        def criterion(self, logits, labels, batch):
            return super().criterion(logits, labels, batch).sqrt()

    assert_exact(training(Model), CALLS, 2, in_pieces(size))


class WithAGradientOfItsOwn(torch.autograd.Function):
    @staticmethod
    def forward(context, x, loss):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_ones(())


class Balancing(torch.nn.Linear):
    def forward(self, x):
        rows = super().forward(x)
        return WithAGradientOfItsOwn.apply(rows, 1e-7 * rows.square().mean())


@FORMS
def test_a_small_auxiliary_loss_that_a_function_slips_into_the_backward_pass(size):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.balancing = Balancing(4, 4).double()

        def forward(self, x):
            return self.net(self.balancing(x))

    assert_exact(training(Model), CALLS, 2, in_pieces(size), because="auxiliary loss", tolerance=1e-11)


@pytest.mark.parametrize(("ranks", "size"), [(2, None), (1, 3)])
def test_a_collection_that_forms_its_groups_in_a_rehearsal_counts_the_first_batch_once(ranks, size):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            kinds = ("Accuracy", "F1Score", "AUROC", "AveragePrecision")
            self.of_training = torchmetrics.MetricCollection([getattr(torchmetrics, each)("binary") for each in kinds])
            self.of_validation = self.of_training.clone("val ")

        def loss(self, batch):
            metrics = self.of_training if self.training else self.of_validation
            metrics.update(self(batch[0]).detach().sigmoid(), (batch[1] > 0).long())
            return super().loss(batch)

        def on_train_epoch_end(self):
            self.log_dict(self.of_training.compute() | self.of_validation.compute())

    program = fitting(Model, *[lambda: loader(24, 8)] * 2, max_epochs=1)
    assert_one_answer(program, ranks, strategy=in_pieces(size), tolerance=1e-6)


@pytest.mark.parametrize("is_a_function", [False, True])
def test_a_percentage_from_a_metric_whose_scores_are_logits_in_one_part_only(is_a_function):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.accuracy = binary_accuracy if is_a_function else torchmetrics.Accuracy("binary")

        def training_step(self, batch, batch_idx):
            scores = 0.2 + 9.0 * (batch[2] == 43)
            self.log("percent", 100 * self.accuracy(scores, (batch[2] % 3 > 0).long()), on_epoch=True)
            return self.loss(batch)

    assert_one_answer(fitting(Model, lambda: loader(96, 8), max_epochs=1), tolerance=1e-5)


def with_an_argument(make, use, after):
    class Layer(torch.nn.Linear):
        def forward(self, x, argument):
            return super().forward(x) * (use(argument, x) or 1)

    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.layer = Layer(4, 4).double()

        def loss(self, batch):
            output = self(self.layer(batch[0], argument := make(batch)))
            return (output - batch[1]).square().mean().sqrt() * (1 + after(argument))

    return Model


ARGUMENTS = {
    "a generator": (lambda _: np.random.default_rng(0), lambda each, _: each.random(), lambda each: each.random()),
    "an iterator": (lambda _: iter(range(1, 99)), lambda each, _: next(each), next),
    "an array": (lambda _: np.zeros(1), lambda each, _: each.fill(each[0] + 1), lambda each: float(each[0])),
    "a method": (lambda _: [].append, lambda each, x: each(x.sum()), lambda each: len(each.__self__)),
    "a tensor's data": (lambda batch: batch[1].clone(), lambda each, _: each.data.abs_() is None, torch.mean),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_layer_that_uses_up_or_changes_its_argument(name):
    assert_exact(fitting(with_an_argument(*ARGUMENTS[name]), lambda: loader(24, 8), max_epochs=1), CALLS)


def test_parametrized_weights_that_are_cached_and_a_lazy_layer_that_starts_late():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.turn, self.late = orthogonal(torch.nn.Linear(4, 4).double()), torch.nn.LazyLinear(1).double()

        def loss(self, batch):
            with parametrize.cached():
                output = self(self.turn(self.turn(batch[0])))
            return (output - batch[1] + (self.late(batch[0]) if self.global_step else 0)).square().mean().sqrt()

    assert_exact(fitting(Model, lambda: loader(24, 8), max_epochs=1), CALLS)


def test_a_metric_that_a_step_makes_in_mid_epoch():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.means = defaultdict(torchmetrics.MeanMetric)

        def training_step(self, batch, batch_idx):
            self.means[batch_idx // 5].to(self.device).update(batch[1])
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.log_dict({str(key): each.compute() for key, each in self.means.items()})

    assert_one_answer(fitting(Model, lambda: loader(96, 8), max_epochs=1), tolerance=1e-6)


def test_a_metric_that_an_evaluation_in_pieces_makes():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.means = defaultdict(torchmetrics.MeanMetric)

        def validation_step(self, batch, batch_idx):
            self.means["loss"].to(self.device).update(self.loss(batch))

        def on_validation_epoch_end(self):
            self.log("loss", self.means["loss"].compute())

    program = evaluating("validate", Model, lambda: loader(40, 8))
    torch.testing.assert_close(run(program, 2, in_pieces(3))[0], run(program, None)[0], rtol=0, atol=1e-6)


class ReadingAState(Regression):
    def __init__(self):
        super().__init__()
        self.metrics = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.metrics.update(batch[1])
        self.log("so far", self.metrics.sum_value.clone())


class ReadingAllStates(ReadingAState):
    def validation_step(self, batch, batch_idx):
        self.metrics.update(batch[1])
        self.log("so far", self.metrics.metric_state["sum_value"].clone())


class Resetting(ReadingAState):
    def validation_step(self, batch, batch_idx):
        if batch_idx == 2:
            self.metrics.reset()
        self.metrics.update(batch[1])
        self.log("since", self.metrics)


class WithGroupsByChance(Regression):
    def __init__(self):
        super().__init__()
        self.metrics = torchmetrics.MetricCollection(
            {f"at {at}": torchmetrics.Accuracy("binary", at / 10) for at in (3, 7)}
        )

    def validation_step(self, batch, batch_idx):
        self.metrics.update(0.5 + 0.4 * (batch[2] // 8 == 1), torch.ones_like(batch[2]))

    def on_validation_epoch_end(self):
        self.log_dict(self.metrics.compute())


@pytest.mark.parametrize("model", [ReadingAState, ReadingAllStates, Resetting, WithGroupsByChance])
def test_an_evaluation_whose_metric_depends_on_earlier_batches(model):
    program = evaluating("validate", model, lambda: loader(40, 8))
    assert_one_answer(program, warns=["`model.metrics"], tolerance=1e-6)


class Roughness(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", torch.zeros(0), "cat")

    def update(self, values):
        self.seen = torch.cat([self.seen, values])

    def compute(self):
        return self.seen.diff().abs().mean()


def test_a_state_that_is_one_growing_tensor_keeps_the_order_of_the_batches():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.roughness = Roughness()

        def validation_step(self, batch, batch_idx):
            self.roughness.update(batch[1][:, 0])
            self.log("roughness", self.roughness)

    assert_one_answer(evaluating("validate", Model, lambda: loader(40, 8)), tolerance=1e-6)


def test_a_wrapper_that_computes_its_inner_metric_in_each_call():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanSquaredError())

        def training_step(self, batch, batch_idx):
            self.log_dict(self.extremes(self(batch[0]).detach(), batch[1]), on_epoch=True)
            return self.loss(batch)

    assert_one_answer(fitting(Model, lambda: loader(24, 8)), tolerance=1e-6)


@FORMS
def test_a_sanity_check_that_asks_how_long_the_fit_is(size):
    class Model(Regression):
        def loss(self, batch):
            return super().loss(batch) * (1 + self.global_step / self.trainer.estimated_stepping_batches)

    data = lambda: loader(24, 8, shuffle=True), lambda: loader(16, 8)
    assert_one_answer(fitting(Model, *data, num_sanity_val_steps=2), 3, strategy=in_pieces(size))


def test_a_penalty_beside_a_summed_loss():
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            return logits.square().sum() / 20 + (is_on(self) * self.net[0].weight.abs()).sum()

    assert_exact(training(Model), CALLS)


def test_a_flag_that_a_hook_sets():
    class Model(Classifier):
        mixes = False

        def on_train_batch_start(self, batch, batch_idx):
            self.mixes = batch_idx >= 5

        def forward(self, x):
            return self.net(x + x.flip(0) if self.mixes else x)

    assert_exact(training(Model), CALLS)


class MixingOnce(Classifier):
    def forward(self, x):
        return self.net(x + x.flip(0) if self.global_step == 5 else x)


class MixingByName(Classifier):
    def loss(self, batch):
        x, y, numbers, names = batch
        return super().loss([2 * x if "43" in names else x, y, numbers])


def with_names(samples):
    x, y, numbers = default_collate(samples)
    return x, y, numbers, [str(int(each)) for each in numbers]


@FORMS
def test_a_branch_that_shows_in_no_graph(size):
    assert_exact(training(MixingOnce), CALLS, 2, in_pieces(size))


class MixingInALoop(Classifier):
    def forward(self, x):
        for _ in range(self.global_step == 5):
            x = x + x.flip(0)
        return self.net(x)


class MixingInAHandler(Classifier):
    def forward(self, x):
        try:
            _ = 1 / (self.global_step - 5)
        except ZeroDivisionError:
            x = x + x.flip(0)
        return self.net(x)


@pytest.mark.parametrize("mixin", [MixingInALoop, MixingInAHandler])
def test_a_loop_or_a_handler_that_is_entered_late(mixin):
    assert_exact(training(mixin), CALLS)


def test_a_branch_on_the_batchs_texts():
    assert_exact(training(MixingByName, lambda: loader(96, 8, collate_fn=with_names)), CALLS)


def test_a_branch_that_treats_each_sample_by_itself_leaves_the_step_divided():
    class Model(Classifier):
        def forward(self, x):
            return self.net(2 * x if self.global_step % 3 == 2 else x)

    assert_exact(training(Model), STEP)


def test_a_branch_inside_a_divided_layer():
    class Centring(torch.nn.Sequential):
        def forward(self, x, step):
            return super().forward(x - x.mean(0) if step == 105 else x)

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = Centring(*self.net)

        def loss(self, batch):
            return self.net(batch[0], 100 + self.global_step).square().mean().sqrt()

    assert_exact(training(Model), CALLS, because="`model.net`")


def test_a_score_whose_ignored_target_comes_late():
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            targets = (labels > 0).long().masked_fill(batch[2] == 43, -1)
            accuracy = torchmetrics.functional.accuracy(logits[:, 0] > logits[:, 1], targets, "binary", ignore_index=-1)
            self.log("accuracy", accuracy, on_epoch=True)
            return super().criterion(logits, labels, batch)

    assert_exact(training(Model, max_epochs=1), CALLS, tolerance=1e-7)


def with_boxes(samples):
    x, y, numbers = zip(*samples, strict=True)
    return torch.stack(x), [each.repeat(3 if number == 43 else 1) for each, number in zip(y, numbers, strict=True)]


class Detecting(Regression):
    kept = ()

    def loss(self, batch):
        self.log("box", torch.cat(batch[1]).mean(), on_epoch=True, batch_size=len(batch[0]))
        return self(batch[0]).square().mean()


class Padding(Detecting):
    def loss(self, batch):
        return (self(batch[0])[:, 0] - pad_sequence(batch[1], batch_first=True).mean(1)).square().mean()


class ByImage(Detecting):
    def loss(self, batch):
        return (self(batch[0])[:, 0] - torch.stack([each.sum() for each in batch[1]])).square().mean()


@FORMS
@pytest.mark.parametrize(("mixin", "way"), [(Detecting, CALLS), (Padding, CALLS), (ByImage, STEP)])
def test_lists_of_targets_whose_lengths_have_been_equal(mixin, way, size):
    assert_exact(training(mixin, lambda: loader(96, 8, collate_fn=with_boxes)), way, 2, in_pieces(size))


def logging(value):
    """Only the last two samples of the first batch are positives, and the first ones of later batches too."""

    class Model(Classifier):
        def loss(self, batch):
            is_positive = (batch[2] % 8 >= 6) | ((batch[2] > 16) & (batch[2] % 8 == 2))
            loss = super().loss(batch)
            self.log("value", value(is_positive), on_epoch=True)
            return loss

    return Model


def recall(is_positive):
    return torchmetrics.functional.recall(torch.ones_like(is_positive), is_positive, "binary")


SCORES = {
    "a recall": recall,
    "in Python": lambda is_positive: is_positive.sum().item() / max(is_positive.sum().item(), 1),
}


@FORMS
@pytest.mark.parametrize("name", SCORES)
def test_a_score_is_no_sum_although_one_part_has_scored_zero(name, size):
    model = logging(SCORES[name])
    assert_exact(training(model), CALLS, 2, in_pieces(size))
    assert_one_answer(evaluating("validate", model, lambda: loader(96, 8)), strategy=in_pieces(size))


@pytest.mark.parametrize("count", [lambda each: each.sum().double(), lambda each: each.sum().item()])
def test_a_count_is_a_sum_although_one_part_has_counted_nothing(count):
    assert_exact(training(logging(count)), STEP)


class Packing(Classifier):
    def __init__(self, as_a_list):
        super().__init__()
        self.lstm, self.as_a_list = torch.nn.LSTM(1, 4, batch_first=True).double(), as_a_list

    def loss(self, batch):
        lengths = 1 + batch[2].cpu() * 7 % 4
        lengths = lengths.tolist() if self.as_a_list else lengths
        packed = pack_padded_sequence(batch[0][..., None], lengths, batch_first=True, enforce_sorted=False)
        outputs, (last, _) = self.lstm(packed)
        features = last[0] + pad_packed_sequence(outputs, batch_first=True)[0].sum(1)
        return self.criterion(self.net(features), self.labels(batch), batch)


@pytest.mark.parametrize("as_a_list", [False, True])
def test_packed_sequences_leave_the_step_divided(as_a_list):
    class Model(Packing):
        def __init__(self):
            super().__init__(as_a_list)

    assert_exact(training(Model), STEP)


def test_paths_and_times_that_differ_between_the_ranks_cost_nothing():
    class Model(Regression):
        def setup(self, stage):
            self.hparams.update(scale=2.0, began=time.time())
            self.config, self.rank = {"scale": 0.5, "folder": f"run {os.getpid()}"}, self.global_rank
            self.shares, self.began = dict.fromkeys("ab" if self.rank else "ba", 1.0), time.time()

        def loss(self, batch):
            assert self.rank >= 0
            assert time.time() > self.began
            return super().loss(batch) * self.hparams.scale * self.config["scale"] * max(self.shares.values())

    assert_exact(fitting(Model, lambda: loader(24, 8), lambda: loader(24, 4)), STEP)


class Labelled(Dataset):
    def __init__(self, offset):
        self.rows, self.offset = rows(24), offset

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y, number = self.rows[index]
        return x + 0 * torch.randn(4), y + self.offset, number


class WithAugmentation(Regression):
    def train_dataloader(self):
        return DataLoader(Labelled(self.global_rank), 8)  # as from the order of a set of strings


class ByHand(Regression):
    def setup(self, stage):
        self.automatic_optimization, self.offsets = False, {"cat": self.global_rank, "dog": 1 - self.global_rank}

    def train_dataloader(self):
        return loader(24, 8)

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(functional.mse_loss(self(batch[0]), batch[1] + self.offsets["cat"]))
        self.optimizers().step()


@pytest.mark.parametrize(("mixin", "cause"), [(WithAugmentation, "different losses"), (ByHand, "`model.offsets`")])
def test_ranks_that_have_numbered_their_labels_differently(mixin, cause):
    assert_one_answer(fitting(mixin, limit_val_batches=0), warns=[cause])


@FORMS
@pytest.mark.parametrize("width", [1, 20_000], ids=["small", "large"])
def test_a_target_network_that_a_new_branch_updates_through_data(width, size):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.target = torch.nn.Linear(4, width).double().requires_grad_(False)

        def training_step(self, batch, batch_idx):
            if batch_idx == 4:
                self.target.weight.data.mul_(0.5)
            return (self(batch[0]) - self.target(batch[0])[:, :1]).square().mean()

    assert_one_answer(fitting(Model, lambda: loader(56, 8), max_epochs=1), strategy=in_pieces(size))


def test_a_trained_weight_that_a_new_branch_changes_in_place():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            if batch_idx == 4:
                with torch.no_grad():
                    self.net[0].weight.mul_(0.5)
            return self.loss(batch)

    assert_one_answer(fitting(Model, lambda: loader(56, 8), max_epochs=1))


def test_a_factor_that_is_clamped_in_all_but_rare_batches():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            labels, share = (batch[0][:, 0] > 0).long(), (batch[2] // 3 == 11).double().mean()
            return torch.nn.functional.cross_entropy(self.net[0](batch[0]), labels) * share.clamp(min=0.1)

    assert_one_answer(fitting(Model, lambda: loader(56, 8), max_epochs=1))


def test_a_step_that_sets_cudnns_flags_keeps_its_way():
    class Model(Regression):
        def loss(self, batch):
            with torch.backends.cudnn.flags(enabled=False):
                return super().loss(batch)

    assert_exact(fitting(Model, lambda: loader(16, 8), max_epochs=1), STEP)


def test_no_batch_outlives_its_step():
    class Model(Regression):
        def on_train_start(self):
            gc.disable()
            self.batches = weakref.WeakValueDictionary()

        def on_train_batch_start(self, batch, batch_idx):
            self.batches[batch_idx] = batch[0]
            self.most = max(len(self.batches), getattr(self, "most", 0))

        def on_train_end(self):
            gc.enable()
            del self.batches

    trainer_for(pl, 2, split=True, max_epochs=1).fit(model := build(pl, Model), loader(160, 8))
    assert model.most <= 2
