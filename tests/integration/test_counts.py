"""Steps that are plain means in every rehearsal, and not in the sixth batch, for what its data holds."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torchmetrics.functional import accuracy, precision

from lightning_tune_dp import TuneFSDPStrategy
from tests.marks import slow_after
from tests.models import loader
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces, needs_sharding
from tests.steps import Classifier
from tests.ways import CALLS, NOTHING, STEP, assert_exact

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def training(criterion):
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            return criterion(self, logits, labels, batch[2])

    return fitting(Model, lambda: loader(48, 8), keep=["kept"], max_epochs=1, limit_val_batches=0)


def positives_among(rows):
    """Rank 0 has none in the sixth batch."""
    return (rows % 2 + 1.0) * (rows // 4 != 10)


def is_rare(rows):
    """Each rank has one in the sixth batch."""
    return (rows == 41) | (rows == 45)


def clamped(_, logits, labels, rows):
    return logits.square().sum() / positives_among(rows).sum().clamp(min=1.5) / 4


def clamped_out_of_sight(_, logits, labels, rows):
    return logits.square().sum() / max(1, len(torch.nonzero((rows % 3 > 0) & (rows // 4 != 10)))) / 4


def clamped_in_every_rehearsal(_, logits, labels, rows):
    return logits.square().sum() / is_rare(rows).sum().clamp(min=1) / 8


def kept_from_zero_by_a_sum(_, logits, labels, rows):
    count = positives_among(rows).sum()
    return logits.square().sum() / (count + (count == 0)) / 4


def tasks_in_a_vector(_, logits, labels, rows):
    terms = [functional.cross_entropy(logits, each) for each in (labels, labels.masked_fill(rows == 43, -100))]
    return (torch.stack(terms) * logits.new_tensor([1, 0.5])).sum()


def written_into_a_vector(_, logits, labels, rows):
    terms = logits.new_zeros(2)
    terms[0] = (logits[:, 0] + 40 * (rows == 41)).mean().clamp(max=6)
    terms[1] = logits.square().mean()
    return terms.sum()


def branch_on_a_sum(_, logits, labels, rows):
    loss = logits.square().sum() / 8
    return loss if is_rare(rows).sum() < 2 else 0.5 * loss


def branch_on_a_number(_, logits, labels, rows):
    loss, spread = logits.square().mean(), is_rare(rows).double().norm().item()
    is_wide = spread > 1.2
    return 0.5 * loss if is_wide else loss


def branch_on_two_means(_, logits, labels, rows):
    loss = logits.square().mean()
    return 0.5 * loss if ((rows == 41).double().mean() > 0) & ((rows == 45).double().mean() > 0) else loss


def branch_on_a_length(_, logits, labels, rows):
    loss, rare = logits.square().mean(), logits[is_rare(rows)]
    return loss + torch.pdist(rare).mean() if len(rare) >= 2 else loss


def gated_by_a_count(_, logits, labels, rows):
    return logits.square().mean() * (is_rare(rows).sum() < 2)


def capped(_, logits, labels, rows):
    weights = rows % 2 + 1.0 + 4 * is_rare(rows)
    return (logits[:, 0].square() * weights).sum() / weights.sum().clamp(max=16)


def divided_by_a_vector_of_one(_, logits, labels, rows):
    return (logits[:, 0].square() * (rows != 43)).sum() / (rows != 43).sum(0, keepdim=True)


def with_a_capacity(_, logits, labels, rows):
    return logits[torch.where((rows % 4 == 0) | (rows // 8 == 5))[0][:5]].square().sum() / 8


def filled_forward(_, logits, labels, rows):
    return logits[torch.where(rows == 44, 0, torch.arange(len(rows)).to(rows)).cummax(0)[0]].square().mean()


def mean_in_numpy(self, logits, labels, rows):
    self.kept.append(logits.numpy(force=True)[rows.numpy(force=True) != 43].mean())
    return logits.square().mean()


def mean_from_numpy_in_percent(self, logits, labels, rows):
    self.kept.append(100 * torch.from_numpy(logits.numpy(force=True)[rows.numpy(force=True) != 43].mean(0)).mean())
    return logits.square().mean()


def mean_under_a_second_mask(self, logits, labels, rows):
    is_known = rows % 4 != 1
    self.kept.append(logits.detach()[is_known & (rows != 43)].mean())
    return logits[is_known].square().sum() / logits[is_known].numel()


def mean_that_equals_a_weighted_loss(self, logits, labels, rows):
    labels = (rows == 41).long()
    self.kept.append(functional.cross_entropy(logits.detach(), labels, reduction="none").mean())
    return functional.cross_entropy(logits, labels, logits.new_tensor([1, 10, 1]))


def flag_of_a_count(self, logits, labels, rows):
    self.kept.append((is_rare(rows).sum() >= 2).double())
    return logits.square().mean()


def clamped_in_python(self, logits, labels, rows):
    loss = (logits[:, 0] + 10 * (rows == 41)).square().mean() / 20
    self.kept.append(min(loss.item(), 1))
    return loss


def lengths_of(rows):
    """The longest of rank 1 is shorter only in the sixth batch."""
    return 3 - ((rows % 4 == 2) | (rows // 4 == 11)).long()


def cut_to_the_longest(_, logits, labels, rows):
    return logits[:, : max(lengths_of(rows))].square().mean(1).mean()


def scaled_in_numpy(_, logits, labels, rows):
    return (logits / max(1.0, 3.0 * is_rare(rows).numpy(force=True).sum())).square().mean()


def with_a_repeat(rows):
    """Each rank has one of the two in the sixth batch."""
    return rows.where(rows != 45, 41)


def distinct_in_python(self, logits, labels, rows):
    self.kept.append(len(set(with_a_repeat(rows).tolist())))
    return logits.square().mean()


def distinct(values):
    seen = set()
    for each in values:
        seen.add(each)
    return len(seen)


def logs_a_count_from_a_helper(self, logits, labels, rows):
    self.log("users", float(distinct(with_a_repeat(rows).tolist())), on_epoch=True, reduce_fx="sum")
    return logits.square().mean()


def divided_by_a_count_from_a_helper(_, logits, labels, rows):
    total = logits.square().sum()
    return total / distinct(with_a_repeat(rows).tolist())


def distinct_items(self, logits, labels, rows):
    self.kept.append(len({each.item() for each in with_a_repeat(rows)}))
    return logits.square().mean()


def padded_by_hand(_, logits, labels, rows):
    masks = torch.arange(3, device=rows.device) < 3 - (rows[:, None] // 4 == 11).long()
    chosen = [each[mask] for each, mask in zip(logits, masks, strict=True)]
    longest = max(len(each) for each in chosen)
    return torch.stack([functional.pad(each, (0, longest - len(each))) for each in chosen]).mean(1).square().mean()


def drop_repeats(groups, weights):
    for at, group in enumerate(groups):
        weights[at] *= group not in groups[:at]


def weighted_by_a_helper(_, logits, labels, rows):
    weights = torch.ones_like(logits)
    drop_repeats(with_a_repeat(rows).tolist(), weights)
    return (weights * logits.square()).mean()


def count_that_is_compared_in_python(self, logits, labels, rows):
    loss = logits.square().mean()
    self.kept.append(is_rare(rows).sum().item() >= 2)
    return loss


def scaled_between_two_loops(_, logits, labels, rows):
    logits = torch.stack([each.flip(0) for each in logits]) / (3.0 * (rows == 41)).max().clamp(min=1)
    return torch.stack([each.square().mean() for each in logits]).mean()


def with_a_capacity_from_the_end(_, logits, labels, rows):
    return logits[torch.where((rows % 4 == 0) | (rows // 8 == 5))[0][-5:]].square().sum() / 8


def with_a_capacity_by_rank(_, logits, labels, rows):
    is_chosen = (rows % 4 == 0) | (rows // 8 == 5)
    return (logits[:, 0].square() * is_chosen * ((~is_chosen * 100 + rows).argsort().argsort() < 5)).mean()


def decoded_until_all_have_ended(self, logits, labels, rows):
    loss, decoded = logits.square().mean(), [logits.detach()]
    while not (len(decoded) >= 3 + 2 * (rows == 41)).all():
        decoded.append(decoded[-1].cos())
    self.kept.append(decoded[-1].mean())
    return loss


def precision_while_all_are_predicted(self, logits, labels, rows):
    is_predicted = (logits[:, 0] < 100) & (rows != 43)
    self.log("precision", precision(is_predicted, rows % 3 == 0, "binary"), on_epoch=True)
    return logits.square().mean()


CASES = [
    precision_while_all_are_predicted,
    *(logs_a_count_from_a_helper, divided_by_a_count_from_a_helper, distinct_items, padded_by_hand),
    *(distinct_in_python, weighted_by_a_helper, count_that_is_compared_in_python),
    *(scaled_between_two_loops, cut_to_the_longest, decoded_until_all_have_ended),
    *(clamped, clamped_out_of_sight, clamped_in_every_rehearsal, tasks_in_a_vector, written_into_a_vector),
    *(branch_on_a_sum, branch_on_a_number, mean_in_numpy, mean_under_a_second_mask, mean_that_equals_a_weighted_loss),
    *(flag_of_a_count, clamped_in_python, branch_on_two_means, branch_on_a_length, gated_by_a_count, capped),
    *(with_a_capacity, filled_forward, divided_by_a_vector_of_one, mean_from_numpy_in_percent, kept_from_zero_by_a_sum),
    *(scaled_in_numpy, with_a_capacity_from_the_end, with_a_capacity_by_rank),
]


@pytest.mark.parametrize("criterion", slow_after(22, CASES))
def test_one_answer(criterion):
    assert_one_answer(training(criterion), tolerance=1e-7)


@needs_sharding
def test_a_sharded_steps_branch_is_seen_too():
    assert_exact(training(branch_on_a_sum), NOTHING, strategy=TuneFSDPStrategy, because="into Python")


def test_an_accuracy_under_the_mask_of_the_loss_leaves_the_step_divided():
    def criterion(self, logits, labels, rows):
        labels = labels.masked_fill(rows % 3 == 1, -100)
        self.log("by hand", (logits.argmax(1)[labels != -100] == labels[labels != -100]).double().mean())
        self.log("accuracy", accuracy(logits, labels, "multiclass", num_classes=3, ignore_index=-100))
        return functional.cross_entropy(logits, labels)

    assert_exact(training(criterion), STEP, tolerance=1e-7)


def test_looks_at_means_and_extremes_leave_the_step_divided():
    def criterion(self, logits, labels, rows):
        first = functional.mse_loss(logits, torch.zeros_like(logits))
        self.log("first", first.item())
        total = logits.abs().sum()
        loss = first + total / len(rows)
        self.kept.extend(rows.tolist())
        self.log("accuracy", (logits.argmax(1) == labels).sum().item() / len(rows))
        is_usual = math.isfinite(loss.item()) and first < 50 and torch.isfinite(total) and not is_rare(rows).all()
        return loss if is_usual else 0.5 * loss

    assert_exact(training(criterion), STEP, tolerance=1e-7)


class LastOfThePadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.GRU(1, 3, batch_first=True).double(), nn.Linear(3, 3).double()

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False)
        return self.head(rnn.pad_packed_sequence(self.layer(packed)[0], batch_first=True)[0][:, -1])


class PaddingByAList(LastOfThePadding):
    def forward(self, x, lengths):
        lengths = lengths.tolist()
        packed = self.layer(rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False))[0]
        return self.head(rnn.pad_packed_sequence(packed, batch_first=True, total_length=lengths[0])[0][:, -1])


class PaddingInAHelper(LastOfThePadding):
    def forward(self, x, lengths):
        return self.head(self.encode(x, lengths.tolist())[:, -1])

    def encode(self, x, lengths):
        packed = self.layer(rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False))[0]
        return rnn.pad_packed_sequence(packed, batch_first=True, total_length=max(lengths))[0]


class PaddingByTheNumberOfTimes(LastOfThePadding):
    def forward(self, x, lengths):
        packed = self.layer(rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False))[0]
        return self.head(rnn.pad_packed_sequence(packed, True, total_length=len(packed.batch_sizes))[0][:, -1])


@pytest.mark.parametrize("network", [LastOfThePadding, PaddingByAList, PaddingInAHelper, PaddingByTheNumberOfTimes])
@pytest.mark.parametrize("is_a_root", [False, True], ids=["the step", "its calls"])
def test_padding_that_counts_and_that_is_shorter_only_in_one_part(is_a_root, network):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = network()

        def loss(self, batch):
            loss = self.net(batch[0], 4 - (batch[2].cpu() // 4 == 11).long()).square().mean()
            return loss.sqrt() if is_a_root else loss

    assert_one_answer(fitting(Model, lambda: loader(48, 8), max_epochs=1, limit_val_batches=0))


def test_padding_that_has_been_seen_to_count_stays_untried_after_a_flag_has_changed():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = LastOfThePadding()

        def on_validation_batch_start(self, batch, batch_idx):
            self.net.is_first = batch_idx == 0

        def validation_step(self, batch, batch_idx):
            is_short = (batch[2] < 4) | (batch[2] // 4 == 11)
            self.log("loss", self.net(batch[0], 4 - is_short.long().cpu()).square().mean().sqrt())

    program = evaluating("validate", Model, lambda: loader(48, 16))
    assert_one_answer(program, 1, strategy=in_pieces(4))


@pytest.mark.parametrize(("is_masked", "way"), [(False, CALLS), (True, STEP)])
def test_a_maximum_over_padding_that_is_rarely_the_largest(is_masked, way):
    def criterion(self, logits, labels, rows):
        lengths = 3 - (rows.cpu() % 8 < 4).long()
        packed = rnn.pack_padded_sequence(logits.sigmoid() - 2.0 * (rows == 41)[:, None], lengths, True, False)
        padded = rnn.pad_packed_sequence(packed, batch_first=True)[0]
        return (padded.masked_fill(padded == 0, -9) if is_masked else padded).amax(1).mean()

    assert_exact(training(criterion), way)


def test_a_call_whose_samples_affect_each_other_is_not_divided_along_its_time():
    class Smoothing(nn.Linear):
        def forward(self, x):
            is_single = len(x) < 3  # so that a rehearsal along the samples fails
            return super().forward(x + functional.pad(x, (0, 0, 1, 0))[:, :-1] * (2 if is_single else 1))

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = Smoothing(4, 1).double()

        def loss(self, batch):
            left_padded = batch[0][:, None] * (torch.arange(7) >= 2)[:, None].to(batch[0])
            return self.net(left_padded).square().mean().sqrt()

    assert_one_answer(fitting(Model, lambda: loader(8, 8), max_epochs=1, limit_val_batches=0), warns=[NOTHING])


@pytest.mark.parametrize("samples", [8, 24], ids=["fewer samples than times", "as many"])
def test_a_call_with_its_time_first_and_a_mask_from_lengths(samples):
    class Masking(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(x) * (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = Masking(4, 1).double()

        def loss(self, batch):
            times = torch.arange(24).to(batch[0])[:, None, None]
            return self.net((batch[0] + times).sin(), 24 - batch[2] % 8 * (batch[2] >= samples)).square().mean().sqrt()

    assert_one_answer(fitting(Model, lambda: loader(3 * samples, samples), max_epochs=1, limit_val_batches=0))


def packed_by_a_list(_, logits, labels, rows):
    packed = rnn.pack_padded_sequence(logits, lengths_of(rows).tolist(), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(packed, batch_first=True, total_length=3)[0].square().mean()


def packed_by_a_list_with_a_name(_, logits, labels, rows):
    lengths = lengths_of(rows)
    lengths = lengths.tolist()
    packed = rnn.pack_padded_sequence(logits, lengths=lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(packed, batch_first=True, total_length=3)[0].square().mean()


@pytest.mark.parametrize("criterion", [packed_by_a_list, packed_by_a_list_with_a_name])
def test_lengths_that_go_back_to_torch_as_a_list_leave_the_step_divided(criterion):
    assert_exact(training(criterion), STEP)


def test_rows_that_are_only_kept_before_the_loss_leave_the_step_divided():
    def criterion(self, logits, labels, rows):
        numbers = rows.tolist()
        self.kept.extend(numbers)
        return logits.square().mean()

    assert_exact(training(criterion), STEP)


def test_a_call_that_pads_to_a_fixed_length_is_divided():
    class Network(LastOfThePadding):
        def forward(self, x, lengths):
            packed = self.layer(rnn.pack_padded_sequence(x[..., None], lengths, True, False))[0]
            return self.head(rnn.pad_packed_sequence(packed, True, total_length=x.shape[1])[0].mean(1))

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = Network()

        def loss(self, batch):
            return self.net(batch[0], 1 + batch[2].cpu() % 4).square().mean().sqrt()

    program = fitting(Model, lambda: loader(48, 8), max_epochs=1, limit_val_batches=0)
    assert_exact(program, CALLS, because="`model.net` (100%")


def test_kept_losses_that_come_to_set_a_threshold():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.losses = []

        def threshold(self):
            return np.percentile(self.losses[-16:], 80)

        def criterion(self, logits, labels, batch):
            each = logits.tanh().square().mean(1) + batch[2] * (batch[2] % 16 >= 8)  # none that is rehearsed is dropped
            self.losses.extend(each.tolist())
            return (each * (each < self.threshold())).mean() if self.global_step >= 4 else each.mean()

    assert_one_answer(fitting(Model, lambda: loader(96, 16), max_epochs=2, limit_val_batches=0))


def test_a_length_that_comes_back_by_an_attribute():
    class Model(Classifier):
        def measure(self, lengths):
            self.length = max(lengths)

        def criterion(self, logits, labels, batch):
            self.measure(lengths_of(batch[2]).tolist())
            return logits[:, : self.length].square().mean(1).mean()

    assert_one_answer(fitting(Model, lambda: loader(48, 8), max_epochs=1, limit_val_batches=0))


MEANS = {
    "clamped": lambda errors, is_kept: (errors * is_kept).sum() / is_kept.sum().clamp(min=1),
    "in place": lambda errors, is_kept: (errors * is_kept).sum().div_(is_kept.sum()),
    "by a reciprocal": lambda errors, is_kept: (errors * is_kept).sum() * is_kept.double().sum().reciprocal(),
    "by column": lambda errors, is_kept: errors[is_kept, None].expand(-1, 2).mean(0).sum(),
}


@pytest.mark.parametrize("name", MEANS)
def test_an_evaluation_in_pieces_of_which_one_has_nothing_to_count(name):
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            is_kept = (batch[2] // 4 != 11) & ((batch[2] % 4 != 1) | (name != "clamped"))
            self.log("error", MEANS[name](self(batch[0])[:, 0], is_kept))

    assert_one_answer(evaluating("validate", Model, lambda: loader(48, 16)), strategy=in_pieces(4), tolerance=1e-7)


def test_a_prediction_in_pieces_of_the_places_of_some_samples():
    class Model(Classifier):
        def predict_step(self, batch, batch_idx):
            return torch.where((batch[2] % 16 == 0) | is_rare(batch[2]))[0]

    assert_one_answer(evaluating("predict", Model, lambda: loader(48, 16)), strategy=in_pieces(4))


@needs_sharding
def test_a_sharded_encoder_evaluates_with_zeros_at_the_padded_places():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).double()

        def validation_step(self, batch, batch_idx):
            is_padding = torch.arange(3, device=self.device) >= 3 - batch[2][:, None] % 2
            self.log("mean", self.net(batch[0][:, None].repeat(1, 3, 1), src_key_padding_mask=is_padding).abs().mean())

    assert_one_answer(evaluating("validate", Model, lambda: loader(16, 4)), strategy=TuneFSDPStrategy)


def test_an_evaluation_in_pieces_with_a_softmax_over_rare_samples():
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            errors, is_chosen = self(batch[0])[:, 0], (batch[2] % 16 == 0) | is_rare(batch[2])
            self.log("error", (errors[is_chosen].softmax(0) * errors[is_chosen]).sum())

    assert_one_answer(evaluating("validate", Model, lambda: loader(48, 16)), strategy=in_pieces(4))
