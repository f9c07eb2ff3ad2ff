"""Any training step gives a plain Trainer's answer, and its work is divided."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.autograd import forward_ad
from torch.utils.data import DataLoader, default_collate

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from lightning_tune_dp._lightning.step.rehearsal import verdicts
from tests import steps
from tests.models import ACCELERATOR, Regression, build, loader, rows, trainer_for
from tests.one_device import (
    assert_one_answer,
    evaluating,
    fitting,
    in_pieces,
    needs_a_device_for_each_rank,
    needs_sharding,
    run,
)
from tests.steps import STEPS, Classifier, dense
from tests.ways import CALLS, NOTHING, STEP, assert_exact

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
FORMS = pytest.mark.parametrize(("ranks", "size"), [(3, None), (2, 4)], ids=["slices", "pieces"])


def training(mixin, data=lambda: loader(64, 16), **options):
    return fitting(mixin, data, keep=["kept"], **{"max_epochs": 2, "limit_val_batches": 0} | options)


@FORMS
@pytest.mark.parametrize("name", STEPS)
def test_a_step(name, ranks, size):
    mixin, way, because = STEPS[name]
    assert_exact(
        training(mixin), way, ranks, in_pieces(size), because=because, tolerance=1e-7 if name == "Bookkeeping" else 1e-9
    )


@pytest.mark.parametrize("name", ["ByClass", "TwoTowers", "Adversarial"])
@pytest.mark.parametrize("size", [None, 8])
def test_rank_0_does_well_under_all_of_the_work(name, size):
    mixin, way, _ = STEPS[name]
    assert_exact(training(mixin, lambda: loader(2048, 32), max_epochs=1), way, 2, in_pieces(size), most_work=0.8)


@pytest.mark.parametrize("name", ["ByClass", "Masked", "RarelyMasked", "LateTerm", "Summed"])
@pytest.mark.parametrize(("ranks", "size"), [(2, None), (2, 3), (1, 5), (2, "auto")])
def test_accumulating_over_steps_that_may_take_different_ways(name, ranks, size):
    program = training(STEPS[name][0], lambda: loader(75, 16, shuffle=True), accumulate_grad_batches=3, max_epochs=4)
    assert_one_answer(program, ranks, strategy=in_pieces(size))


@needs_sharding
@pytest.mark.parametrize("size", [None, 6])
@pytest.mark.parametrize(
    ("name", "way"), [("ByClass", STEP), ("Masked", STEP), ("TwoTowers", NOTHING), ("LateTerm", NOTHING)]
)
def test_under_sharding(name, way, size):
    assert_exact(training(STEPS[name][0]), way, 2, in_pieces(size, TuneFSDPStrategy))


class Normalized(Classifier):
    def __init__(self):
        super().__init__()
        self.net = dense(4, 3, nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8, momentum=None))


class NormalizedDice(Normalized):
    def criterion(self, logits, labels, batch):
        return steps.dice(logits, labels, batch)


@pytest.mark.parametrize(("mixin", "way"), [(Normalized, STEP), (NormalizedDice, CALLS)])
@pytest.mark.parametrize(("ranks", "size"), [(3, None), (2, "auto")])
def test_batchnorm_sees_the_whole_batch(mixin, way, ranks, size):
    assert_exact(training(mixin, lambda: loader(52, 16)), way, ranks, in_pieces(size))  # the last leaves a rank idle


@pytest.mark.parametrize(("mixin", "way"), [(Normalized, STEP), (NormalizedDice, CALLS)])
def test_sync_batchnorm_works_on_cpu_ranks_as_it_does_on_one_cpu(mixin, way):
    assert_exact(training(mixin, sync_batchnorm=True), way)


class ShiftedSync(nn.SyncBatchNorm):
    def forward(self, x, shift):
        return super().forward(x).relu() + shift


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_subclass_of_sync_batchnorm_runs_its_own_forward(ranks):
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.norm = ShiftedSync(4).double()

        def forward(self, x):
            return self.net(self.norm(x, 0.5))

    assert_one_answer(training(Model), ranks)


def test_a_buffer_that_a_subclass_of_batchnorm_has_added_is_no_running_statistic():
    class Observing(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(8)
            self.register_buffer("peak", torch.zeros(()))

        def forward(self, x):
            self.peak.lerp_(x.detach().max(), 0.1)
            return super().forward(x)

    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.net = dense(4, 3, Observing())

    assert_exact(training(Model), CALLS, because="peak")


def test_a_gradient_penalty_through_batchnorm():
    class Model(Normalized):
        def loss(self, batch):
            logits = self(x := batch[0].clone().requires_grad_())
            (slope,) = torch.autograd.grad(logits.square().sum(), x, create_graph=True)
            return self.criterion(logits, self.labels(batch), batch) + slope.square().mean()

    assert_exact(training(Model, lambda: loader(20, 16)), CALLS, 3, because="through BatchNorm")  # a rank is idle


def test_batchnorm_over_rows_of_which_a_rank_has_none():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4).double()

        def loss(self, batch):
            x, chosen = batch[0].clone(), (batch[2] < 32) | (batch[2] % 16 < 8)
            x[chosen] = self.norm(x[chosen])
            return self.net(x).square().mean()

    assert_exact(training(Model), STEP)


def test_batchnorm_and_dropout_in_divided_calls_do_not_depend_on_the_ranks():
    class Model(NormalizedDice):
        def __init__(self):
            super().__init__()
            self.net.insert(1, nn.Dropout(0.3))

    one, *others = (run(training(Model, lambda: loader(52, 16)), ranks, in_pieces(3))[0] for ranks in (1, 2, 3))
    torch.testing.assert_close(others, [one, one], rtol=0, atol=1e-9)


def test_a_contrastive_batch_that_does_not_fit():
    class Narrow(nn.Tanh):
        def forward(self, x):
            if torch.distributed.is_initialized() and len(x) > 4:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(x)

    class Model(steps.TwoTowers):
        def __init__(self):
            super().__init__()
            self.other[1] = Narrow()

    assert_exact(training(Model), CALLS, 2, in_pieces("auto"), warns=["in pieces of 4"])


def test_forward_mode_differentiation_runs_undivided():
    class Model(Classifier):
        def loss(self, batch):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(self(forward_ad.make_dual(batch[0], batch[0].cos()))).tangent.std()

    assert_exact(training(Model), NOTHING, because="within a transform")


def test_a_model_with_no_layer_to_divide_says_so():
    class Bare(Classifier):
        def loss(self, batch):
            return (batch[0] @ self.net[0].weight.T).std()

    assert_exact(training(Bare), NOTHING, because="not a mean over samples")


def test_one_rank_without_pieces_holds_no_rehearsal(monkeypatch):
    monkeypatch.delattr(verdicts, "Rehearsal")
    assert_one_answer(training(steps.Mixup), 1)


@needs_a_device_for_each_rank
def test_the_default_keeps_the_batch():
    for strategy in (TuneDDPStrategy(), "tune_ddp"):
        (trainer := trainer_for(pl, 2, strategy=strategy, max_epochs=1)).fit(build(pl), loader(24, 4))
        assert trainer.global_step == 6


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize(("name", "way"), [("ByClass", STEP), ("Dice", CALLS)])
def test_low_precision(name, way, precision):
    class Model(STEPS[name][0]):
        def __init__(self):
            super().__init__()
            self.float()

        def forward(self, x):
            return self.net(x.to(self.net[0].weight.dtype)).float()

    assert_exact(training(Model, precision=precision), way, 2, in_pieces(4), tolerance=2e-2)


def test_a_loss_of_16_bits_is_named_as_the_cause():
    program = training(Classifier, precision="bf16-true")
    assert_exact(program, CALLS, 1, in_pieces(4), because="16 bits is too coarse", tolerance=2e-2)


@pytest.mark.skipif(ACCELERATOR == "gpu", reason="the compiler cannot trace simulated cards")
@pytest.mark.parametrize(("mixin", "way"), [(Normalized, STEP), (NormalizedDice, CALLS)])
def test_a_compiled_network(mixin, way):
    class Model(mixin):
        def setup(self, stage):
            self.net.compile(backend="aot_eager")

    assert_exact(training(Model), way)


def test_collectives_that_only_running_shows_are_refused():
    class Model(Classifier):
        def loss(self, batch):
            getattr(torch.distributed, "_".join(["all", "reduce"]))(torch.ones(1))
            return super().loss(batch)

    with pytest.raises(RuntimeError, match="would count several times"):
        run(training(Model), 2)


# Loaders


def padded(samples):
    sequences = [x.repeat(1 + int(row) // 12 * int(row) % 3, 1) for x, _, row in samples]
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True), *default_collate(samples)[1:]


def mixed(samples):
    x, *rest = default_collate(samples)
    return x.lerp(x.roll(1, 0), np.random.rand()), *rest


def popping(samples):
    return torch.stack([each.pop("x") for each in samples]), None, None


class Counting:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        x, *rest = default_collate(samples)
        return x / self.calls, *rest


def test_a_collate_fn_that_counts_its_calls_in_a_worker():
    assert_exact(training(Classifier, lambda: loader(64, 16, collate_fn=Counting(), num_workers=1)), CALLS)


def test_a_collate_fn_that_takes_its_samples_apart():
    program = training(
        Classifier, lambda: DataLoader([{"x": x} for x, *_ in rows(64)], 16, collate_fn=popping), max_epochs=1
    )
    assert_exact(program, STEP)


class Pooling(Classifier):
    def loss(self, batch):
        return super().loss([batch[0].mean(1) if batch[0].ndim == 3 else batch[0], *batch[1:]])


@FORMS
@pytest.mark.parametrize("collate", [padded, mixed])
def test_a_collate_fn_that_relates_samples(collate, ranks, size):
    assert_exact(training(Pooling, lambda: loader(64, 16, collate_fn=collate)), CALLS, ranks, in_pieces(size))


class Pairs(Classifier):
    def loss(self, batch):
        return super().loss(batch["a"]) + super().loss(batch["b"])


@FORMS
@pytest.mark.parametrize(
    ("other", "way"),
    [
        (lambda: loader(32, 16, shuffle=True), STEP),
        (lambda: loader(21, 8, shuffle=True), CALLS),
        (lambda: DataLoader(list(loader(48, 16)), batch_size=None), CALLS),
    ],
    ids=["cycling", "of another size", "finished batches"],
)
def test_a_loader_beside_another(other, way, ranks, size):
    def both():
        return CombinedLoader({"a": loader(80, 16, shuffle=True), "b": other()}, "max_size_cycle")

    assert_exact(training(Pairs, both), way, ranks, in_pieces(size))


def test_an_augmentation_that_no_seed_reaches_is_the_same_on_all_ranks():
    def shuffling(samples):
        return default_collate([samples[at] for at in np.random.default_rng().permutation(len(samples))])

    assert_exact(training(steps.TwoTowers, lambda: loader(64, 16, collate_fn=shuffling)), CALLS)


# Evaluation in pieces


class Judging(Regression):
    def __init__(self):
        super().__init__()
        self.kept = []

    def validation_step(self, batch, batch_idx):
        errors = (self(batch[0]) - batch[1]).square()
        self.log("value", self.value(errors, batch))
        self.kept.append(errors.sum())

    def predict_step(self, batch, batch_idx):
        return self.value(self(batch[0]).square(), batch)


VALUES = {
    "a root": lambda self, errors, batch: errors.mean().sqrt(),
    "a sum": lambda self, errors, batch: errors.sum(),
    "a rare mask": lambda self, errors, batch: errors[batch[2] % 16 < 13].mean(),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", ["validate", "predict"])
@pytest.mark.parametrize("value", VALUES)
def test_evaluation_in_pieces(value, method, ranks):
    mixin = type("Model", (Judging,), {"value": VALUES[value]})
    assert_one_answer(
        evaluating(method, mixin, lambda: DataLoader(rows(75), 16), ["kept"]), ranks, strategy=in_pieces(4)
    )
