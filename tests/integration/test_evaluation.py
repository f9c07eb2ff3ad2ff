"""Validation, test and prediction give what one device gives."""

import dataclasses

import lightning.pytorch
import pytest
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from tests.models import Regression, build, from_every_rank, loader, rows, trainer_for

pytestmark = pytest.mark.usefixtures("cluster")


class Measured(Regression):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()
        self.ranking = torchmetrics.AUROC("binary")
        self.retrieval = torchmetrics.retrieval.RetrievalMAP()
        self.count = torchmetrics.SumMetric()
        self.seen = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        x, y, row = batch
        self.seen += [(dataloader_idx, batch_idx, number) for number in row.tolist()]
        for reduction in ("mean", "sum", "max", "min"):
            self.log(reduction, self.loss(batch), reduce_fx=reduction)
            self.log(f"synced {reduction}", self.loss(batch), reduce_fx=reduction, sync_dist=True, on_step=True)
        self.log("one", 1.0, sync_dist=True)
        if batch_idx == 1:
            self.log("only in one batch", self.loss(batch))
        self.error(self(x), y)
        self.ranking.update(self(x)[:, 0].sigmoid(), row % 2)
        self.retrieval.update(self(x)[:, 0].sigmoid(), row % 2, row % 3)
        self.count.update(len(x))
        self.log_dict({"error": self.error, "ranking": self.ranking})

    def on_validation_epoch_end(self):
        self.log_dict({"count": self.count.compute(), "retrieval": self.retrieval.compute()})
        self.everything_seen = sorted(entry for seen in from_every_rank(self.seen) for entry in seen)

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


def run_both(pl, ranks, method, mixin, data, **options):
    outcomes = []
    for devices in (None, ranks):
        model = build(pl, mixin)
        call = getattr(trainer_for(pl, devices, **options), method)
        outcomes.append((model, call(model, data(), **({} if method == "predict" else {"verbose": False}))))
    return outcomes


@pytest.mark.parametrize(("ranks", "sizes"), [(2, [101]), (2, [9]), (3, [23, 2, 7]), (4, [7]), (4, [1])])
@pytest.mark.parametrize("method", ["validate", "test"])
def test_each_sample_counts_once(pl, method, ranks, sizes):
    (alone, expected), (together, actual) = run_both(pl, ranks, method, Measured, lambda: [loader(n, 5) for n in sizes])
    assert together.everything_seen == alone.everything_seen
    assert len(together.everything_seen) == sum(sizes)
    assert actual == [pytest.approx(values, abs=1e-6) for values in expected]


class Stream(IterableDataset):
    def __init__(self, shard=False):
        self.shard = shard

    def __iter__(self):
        order = torch.randperm(23).tolist()
        if self.shard and torch.distributed.is_initialized():
            order = order[:4] if torch.distributed.get_rank() else order[4:]
        return (rows(23)[row] for row in order)


@pytest.mark.parametrize(
    "data",
    [
        lambda: loader(23, 5, shuffle=True),
        lambda: loader(23, 5, num_workers=1),
        lambda: DataLoader(Stream(), batch_size=5),
        lambda: [DataLoader(Stream(shard=True), batch_size=5), DataLoader(Stream(), batch_size=5)],
        lambda: Replay(list(loader(23, 5))),
    ],
    ids=["shuffled", "workers", "stream", "sharded stream", "no DataLoader"],
)
def test_other_kinds_of_data(data):
    class Model(Regression):
        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("rows", float(len(batch[0])), reduce_fx="sum")
            self.log("loss", self.loss(batch))

    (_, expected), (_, actual) = run_both(lightning.pytorch, 2, "validate", Model, data)
    assert actual == [pytest.approx(values, abs=1e-9) for values in expected]


class Replay:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_limits_and_zipped_loaders():
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch["a"]) + self.loss(batch["b"]), batch_size=1)

    def data():
        return CombinedLoader({"a": loader(23, 2), "b": loader(7, 3)}, "max_size_cycle")

    (_, expected), (_, actual) = run_both(lightning.pytorch, 2, "validate", Model, data)
    assert actual == [pytest.approx(expected[0], abs=1e-9)]
    (_, expected), (_, actual) = run_both(
        lightning.pytorch, 2, "test", Regression, lambda: loader(23, 2), limit_test_batches=3
    )
    assert actual == [pytest.approx(expected[0], abs=1e-9)]


class Collecting(Regression):
    """The usual way to a value that needs all outputs, which fails on a rank without any."""

    def on_validation_epoch_start(self):
        self.errors = []

    def validation_step(self, batch, batch_idx):
        errors = (self(batch[0]) - batch[1]).square()[:, 0]
        self.errors.append(errors)
        assert torch.equal(self.all_gather(errors).flatten(), errors)  # the batch is whole on this rank

    def on_validation_epoch_end(self):
        own = torch.cat(self.errors)
        self.log_dict({"mean": own.mean(), "median": self.all_gather(own).flatten().median()})


@pytest.mark.parametrize(("ranks", "size"), [(2, 23), (4, 7), (3, 2)])
def test_outputs_collected_by_hand(ranks, size):
    (_, expected), (_, actual) = run_both(lightning.pytorch, ranks, "validate", Collecting, lambda: loader(size, 5))
    assert actual == [pytest.approx(expected[0], abs=1e-9)]


@pytest.mark.parametrize(("ranks", "sizes"), [(2, [1]), (3, [23]), (4, [7]), (2, [6, 1, 11])])
def test_predict_returns_every_batch_in_order(pl, ranks, sizes):
    @dataclasses.dataclass
    class Output:
        batch_idx: int
        names: list

        def kind(self):
            return Output

    class Model(Regression):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return {"values": self(batch[0]).T, "more": Output(batch_idx, [f"row {row}" for row in batch[2]])}

    method = Output.kind
    (_, expected), (_, actual) = run_both(pl, ranks, "predict", Model, lambda: [loader(size, 5) for size in sizes])
    if len(sizes) > 1:
        assert list(map(len, actual)) == list(map(len, expected))
        expected, actual = ([batch for batches in each for batch in batches] for each in (expected, actual))
    assert [batch["more"] for batch in actual] == [batch["more"] for batch in expected]
    torch.testing.assert_close([batch["values"] for batch in actual], [batch["values"] for batch in expected])
    assert Output.kind is method  # the class that came back did not overwrite the caller's


def test_predict_of_100_000_samples():
    class Model(Regression):
        def predict_step(self, batch):
            return batch[0]

    data = DataLoader(TensorDataset(torch.arange(100_000)), batch_size=999)
    predictions = trainer_for(lightning.pytorch, 3).predict(build(lightning.pytorch, Model), data)
    assert torch.equal(torch.cat(predictions), torch.arange(100_000))


def test_a_prediction_writer_is_told_the_right_indices(tmp_path):
    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
            assert indices == batch[2].tolist()
            (tmp_path / f"batch {batch_idx}").touch(exist_ok=False)

    trainer_for(lightning.pytorch, 2, callbacks=[Writer()]).predict(build(lightning.pytorch), loader(23, 5))
    assert len(list(tmp_path.glob("batch *"))) == 5


def test_data_that_the_user_shards_is_left_alone():
    class Rows(Regression):
        def predict_step(self, batch):
            return batch[2].tolist()

    model = build(lightning.pytorch, Rows)
    sharded = loader(8, 2, sampler=DistributedSampler(range(8), num_replicas=2, rank=0, shuffle=False))
    assert trainer_for(lightning.pytorch, 2).predict(model, sharded) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    untouched = trainer_for(lightning.pytorch, 2, use_distributed_sampler=False)
    assert untouched.predict(model, loader(4, 2)) == [[0, 1], [2, 3]]


def test_a_metric_computed_after_the_call_covers_all_ranks(pl):
    class Model(Measured):
        def test_step(self, batch):
            self.count.update(len(batch[0]))
            self.ranking.update(self(batch[0])[:, 0].sigmoid(), batch[2] % 2)

        def on_test_epoch_end(self):
            pass

    (alone, _), (together, _) = run_both(pl, 3, "test", Model, lambda: loader(23, 5))
    assert together.count.compute() == 23
    assert together.ranking.compute() == alone.ranking.compute()
    trainer_for(pl, 3).test(together, loader(7, 5))
    assert together.count.compute() == 30


def test_a_metric_with_one_item_for_each_sample_keeps_the_empty_ones():
    class Detections(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("found", [], dist_reduce_fx=None)
            self.add_state("wanted", [], dist_reduce_fx=None)

        def update(self, row):
            self.found.append(torch.ones(row % 3))
            self.wanted.append(torch.tensor([row]))

        def compute(self):
            return sum(len(found) * wanted.sum() for found, wanted in zip(self.found, self.wanted, strict=True))

    class Model(Regression):
        def __init__(self):
            super().__init__()
            self.detections = Detections()

        def test_step(self, batch):
            for row in batch[2].tolist():
                self.detections.update(row)
            self.log("score", self.detections)

    (_, expected), (_, actual) = run_both(lightning.pytorch, 3, "test", Model, lambda: loader(8, 5))
    assert actual == expected
