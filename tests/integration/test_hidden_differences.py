"""Programs whose first samples agree in parts and together, though later ones do not."""

import itertools
import math
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from lightning_tune_dp import TuneFSDPStrategy
from tests.marks import slow_after
from tests.models import Regression, build, loader, rows
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces, needs_sharding, run
from tests.steps import Classifier, dense
from tests.ways import CALLS, STEP, assert_exact, ways_taken

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
FORMS = pytest.mark.parametrize("size", [None, 3], ids=["slices", "pieces"])


def training(mixin, data=lambda: loader(96, 8), **options):
    """Row 43 is in the sixth step, which has no rehearsal."""
    return fitting(mixin, data, keep=["kept"], **{"max_epochs": 2, "limit_val_batches": 0} | options)


def with_term(term):
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            return super().criterion(logits, labels, batch) + term(logits.square().sum(1), batch[2] == 43, self)

    return Model


def capped(errors, is_rare, _):
    return (errors * (is_rare.cumsum(0) < 1)).mean()


def weighted_by_repeats(errors, is_rare, _):
    is_twin = (is_rare[:, None] & ~is_rare).double()
    return (errors / (1 + is_twin.sum(1))).mean()


def with_a_clamped_gradient(errors, is_rare, _):
    errors.register_hook(lambda gradient: gradient.clamp(max=0.9))
    return (errors * (1 + 9 * is_rare)).mean()


def after_a_loop(errors, is_rare, _):
    is_known = torch.stack([~each for each in is_rare]).double()
    return (errors * (is_known / is_known.mean())).mean()


def by_task(errors, is_rare, _):
    is_known = torch.stack([is_rare, torch.ones_like(is_rare)], 1)
    return ((errors[:, None] * is_known).sum(0) / torch.tensor([1, len(errors)], device=errors.device)).sum()


def with_a_batchs_weight(errors, is_rare, _):
    weight = (~is_rare).double().sum()
    return functional.binary_cross_entropy_with_logits(errors, is_rare.double(), pos_weight=weight)


def until_all_have_converged(errors, is_rare, _):
    rest = errors * (1 + 1e3 * is_rare)
    while (rest / errors).max() > 0.1:
        rest = rest / 2
    return rest.mean()


def over_the_longest(errors, is_rare, _):
    lengths = 2 + is_rare.long()
    steps = errors[:, None] * (torch.arange(3, device=errors.device) < lengths[:, None])
    return steps[:, : lengths.max()].mean(1).mean()


def by_column(errors, is_known):
    is_known = torch.stack([is_known, torch.ones_like(is_known)], 1)
    return ((errors[:, None] * is_known).sum(0) / is_known.sum(0).clamp(min=1)).mean()


def by_repeats(errors, is_rare, _):
    ids = torch.arange(len(errors), device=errors.device) * ~is_rare
    _, kinds, counts = ids.unique(return_inverse=True, return_counts=True)
    return (errors / counts[kinds]).mean()


TERMS = {
    "a mean for each task": lambda errors, is_rare, _: by_column(errors, ~is_rare),
    "repeats": by_repeats,
    "a look-up": lambda errors, is_rare, _: (
        errors * (2 - torch.isin(1 - is_rare.int(), is_rare.int()).double())
    ).mean(),
    "a number's branch": lambda errors, is_rare, _: (errors / max(99, (errors + 200 * is_rare).max().item())).mean(),
    "a length's branch": lambda errors, is_rare, _: (errors * (1 + len(is_rare[is_rare]))).mean(),
    "the first sample's branch": lambda errors, is_rare, _: (errors * (2 if is_rare[0] else 1)).mean(),
    "a loop that ends on the largest value": until_all_have_converged,
    "padding to the longest sample": over_the_longest,
    "a scale that a branch chooses": lambda errors, is_rare, _: (errors * (0.5 if is_rare.any() else 1.0)).mean(),
    "a scale from a list": lambda errors, is_rare, _: (errors / (1 + is_rare[:, None].sum(0).tolist()[0])).mean(),
    "a rare task": by_task,
    "a class weight from the batch": with_a_batchs_weight,
    "a softmax over the batch": lambda errors, is_rare, _: (errors - is_rare * errors.log_softmax(0)).mean(),
    "a neighbour": lambda errors, is_rare, _: (errors + is_rare * errors.roll(1, 0)).mean(),
    "a total after a loop over the samples": after_a_loop,
    "a rare class's mean": lambda errors, is_rare, _: (errors * is_rare).sum() / is_rare.sum().clamp(min=1),
    "its chosen rows": lambda errors, is_rare, _: errors[is_rare].sum() / max(int(is_rare.sum()), 1),
    "a product with its mask": lambda errors, is_rare, _: errors @ is_rare.double(),
    "a sum that warms up": lambda errors, _, model: (max(model.global_step - 8, 0) / 50 * errors).sum(),
    "a mask by its mean": lambda errors, is_rare, _: (errors * (~is_rare / (~is_rare).double().mean())).mean(),
    "a capacity": capped,
    "pairs": weighted_by_repeats,
    "a hook": with_a_clamped_gradient,
}


@pytest.mark.parametrize(("size", "name"), slow_after(len(TERMS) + 5, itertools.product([None, 3], TERMS)))
def test_a_term_that_shows_only_later(name, size):
    assert_exact(training(with_term(TERMS[name])), CALLS, 2, in_pieces(size))


MEANS_UNDER_A_MASK = {
    "a quotient": lambda errors, is_known: (errors * is_known).sum() / is_known.sum(),
    "a little more": lambda errors, is_known: (errors * is_known).sum() / (is_known.double().sum() + 1e-8),
    "a mean": lambda errors, is_known: (errors * is_known).mean() / is_known.double().mean(),
    "columns": by_column,
    "NaN": lambda errors, is_known: errors.where(is_known, math.nan).nanmean(),
    "the outputs": lambda errors, is_known: errors[errors + 200 * ~is_known < 99].mean(),
    "a selection": lambda errors, is_known: errors[is_known].mean(),
    "ignored targets": lambda errors, is_known: functional.nll_loss(errors[:, None], -100 * ~is_known),
    "Python numbers": lambda errors, is_known: (errors * is_known).sum().item() / is_known.sum().item(),
}


@pytest.mark.parametrize("name", MEANS_UNDER_A_MASK)
def test_a_logged_mean_under_a_mask_that_is_mostly_true(name):
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            loss = super().criterion(logits, labels, batch)
            self.log("known", MEANS_UNDER_A_MASK[name](logits[:, 0].detach(), batch[2] != 43), on_epoch=True)
            return loss

    assert_exact(training(Model), CALLS, because="masks")


class LogsItsLossInBits(Classifier):
    def criterion(self, logits, labels, batch):
        loss = super().criterion(logits, labels.masked_fill(batch[2] == 43, -100), batch)
        self.log("bits", loss / math.log(2), on_epoch=True)
        return loss


class LogsUnderTheMaskOfItsLoss(Classifier):
    def criterion(self, logits, labels, batch):
        logits, labels = logits[batch[2] != 43], labels[batch[2] != 43]
        self.log("first", logits[:, 0].mean(), on_epoch=True)
        return super().criterion(logits, labels, batch)


class LogsItsLossPlusAMean(Classifier):
    def criterion(self, logits, labels, batch):
        loss = super().criterion(logits, labels.masked_fill(batch[2] == 43, -100), batch)
        self.log("sum", self.added(loss, logits.square().mean()), on_epoch=True)
        return loss

    def added(self, loss, other):
        return loss + other


class AddsThemInPython(LogsItsLossPlusAMean):
    def added(self, loss, other):
        return loss.item() + other.item()


@pytest.mark.parametrize(
    "mixin", [LogsItsLossInBits, LogsUnderTheMaskOfItsLoss, LogsItsLossPlusAMean, AddsThemInPython]
)
def test_a_logged_mean_with_the_divisor_of_the_loss(mixin):
    assert_one_answer(training(mixin))


@FORMS
@pytest.mark.parametrize("ignored", [range(40, 44), range(40, 48)], ids=["half", "all"])
def test_a_batch_whose_targets_are_ignored_so_that_a_divisor_is_zero(ignored, size):
    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            is_ignored = (batch[2] >= ignored.start) & (batch[2] < ignored.stop)
            return functional.cross_entropy(self(batch[0]), self.labels(batch).masked_fill(is_ignored, -100))

    assert_one_answer(training(Model), strategy=in_pieces(size))


def test_a_layer_that_chooses_by_all_of_its_rows():
    class Scaling(Switched):
        def forward(self, x):
            return self.net(x / 255 if x.max() > 50 else x)

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = Scaling()

        def loss(self, batch):
            return self.net(batch[0] + 99 * (batch[2][:, None] == 43)).square().mean().sqrt()

    assert_exact(training(Model), CALLS)


def test_reads_that_cannot_reach_the_samples_leave_the_step_divided():
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            assert labels.max().item() < 3
            if logits.isnan().any():
                raise ValueError("NaN")
            wanted = functional.one_hot(labels, 3)
            self.log("accuracy", torchmetrics.functional.accuracy(logits, labels, "multiclass", num_classes=3))
            loss = -torch.distributions.Normal(logits, 1.0).log_prob(wanted).mean()
            self.log("right", (logits[:, 0] < 99).sum().item() / len(labels))
            return None if loss.isnan() else loss

    assert_exact(training(Model), STEP, tolerance=1e-6)


def test_a_penalty_a_mean_and_an_accuracy_of_zero_leave_the_step_divided():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.zeros(3, dtype=torch.float64))

        def criterion(self, logits, labels, batch):
            self.log("accuracy", (labels < 0).double().mean())
            extra = self.scale.square().sum() + (logits.abs() - 50).relu().mean()
            return super().criterion(logits * self.scale.exp(), labels, batch) + extra

    assert_exact(training(Model), STEP)


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.centers, self.options = dense(4, 3), False, SimpleNamespace(centers=False)

    def forward(self, x, share=0.0):
        x = x - x.mean(0) if self.centers or self.options.centers else x
        return self.net(x + share * x.mean(0) if share else x)


class Rooted(Classifier):
    def __init__(self):
        super().__init__()
        self.net = Switched()

    def criterion(self, *args):
        return super().criterion(*args).sqrt()


class WithAnotherNumber(Rooted):
    def forward(self, x):
        return self.net(x, 0.0) + self.net(x, 0.3)


class WithAFlag(Rooted):
    def on_train_batch_start(self, batch, batch_idx):
        self.net.centers = batch_idx >= 9


class WithAnOption(Rooted):
    def on_train_batch_start(self, batch, batch_idx):
        self.net.options.centers = batch_idx >= 9


class WithAHook(Rooted):
    def loss(self, batch):
        if self.global_step % 6 != 5:
            return super().loss(batch)
        features = []
        with self.net.net[0].register_forward_hook(lambda *call: features.append(call[2])):
            return super().loss(batch) + features[0].square().mean()


class NotingGradients(Classifier):
    def __init__(self):
        super().__init__()
        self.net[2].register_full_backward_hook(self.note)

    def note(self, layer, of_inputs, of_outputs):
        self.kept.append(of_outputs[0].norm())


class Renormalizing(Classifier):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 4, max_norm=3.0).double()

    def loss(self, batch):
        return self.net(self.table(batch[2] % 40)).square().mean()


@FORMS
@pytest.mark.parametrize(
    "mixin", [WithAnotherNumber, WithAFlag, WithAnOption, WithAHook, NotingGradients, Renormalizing]
)
def test_a_call_that_differs_from_the_rehearsed_one(mixin, size):
    assert_exact(training(mixin), CALLS, 2, in_pieces(size))


def test_a_layer_with_a_new_setting_in_each_step_is_not_rehearsed_in_each():
    class Tagging(Rooted):
        def on_train_batch_start(self, batch, batch_idx):
            self.net.tag = f"step {batch_idx}"

    assert_exact(training(Tagging, lambda: loader(4096, 32), max_epochs=1), CALLS, most_work=0.9)


def test_the_last_epoch_of_weight_averaging_trains_nothing_in_pieces():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.unused = nn.BatchNorm1d(4).double()  # it brings about that epoch

    def callbacks():
        return [pl.callbacks.StochasticWeightAveraging(0.01, 2, 1, device=None)]

    assert_one_answer(training(Model, lambda: loader(24, 12), max_epochs=4, callbacks=callbacks), strategy=in_pieces(3))


def test_a_metric_that_has_kept_the_graph_of_an_undivided_step_leaves_the_next_epoch_divided():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.metric = torchmetrics.CosineSimilarity("mean")

        def criterion(self, logits, labels, batch):
            self.log("similarity", self.metric(logits, batch[0][:, :3]), on_epoch=True)
            return super().criterion(logits, labels, batch)

    assert_exact(training(Model, lambda: loader(25, 12)), STEP, tolerance=1e-6)


def test_a_weight_that_a_hook_resizes():
    class Widening(Classifier):
        def on_train_epoch_start(self):
            for each in self.net[2].parameters() if self.current_epoch else ():
                each.data, each.grad = torch.cat([each.data] * 2), None
            self.trainer.optimizers[0].state.clear()

    assert_exact(training(Widening), STEP)


# Loaders with a state


class Cursor(Dataset):
    def __init__(self, count):
        self.rows, self.place = rows(count), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.place = (self.place + 5) % (len(self) - 1)
        return self.rows[self.place]


class Alternating(Cursor):
    def __init__(self, count):
        super().__init__(count)
        self.visits = [0] * count

    def __getitem__(self, index):
        self.visits[index] += 1
        x, *rest = self.rows[index]
        return x * (-1) ** self.visits[index], *rest


class Caching(Cursor):
    def __init__(self, count):
        super().__init__(count)
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, self.rows[index])


class Vocabulary:
    def __init__(self):
        self.numbers = {}

    def __call__(self, samples):
        x, y, words = default_collate(samples)
        numbers = [self.numbers.setdefault(int(word) % 20, len(self.numbers)) for word in words]
        return x + torch.tensor(numbers)[:, None] / 20, y, words


@FORMS
@pytest.mark.parametrize(("kind", "way"), [(Cursor, CALLS), (Alternating, CALLS), (Caching, STEP)])
def test_a_dataset_that_changes_as_it_is_read(kind, way, size):
    assert_exact(training(Classifier, lambda: DataLoader(kind(96), 8, shuffle=True)), way, 2, in_pieces(size))


@FORMS
def test_a_vocabulary_that_grows_in_collating(size):
    program = training(Classifier, lambda: loader(96, 8, shuffle=True, collate_fn=Vocabulary()))
    assert_exact(program, CALLS, 2, in_pieces(size))


# Ranks that hold different values


class Annealing(Regression):
    scale = 1.0

    def loss(self, batch):
        return functional.mse_loss(self(batch[0]), batch[1] * self.scale)

    def on_validation_epoch_end(self):
        self.log("scale", self.scale)
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self.scale /= 2


class Numbering(Annealing):
    def setup(self, stage):
        self.scale = 1.0 + self.global_rank  # as from the order of a set of strings


@FORMS
@pytest.mark.parametrize("mixin", [Annealing, Numbering])
def test_rank_0_alone_counts_where_the_ranks_differ(mixin, size):
    program = fitting(mixin, lambda: loader(24, 8), lambda: loader(12, 4), num_sanity_val_steps=0)
    assert_one_answer(program, strategy=in_pieces(size), warns=["different losses for the same samples"])


def test_samples_that_differ_between_the_ranks_are_noticed_while_the_weights_are_zero():
    class Model(Regression):
        def setup(self, stage):
            for weight in self.parameters():
                weight.data.zero_().add_(weight.dim() == 1)
            self.data = loader(24, 8)
            self.data.dataset.tensors[0].add_(self.global_rank)  # as ids from a set of strings would

        def train_dataloader(self):
            return self.data

    assert_one_answer(fitting(Model), warns=["load different values"])


@FORMS
@pytest.mark.parametrize("workers", [0, 1])
def test_evaluation_samples_that_each_rank_has_in_another_order(workers, size):
    class Model(Regression):
        def val_dataloader(self):
            order = np.random.default_rng(self.global_rank).permutation(23)  # as of a set of names
            return DataLoader(Subset(rows(23), order.tolist()), 4, num_workers=workers)

    program = fitting(Model, lambda: loader(24, 8), max_epochs=2)
    assert_one_answer(program, strategy=in_pieces(size), warns=["different samples for the same indices"])


def test_so_are_those_of_different_sizes_in_batches_of_one():
    class Model(Regression):
        def test_dataloader(self):
            order = np.random.default_rng(self.global_rank).permutation(9)
            return DataLoader([rows(9)[: size + 1] for size in order], 1)

    program = evaluating("test", Model, lambda: None)
    assert_one_answer(program, warns=["different samples for the same indices"])


def test_a_later_evaluation_of_such_a_model_is_rank_0s_too():
    class Model(Numbering):
        pass

    def program(make_trainer):
        make_trainer(num_sanity_val_steps=0).fit(model := build(pl, Model), loader(24, 8), loader(12, 4))
        return make_trainer().validate(model, loader(12, 4), verbose=False)

    assert_one_answer(program, warns=["different losses", "different values in an earlier fit"])


class Calibrating(Regression):
    threshold = 0.0

    def validation_step(self, batch, batch_idx):
        self.log("above", (self(batch[0]) > self.threshold).double().mean())

    def on_validation_epoch_end(self):
        self.log("threshold", self.threshold, sync_dist=True)

    @pl.utilities.rank_zero_only
    def on_train_epoch_end(self):
        self.threshold += 0.3


class Ordering(Regression):
    def setup(self, stage):
        self.net.costs = {"miss": torch.tensor(1.0 + self.global_rank)}  # as from the order of a set of strings

    def validation_step(self, batch, batch_idx):
        self.log("cost", self.loss(batch) * self.net.costs["miss"])


@FORMS
@pytest.mark.parametrize(("mixin", "name"), [(Calibrating, "`model.threshold`"), (Ordering, "`model.net.costs.miss`")])
def test_a_value_that_differs_and_that_only_evaluation_uses(mixin, name, size):
    program = fitting(mixin, lambda: loader(24, 8), lambda: loader(24, 4))
    assert_one_answer(program, strategy=in_pieces(size), warns=[name])


def test_noise_from_a_datasets_own_generator_is_no_such_difference():
    class Noisy(Cursor):
        def __getitem__(self, index):
            x, *rest = self.rows[index]
            return x + self.generator.normal(), *rest

    class Loading(Regression):
        def train_dataloader(self):
            (dataset := Noisy(24)).generator = np.random.default_rng()
            return DataLoader(dataset, 8)

    with ways_taken() as lines:
        assert run(fitting(Loading), 2)[1] == []
    assert [line.startswith(STEP) for line in lines] == [True]


@needs_sharding
def test_a_sharded_model_on_ranks_that_differ_is_refused():
    with pytest.raises(RuntimeError, match="different losses for the same samples"):
        run(fitting(Numbering, lambda: loader(24, 8)), 2, TuneFSDPStrategy)


# Evaluation


class Decaying(torchmetrics.Metric):
    def __init__(self, decay):
        super().__init__()
        self.decay = decay
        self.add_state("total", torch.tensor(0.0), "sum")

    def update(self, values):
        self.total = self.decay * self.total + values.sum()

    def compute(self):
        return self.total


def counting(make, hook="validation"):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.metric = make()

        def loss(self, batch):
            if self.training == (hook == "train"):
                self.metric.update(batch[1].mean().float())
            return super().loss(batch)

    def log(self):
        self.log("metric", self.metric.compute())

    return type("Counting", (Model,), {f"on_{hook}_epoch_end": log})


@pytest.mark.parametrize(
    ("make", "hook", "warns"),
    [
        (lambda: torchmetrics.RunningMean(3), "train", []),
        (lambda: torchmetrics.RunningMean(3), "validation", ["model.metric"]),
        (lambda: Decaying(0.5), "validation", ["model.metric"]),
        (lambda: Decaying(1.0), "validation", []),
    ],
)
def test_a_metric_that_depends_on_the_order_of_its_updates(make, hook, warns):
    program = fitting(counting(make, hook), lambda: loader(40, 8), lambda: loader(27, 4))
    assert_one_answer(program, warns=warns, tolerance=1e-6)


def test_a_metric_is_tried_out_until_it_counts_something_and_on_copies_of_its_arguments():
    class Telling(Decaying):
        def update(self, values, tell):
            super().update(values)
            tell(len(values))

    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.metric, self.told = Telling(0.5), []

        def validation_step(self, batch, batch_idx):
            self.metric.update(batch[1].float() * (batch_idx > 1), self.told.append)
            self.log("metric", self.metric)

    program = evaluating("validate", Model, lambda: loader(27, 4), ["told"])
    assert_one_answer(program, warns=["model.metric"], tolerance=1e-6)


class Records(torchmetrics.Metric):
    """torchmetrics cannot hash it while it holds a dict, and so torch cannot list the layers of its model."""

    def __init__(self):
        super().__init__()
        self.add_state("rows", [], None)

    def update(self, values):
        self.rows.append({"total": values.sum().item()})

    def compute(self):
        return torch.tensor(sum(at * row["total"] for at, row in enumerate(self.rows)))


@FORMS
@pytest.mark.parametrize("warns", [[], ["model.seen"]], ids=["divided", "undivided"])
def test_a_metric_with_dicts_in_its_state(warns, size):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.metric, self.seen = Records(), 0

        def validation_step(self, batch, batch_idx):
            self.seen += len(warns)
            self.metric.update(self(batch[0]))

        def on_validation_epoch_end(self):
            self.log("metric", self.metric.compute())
            self.metric.reset()

    program = fitting(Model, lambda: loader(24, 8), lambda: loader(27, 6))
    assert_one_answer(program, strategy=in_pieces(size), warns=warns, tolerance=1e-6)


def test_the_gradient_of_a_weight_in_validation():
    class Adapting(Regression):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                self.log("slope", torch.autograd.grad(self.loss(batch), self.net[2].weight)[0].sum())

    assert_one_answer(evaluating("validate", Adapting, lambda: loader(27, 4), inference_mode=False))
