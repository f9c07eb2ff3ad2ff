"""A model that trains on one device trains on N, and all ranks act on the same values."""

import random

import lightning.pytorch
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, random_split

from lightning_tune_dp._ranks import pool
from tests.models import Regression, Witness, assert_same_weights, build, from_every_rank, loader, rows, trainer_for

pytestmark = pytest.mark.usefixtures("cluster")
PL = lightning.pytorch


def fit(ranks, mixin, data, val=None, pl=PL, **options):
    model, trainer = build(pl, mixin), trainer_for(pl, ranks, **options)
    trainer.fit(model, data, val)
    return model, trainer


def assert_ranks_agree(model):
    for weights in model.weights[1:]:
        torch.testing.assert_close(weights, model.weights[0], rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_without_split_batches_the_batch_is_per_rank(pl, ranks):
    alone, expected = fit(None, Witness, loader(29, 4 * ranks, shuffle=True), pl=pl)
    together, actual = fit(ranks, Witness, loader(29, 4, shuffle=True), pl=pl)
    assert [len(part) for part in together.slices[0]] == [4] * ranks
    assert together.steps == alone.steps
    assert_same_weights(together, alone)
    torch.testing.assert_close(actual.callback_metrics, expected.callback_metrics)


class Branches(Witness):
    def __init__(self):
        super().__init__()
        self.never, self.for_row_3 = nn.Linear(4, 1).double(), nn.Linear(4, 1).double()

    def loss(self, batch):
        x, y, row = batch
        output = checkpoint(self.net, x.requires_grad_(), use_reentrant=True)
        if (row == 3).any():
            output = output + (row == 3)[:, None] * self.for_row_3(x)
        return (output - y).square().mean()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_unused_parameters_need_no_flag(accumulate):
    alone, together = (
        fit(ranks, Branches, loader(23, 6), split=True, accumulate_grad_batches=accumulate)[0] for ranks in (None, 3)
    )
    assert_same_weights(together, alone)
    assert torch.equal(together.never.weight, build(PL, Branches).never.weight)  # weight decay has not touched it


def test_a_step_may_return_none():
    class Everywhere(Witness):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    class OnOneRank(Witness):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 2 == self.global_rank else super().training_step(batch, batch_idx)

    for accumulate in (1, 2):
        options = {"split": True, "accumulate_grad_batches": accumulate}
        assert_same_weights(*(fit(ranks, Everywhere, loader(23, 6), **options)[0] for ranks in (2, None)))
    model, trainer = fit(2, OnOneRank, loader(23, 3))
    assert trainer.global_step == 12
    assert_ranks_agree(model)
    assert not torch.equal(model.net[0].weight, build(PL).net[0].weight)


def test_a_layer_that_is_unfrozen_later_is_averaged():
    class Thawing(Witness):
        def configure_optimizers(self):
            self.net[0].requires_grad_(False)
            return super().configure_optimizers()

        def setup(self, stage):
            self.net[0].requires_grad_(False)

        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch > 0)

    assert_same_weights(*(fit(ranks, Thawing, loader(23, 6), split=True)[0] for ranks in (2, None)))


class Stream(IterableDataset):
    def __init__(self, rows_by_rank=None):
        self.rows_by_rank = rows_by_rank

    def __iter__(self):
        own = self.rows_by_rank[torch.distributed.get_rank()] if self.rows_by_rank else random.sample(range(23), 23)
        return (rows(23)[row] for row in own)


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows_by_rank[torch.distributed.get_rank()]) if self.rows_by_rank else 23


@pytest.mark.parametrize("stream", [Stream, SizedStream])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_shard_itself_is_dealt_out(stream, workers, caplog):
    PL.seed_everything(1, workers=True)
    model, _ = fit(2, Witness, DataLoader(stream(), batch_size=5, num_workers=workers), max_epochs=2)
    epochs = [[row for step in steps for row in step] for steps in (model.steps[:3], model.steps[3:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(23))
    assert epochs[0] != epochs[1]
    assert "keeps its own part" in caplog.text


@pytest.mark.parametrize("stream", [Stream, SizedStream])
@pytest.mark.parametrize("deal", [True, False])
@pytest.mark.parametrize("shards", [[range(4), range(4, 23), range(0)], [range(20), range(20, 22), range(22, 23)]])
def test_ranks_whose_data_ends_at_different_times(stream, shards, deal):
    data = DataLoader(stream(shards), batch_size=5)
    model, trainer = fit(3, Witness, data, loader(7, 5), max_epochs=2, use_distributed_sampler=deal)
    assert trainer.global_step == 8
    assert [[row for step in model.slices[:4] for row in step[rank]] for rank in range(3)] == list(map(list, shards))
    assert_ranks_agree(model)


class Unseeded(IterableDataset):
    def __init__(self, numbers=range(23)):
        self.numbers = list(numbers)

    def __iter__(self):
        return (rows(23)[row] for row in np.random.default_rng().permutation(self.numbers))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_shuffles_without_a_seed_is_seen_once(workers):
    model, _ = fit(2, Witness, DataLoader(Unseeded(), batch_size=8, num_workers=workers), max_epochs=2, split=True)
    assert sorted(row for step in model.steps for row in step) == sorted([*range(23)] * 2)


def test_a_stream_that_differs_for_no_visible_reason_is_refused():
    class Model(Regression):
        def train_dataloader(self):
            return DataLoader(Unseeded(range(self.global_rank, 23, 2)), batch_size=8)

    with pytest.raises(ValueError, match="nothing shows whether it shards itself"):
        fit(2, Model, None, split=True)


def test_without_the_distributed_sampler_nothing_is_dealt():
    model, _ = fit(2, Witness, loader(5, 5), max_epochs=1, use_distributed_sampler=False, split=True)
    assert model.slices == [[list(range(5))] * 2]


def test_callbacks_act_on_the_one_device_value(pl, tmp_path):
    class Model(Witness):
        def on_train_epoch_end(self):
            self.log("late", self.trainer.callback_metrics["val_loss"] + 1)

    outcomes = []
    for ranks in (None, 3):
        best = pl.callbacks.ModelCheckpoint(tmp_path / str(ranks), monitor="late")
        stopping = pl.callbacks.EarlyStopping("val_loss", min_delta=0.05, patience=1)
        options = {"callbacks": [best, stopping], "enable_checkpointing": True, "max_epochs": 50, "split": True}
        model, trainer = fit(ranks, Model, loader(29, 7), loader(6, 5), pl=pl, **options)
        score = trainer.validate(dataloaders=loader(6, 5), ckpt_path="best", verbose=False)[0]["val_loss"]
        outcomes.append((trainer.current_epoch, float(best.best_model_score), score))
        assert_ranks_agree(model)
    assert outcomes[1] == pytest.approx(outcomes[0], abs=1e-9)
    assert outcomes[0][0] < 50


@pytest.mark.parametrize(
    ("hook", "steps"), [("on_train_batch_end", 1), ("on_validation_end", 3), ("on_train_epoch_end", 3)]
)
def test_any_ranks_wish_to_stop_is_everyones(hook, steps):
    def wish(self, trainer, *args):
        trainer.should_stop |= trainer.global_rank == 1

    callback = type("Wish", (PL.Callback,), {hook: wish})()
    _, trainer = fit(2, Regression, loader(12, 2), loader(4, 2), callbacks=[callback], num_sanity_val_steps=0)
    assert trainer.global_step == steps


class Noisy(Witness):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Dropout())

    def setup(self, stage):
        self.parts = random_split(rows(30), [24, 6])

    def train_dataloader(self):
        return DataLoader(self.parts[0], batch_size=4, shuffle=True)

    def on_train_batch_start(self, batch, batch_idx):
        self.noise = from_every_rank((torch.rand(()).item(), np.random.rand(), random.random()))
        self.splits = from_every_rank(self.parts[0].indices)


@pytest.mark.slow
def test_a_seeded_run_repeats_on_a_warm_and_a_cold_pool():
    def run(seed):
        model = build(PL, Noisy)
        PL.seed_everything(seed)
        trainer_for(PL, 2).fit(model)
        return model

    first, warm, other = run(5), run(5), run(6)
    pool.dismiss(1)
    for again in (warm, run(5)):
        assert_same_weights(again, first, tolerance=0)
        assert again.noise == first.noise
    assert other.steps != first.steps
    assert all(mine != theirs for mine, theirs in zip(*first.noise, strict=True))
    assert first.splits[0] == first.splits[1]


def test_the_shuffle_follows_torch_manual_seed():
    def order(seed):
        model = build(PL, Witness, seed=seed)
        trainer_for(PL, 2).fit(model, loader(24, 4, shuffle=True))
        return model.steps

    assert order(1) == order(1) != order(2)
