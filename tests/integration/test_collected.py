"""What the steps leave on the model and the callbacks is what one device would hold."""

import collections
import csv
import os
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, run_on_ranks
from tests.models import Regression, build, from_every_rank, loader, rows, trainer_for
from tests.one_device import (
    assert_one_answer,
    assert_warns,
    evaluating,
    fitting,
    needs_a_device_for_each_rank,
    needs_sharding,
    run,
)

pytestmark = pytest.mark.usefixtures("cluster")
OWN_BATCHES = partial(TuneDDPStrategy, split_batches=False)
STRATEGIES = pytest.mark.parametrize(
    "strategy", [TuneDDPStrategy, pytest.param(TuneFSDPStrategy, marks=needs_sharding)]
)


class Inventive:
    """As the handles of numba and SQLAlchemy are."""

    __slots__ = ("unset",)

    def __getattr__(self, name):
        if name in ("unset", "__dict__"):
            raise TypeError(f"asked for {name}")
        raise AttributeError(name)

    def __reduce__(self):
        return Inventive, ()


def test_an_object_that_makes_up_attributes_is_not_asked_for_any():
    class Holding(Regression):
        def setup(self, stage):
            self.handle = Inventive()

    assert_one_answer(fitting(Holding, lambda: loader(8, 4)))


class Collecting(Regression):
    def on_validation_epoch_start(self):
        self.errors, self.by_name = [], collections.defaultdict(list)
        self.by_row, self.rows = {}, set()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        errors = (self(batch[0]) - batch[1])[:, 0]
        self.errors.append(errors)
        for row, error in zip(batch[2].tolist(), errors.tolist(), strict=True):
            self.by_name[f"group {row % 3}"].append(error)
            self.by_row[dataloader_idx, row] = error
            self.rows.add(row)

    def on_validation_epoch_end(self):
        self.log_dict({"median": torch.cat(self.errors).median(), "rows": float(len(self.rows))})
        self.order = list(self.by_row)


@STRATEGIES
@pytest.mark.parametrize(("ranks", "sizes"), [(2, [29]), (3, [7]), (3, [23, 2, 11])])
def test_lists_dicts_and_sets_are_whole_and_in_order(ranks, sizes, strategy):
    keep = ("errors", "by_name", "by_row", "order")
    program = evaluating("validate", Collecting, lambda: [loader(size, 5) for size in sizes], keep)
    assert_one_answer(program, ranks, strategy=strategy)


def test_each_batch_of_a_model_that_collects_runs_once(tmp_path):
    class Model(Collecting):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            (tmp_path / f"batch {batch_idx} on rank {self.global_rank}").touch(exist_ok=False)

    trainer_for(pl, 2).validate(build(pl, Model), loader(15, 5), verbose=False)
    names = sorted(path.name for path in tmp_path.glob("batch*"))
    assert names == ["batch 0 on rank 0", "batch 1 on rank 1", "batch 2 on rank 0"]


class Counts(Regression):
    total = 0

    def change(self, batch, batch_idx):
        self.total += int((batch[1] > 0).sum())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.change(batch, batch_idx)
        self.log("rows", float(len(batch[0])), reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.log("total", torch.as_tensor(self.total).double().sum())

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.change(batch, batch_idx)
        return batch[2]


class RunningMaximum(Counts):
    def change(self, batch, batch_idx):
        self.total = max(self.total, batch[1].max().item())


class OnlyInALateBatch(Counts):
    def change(self, batch, batch_idx):
        self.total += batch_idx == 3


class InPlace(Counts):
    def __init__(self):
        super().__init__()
        self.total = np.zeros(3)

    def change(self, batch, batch_idx):
        np.add.at(self.total, batch[2].cpu().numpy() % 3, 1)


class SetUpByTheFirstBatch(Counts):
    def change(self, batch, batch_idx):
        if batch_idx == 0:
            self.first = batch[1].sum()
        self.total = self.first + batch[1].sum()


class Shuffling(IterableDataset):
    def __iter__(self):
        return (rows(23)[row] for row in torch.randperm(23).tolist())


@pytest.mark.parametrize("mixin", [Counts, RunningMaximum, OnlyInALateBatch, InPlace])
@pytest.mark.parametrize("method", ["validate", "predict"])
def test_what_cannot_be_merged_runs_undivided_and_is_named(method, mixin):
    program = evaluating(method, mixin, lambda: [loader(23, 5, shuffle=True), loader(9, 2)], ["total"])
    assert_one_answer(program, 3, warns=["`model.total`"])


@pytest.mark.parametrize("method", ["validate", "predict"])
def test_what_the_first_batch_sets_up_and_each_overwrites_stays_divided(method):
    program = evaluating(method, SetUpByTheFirstBatch, lambda: [loader(23, 5, shuffle=True), loader(9, 2)], ["total"])
    assert_one_answer(program, 3)


@pytest.mark.parametrize("mixin", [Counts, OnlyInALateBatch])
@pytest.mark.parametrize(
    "data",
    [
        lambda: loader(23, 5, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Shuffling(), batch_size=5),
    ],
    ids=["workers", "stream"],
)
def test_running_a_validation_again_leaves_the_shuffle_of_training_alone(mixin, data):
    program = fitting(mixin, lambda: loader(12, 4, shuffle=True), data, keep=["total"], num_sanity_val_steps=0)
    assert_one_answer(program, warns=["`model.total`"])


def test_zipped_loaders_run_undivided_too():
    class Model(Counts):
        def validation_step(self, batch, batch_idx):
            self.change(batch["a"], batch_idx)

    def zipped():
        return CombinedLoader({"a": loader(23, 5, shuffle=True), "b": loader(9, 2)}, "max_size_cycle")

    assert_one_answer(evaluating("validate", Model, zipped), warns=["`model.total`"])


@needs_sharding
def test_a_sharded_model_runs_undivided_too():
    program = evaluating("validate", Counts, lambda: loader(23, 5))
    assert_one_answer(program, warns=["`model.total`"], strategy=TuneFSDPStrategy)


def test_a_counter_over_data_that_the_user_shards_is_named():
    def data():
        return loader(8, 2, sampler=DistributedSampler(range(8), num_replicas=2, rank=0))

    assert_warns(run(evaluating("validate", Counts, data), 2)[1], "`model.total`, but each rank sees only its own")


def test_a_callback_and_a_closure_collect_predictions():
    def program(make_trainer):
        in_closure = []

        class Keep(pl.Callback):
            def on_predict_start(self, trainer, module):
                self.parts = []

            def on_predict_batch_end(self, trainer, module, outputs, batch, *args):
                self.parts.append({"values": outputs})
                in_closure.extend(batch[2].tolist())

            def on_predict_epoch_end(self, trainer, module):
                self.result = torch.cat([part["values"] for part in self.parts])

        make_trainer(callbacks=[keep := Keep()]).predict(build(pl), loader(29, 5), return_predictions=False)
        return keep.result, in_closure

    assert_one_answer(program, 3)


def test_a_writer_gets_all_predictions_once(tmp_path):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, indices):
            with open(tmp_path / str(trainer.world_size), "xb") as file:
                torch.save((predictions, indices), file)

    def program(make_trainer):
        (trainer := make_trainer(callbacks=[Writer("epoch")])).predict(build(pl), loader(23, 5))
        return torch.load(tmp_path / str(trainer.world_size))

    assert_one_answer(program)


def test_values_of_each_batch_reach_the_logger_and_the_bar_its_end(tmp_path):
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("each", self.loss(batch), on_step=True, on_epoch=False)

        def on_validation_epoch_end(self):
            self.bar = self.trainer.progress_bar_callback.val_progress_bar.n

    def program(make_trainer):
        logger = pl.loggers.CSVLogger(tmp_path)
        trainer = make_trainer(logger=logger, enable_progress_bar=True, callbacks=[pl.callbacks.TQDMProgressBar()])
        trainer.validate(model := build(pl, Model), loader(23, 5), verbose=False)
        with open(f"{logger.log_dir}/metrics.csv") as file:
            return model.bar, [(int(row["step"]), float(row["each"])) for row in csv.DictReader(file)]

    assert assert_one_answer(program, 3)[0] == 5


# Code that was written for DDP


def by_lightning(module, own):
    return module.all_gather(own).flatten()


def by_torch(module, own):
    return torch.cat([part.to(own.device) for part in from_every_rank(own)])


@pytest.mark.parametrize("gather", [by_lightning, by_torch])
@pytest.mark.parametrize(("ranks", "size"), [(2, 29), (3, 7)])
def test_a_hook_that_gathers_counts_each_sample_once(gather, ranks, size):
    class Model(Collecting):
        def training_step(self, batch, batch_idx):
            self.trained_on.append(batch[1][:, 0])
            return self.loss(batch)

        def on_train_epoch_start(self):
            self.trained_on = []

        def on_train_epoch_end(self):
            self.log("trained on", gather(self, torch.cat(self.trained_on)).sum())

        def on_validation_epoch_end(self):
            errors = gather(self, torch.cat(self.errors))
            self.log_dict({"rows": float(len(errors)), "total": errors.sum()})

    assert_one_answer(fitting(Model, lambda: loader(13, 6), lambda: loader(size, 5), keep=["errors"]), ranks)


def test_a_total_that_each_rank_has_rounded_in_its_own_way_counts_once():
    class Rounding(Counts):
        def on_validation_epoch_end(self):
            total = torch.tensor(self.total + 1e-9 * (os.getpid() % 1000), dtype=torch.float64, device=self.device)
            self.log("gathered", self.all_gather(total).sum())
            self.log("reduced", total, reduce_fx="sum", sync_dist=True)

    assert_one_answer(evaluating("validate", Rounding, lambda: loader(23, 5)), warns=["model.total"], tolerance=1e-5)


def test_gathering_in_the_step_and_reducing_a_counter_count_each_sample_once():
    class InTheStep(Collecting):
        def validation_step(self, batch, batch_idx):
            self.errors.append(self.all_gather(batch[1]).flatten())

    class Reducing(Counts):
        def on_validation_epoch_end(self):
            total = torch.tensor(float(self.total), device=self.device)
            if self.trainer.world_size > 1:
                torch.distributed.all_reduce(total)
            self.log("total", total)

    assert_one_answer(evaluating("validate", InTheStep, lambda: loader(23, 5), ["errors"]), 3)
    assert_one_answer(evaluating("validate", Reducing, lambda: loader(23, 5)), 3)


# torchmetrics


class Scored(Collecting):
    def __init__(self):
        super().__init__()
        self.plain = {"ranking": [torchmetrics.AUROC("binary")], "rows": torchmetrics.SumMetric()}
        self.group = torchmetrics.MetricCollection([torchmetrics.Precision("binary"), torchmetrics.Recall("binary")])
        self.correlation = torchmetrics.PearsonCorrCoef()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        scores, labels = self(batch[0])[:, 0].sigmoid(), batch[2] % 2
        self.plain["ranking"][0].update(scores.cpu(), labels.cpu())
        self.plain["rows"].update(len(scores))
        self.group.update(scores, labels)
        self.correlation.update(scores.float(), batch[1][:, 0].float())

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        metrics = {"ranking": self.plain["ranking"][0], "rows": self.plain["rows"], "correlation": self.correlation}
        self.log_dict({f"by {name}": metric.compute() for name, metric in metrics.items()} | self.group.compute())
        for metric in (metrics["ranking"], self.group, self.correlation):
            metric.reset()


@STRATEGIES
def test_metrics_work_wherever_they_are_held_and_with_the_sanity_check(strategy):
    program = fitting(Scored, lambda: loader(12, 6), lambda: loader(36, 6))
    assert_one_answer(program, 3, tolerance=1e-5, strategy=strategy)


@needs_a_device_for_each_rank
def test_a_metric_counts_once_after_a_call_under_run_on_ranks():
    def function():
        trainer_for(pl, 2).validate(model := build(pl, Scored), loader(23, 5), verbose=False)
        counted = model.plain["rows"]
        after_the_call = counted.compute().item()
        counted.update(1)
        return from_every_rank((after_the_call, counted.compute().item()))

    assert run_on_ranks(function, devices=2) == [(23, 25)] * 2


# Training


class Remembering(Regression):
    def on_train_epoch_start(self):
        self.outputs, self.losses, self.rates, self.each_row = [], [], [], []

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.outputs.append({"output": self(batch[0]).detach(), "target": batch[1], "size": len(batch[1])})
        self.losses.append(loss.item())
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.each_row.extend(batch[2].tolist())
        return loss

    def on_train_epoch_end(self):
        self.log("median", torch.cat([each["output"] for each in self.outputs]).median())
        self.log("constant", 5.0, reduce_fx="sum")


@STRATEGIES
@pytest.mark.parametrize("interval", [1.0, 2])
def test_lists_filled_in_training_are_one_devices(interval, strategy):
    keep = ("outputs", "losses", "rates", "each_row")
    data = (lambda: loader(25, 6, shuffle=True), lambda: loader(4, 2))
    assert_one_answer(fitting(Remembering, *data, keep=keep, val_check_interval=interval), 3, strategy=strategy)


def test_other_state_of_training_is_exact_or_with_own_batches_named():
    class Exact(Regression):
        def __init__(self):
            super().__init__()
            self.steps = 0
            self.register_buffer("decay", torch.ones(2, 3, dtype=torch.float64).T)

        def training_step(self, batch, batch_idx):
            self.steps += 1
            self.decay *= 0.9
            return self.loss(batch) * self.decay.mean()

    class Counting(Regression):
        def __init__(self):
            super().__init__()
            self.samples, self.correct = 0, []
            self.codes = nn.Module()
            self.codes.register_buffer("usage", torch.zeros(4))

        def training_step(self, batch, batch_idx):
            self.samples += len(batch[0])
            self.correct.append((batch[0] > 0).sum().item())
            self.codes.usage.data += torch.bincount(batch[0].argmax(1), minlength=4)
            return self.loss(batch)

    assert_one_answer(fitting(Exact, lambda: loader(25, 6), keep=["steps"]), 3)
    assert_one_answer(fitting(Counting, lambda: loader(24, 6), keep=["samples", "correct"]))
    _, said = run(fitting(Counting, lambda: loader(24, 3)), 2, OWN_BATCHES)
    assert_warns(said, "`model.codes.usage`, `model.samples`", "`model.correct` holds an entry for each rank's slice")


def test_a_mean_of_the_loss_and_its_maximum():
    class Averaging(Regression):
        kind = torchmetrics.MeanMetric

        def __init__(self):
            super().__init__()
            self.kept = self.kind()

        def training_step(self, batch, batch_idx):
            self.kept(loss := self.loss(batch))
            self.log("kept", self.kept, on_step=False, on_epoch=True)
            return loss

    assert_one_answer(fitting(Averaging, lambda: loader(21, 8)), 3, tolerance=1e-6)
    largest = type("Largest", (Averaging,), {"kind": torchmetrics.MaxMetric})
    assert_one_answer(fitting(largest, lambda: loader(21, 8)), 3, tolerance=1e-6)
    assert_warns(run(fitting(largest, lambda: loader(21, 4)), 2, OWN_BATCHES)[1], "`model.kept`")


def test_state_that_is_reached_in_other_ways():
    def program(make_trainer):
        features, sunk = [], []

        class Model(Regression):
            def test_step(self, batch, batch_idx):
                self(batch[0])
                self.sink(batch[2].tolist())
                self.trainer.kept.append(batch[2])

        model, trainer = build(pl, Model), make_trainer()
        model.sink, trainer.kept = sunk.extend, []
        model.net[0].register_forward_hook(lambda layer, inputs, output: features.append(output))
        trainer.test(model, loader(19, 4), verbose=False)
        return features, sunk, trainer.kept

    assert_one_answer(program)


def counting_in_a_closure():
    seen = 0

    def step(self, batch, batch_idx):
        nonlocal seen
        seen += len(batch[0])
        self.log("seen", float(seen), reduce_fx="max")

    return step


def reading_its_list(self, batch, batch_idx):
    self.errors.append(self.loss(batch))
    self.log("so far", torch.stack(self.errors).mean())


@pytest.mark.parametrize(
    ("make_step", "cause"),
    [
        (counting_in_a_closure, "change or read `seen`"),
        (lambda: reading_its_list, "read `model.errors`" if torch.__version__ >= "2.7" else "TypeError: stack()"),
    ],
)
def test_other_steps_that_cannot_be_divided(make_step, cause):
    def program(make_trainer):
        methods = {"validation_step": make_step(), "on_validation_epoch_end": lambda self: None}
        return evaluating("validate", type("Model", (Collecting,), methods), lambda: loader(19, 4))(make_trainer)

    assert_one_answer(program, warns=[cause], tolerance=1e-6)


def test_local_names_are_not_taken_for_the_list_or_for_torchs_collectives():
    class Model(Collecting):
        def validation_step(self, batch, batch_idx):
            errors = self(batch[0]) - batch[1]
            self.errors.append(errors)
            self.log("mean", errors.mean(), batch_size=len(errors))

        def on_validation_epoch_end(self):
            dist = torch.cdist(*[torch.cat(self.errors)] * 2)
            self.log("furthest", dist.gather(1, dist.argmax(1, keepdim=True)).mean())

    assert_one_answer(evaluating("validate", Model, lambda: loader(19, 4)))


@pytest.mark.parametrize("normalization", ["mean", "range", "std", "l2"])
def test_metrics_of_running_moments_add_up_on_three_ranks_and_over_epochs(normalization):
    class Model(Regression):
        def __init__(self):
            super().__init__()
            kinds = torchmetrics.NormalizedRootMeanSquaredError(normalization), torchmetrics.ConcordanceCorrCoef()
            self.moments = nn.ModuleList(each.set_dtype(torch.float64) for each in kinds)

        def validation_step(self, batch, batch_idx):
            for metric in self.moments:
                metric.update(self(batch[0])[:, 0], batch[1][:, 0])

        def on_validation_epoch_end(self):
            self.log_dict({type(metric).__name__: metric.compute() for metric in self.moments})

    assert_one_answer(fitting(Model, lambda: loader(6, 6), lambda: loader(29, 5), max_epochs=2), 3, tolerance=1e-6)
