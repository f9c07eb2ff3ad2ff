"""By default, N ranks take the steps of one device."""

import lightning.pytorch
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

from tests.models import Regression, Witness, assert_same_weights, build, from_every_rank, loader, rows, trainer_for

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def fit_both(pl, ranks, mixin, data, **options):
    models = []
    for devices in (None, ranks):
        model = build(pl, mixin)
        trainer = trainer_for(pl, devices, split=True, **options)
        trainer.fit(model, data(), loader(11, 3))
        model.metrics, model.step_count = trainer.callback_metrics, trainer.global_step
        models.append(model)
    alone, together = models
    assert together.step_count == alone.step_count
    assert_same_weights(together, alone)
    return alone, together


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_weights_and_metrics_equal_one_devices(pl, ranks):
    alone, together = fit_both(pl, ranks, Witness, lambda: loader(29, 7, shuffle=True))  # the last batch has one row
    assert together.steps == alone.steps
    assert [len(part) for part in together.slices[4]] == [1] + [0] * (ranks - 1)
    torch.testing.assert_close(together.metrics, alone.metrics, rtol=0, atol=1e-9)
    torch.testing.assert_close(together.weights[-1], together.weights[0], rtol=0, atol=0)


class Backwards:
    def __len__(self):
        return 23

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(row + self.epoch) % 23 for row in reversed(range(23))])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(23))


LOADERS = {
    "in order": lambda: loader(23, 5),
    "generator": lambda: loader(25, 5, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: loader(23, 5, sampler=WeightedRandomSampler(torch.arange(1.0, 24), 17)),
    "with replacement": lambda: loader(23, 5, sampler=RandomSampler(range(23), replacement=True, num_samples=41)),
    "custom sampler": lambda: loader(23, 5, sampler=Backwards()),
    "batch sampler": lambda: DataLoader(rows(23), batch_sampler=BatchSampler(RandomSampler(range(23)), 6, False)),
    "list of batches": lambda: DataLoader(rows(23), batch_sampler=[[0, 5, 7, 9], [1], [2, 3, 22, 4, 6]]),
    "drop last": lambda: loader(23, 5, shuffle=True, drop_last=True),
    "workers": lambda: loader(23, 5, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), batch_size=7),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_step_has_the_samples_of_one_device(kind):
    alone, together = fit_both(lightning.pytorch, 3, Witness, LOADERS[kind])
    assert together.steps == alone.steps


def test_a_rank_loads_only_its_own_slice():
    class Noting(torch.utils.data.Dataset):
        def __init__(self):
            self.loaded = []

        def __len__(self):
            return 18

        def __getitem__(self, row):
            self.loaded.append(row)
            return rows(18)[row]

    class Model(Regression):
        def on_train_end(self):
            self.loaded = from_every_rank(self.trainer.train_dataloader.dataset.loaded)

    model = build(lightning.pytorch, Model)
    trainer_for(lightning.pytorch, 2, split=True, max_epochs=1).fit(model, DataLoader(Noting(), batch_size=6))
    assert [[row for row in own if row >= 12] for own in model.loaded] == [[12, 13, 14], [15, 16, 17]]  # no rehearsal


class Stepped(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Plateau(Regression):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss"}]


class LineSearch(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")


class TwoOptimizers(Regression):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[layer].parameters(), lr=0.05) for layer in (0, 2)]


class PlainBackward(Regression):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.loss(batch).backward()
        self.optimizers().step()


@pytest.mark.parametrize(
    ("mixin", "options"),
    [
        (Regression, {"accumulate_grad_batches": 2}),
        (Regression, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
        (Regression, {"limit_train_batches": 3, "limit_val_batches": 3}),
        (Stepped, {"val_check_interval": 2}),
        (Plateau, {"val_check_interval": 0.5}),
        (LineSearch, {"max_epochs": 1}),
        (TwoOptimizers, {}),
        (PlainBackward, {}),
    ],
)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_trainer_options_and_optimizers(ranks, mixin, options):
    alone, together = fit_both(lightning.pytorch, ranks, mixin, lambda: loader(29, 7, shuffle=True), **options)
    torch.testing.assert_close(together.metrics, alone.metrics, rtol=0, atol=1e-9)


def test_lr_find_suggests_the_same_rate_and_restores_the_weights(pl):
    found = []
    for ranks in (None, 3):
        model, trainer = build(pl), trainer_for(pl, ranks, split=True)
        finder = pl.tuner.Tuner(trainer).lr_find(model, loader(29, 7, shuffle=True), num_training=30, max_lr=10)
        assert model.lr == finder.suggestion()
        assert_same_weights(model, build(pl), tolerance=0)
        trainer.fit(model, loader(29, 7))
        found.append((finder, model))
    assert found[1][0].suggestion() == found[0][0].suggestion()
    assert found[1][0].results["loss"] == pytest.approx(found[0][0].results["loss"], abs=1e-9)
    assert_same_weights(found[1][1], found[0][1])


def test_batch_norm_gets_one_warning_and_never_a_single_sample(caplog):
    class Normed(Witness):
        def __init__(self):
            super().__init__()
            self.net.insert(1, nn.BatchNorm1d(8).double())

    model = build(lightning.pytorch, Normed)
    trainer_for(lightning.pytorch, 2, split=True).fit(model, loader(11, 8), loader(5, 8))
    assert caplog.text.count("sync_batchnorm=True") == 1
    assert model.slices[1] == [[8, 9, 10], []]


def test_a_batch_smaller_than_the_ranks_leaves_some_idle(caplog):
    _, together = fit_both(lightning.pytorch, 3, Witness, lambda: loader(9, 2))
    assert together.slices[0] == [[0], [1], []]
    assert caplog.text.count("A batch of 2 cannot occupy 3 ranks") == 1


def test_summed_and_token_losses_that_the_step_scales_by_itself():
    class Summed(Regression):
        def training_step(self, batch, batch_idx):
            samples = self.trainer.strategy.reduce(torch.tensor(len(batch[0])), reduce_op="sum")
            return (self(batch[0]) - batch[1]).square().sum() / len(batch[0]) * samples

    class Tokens(Regression):
        def training_step(self, batch, batch_idx):
            tokens = batch[2] % 3 + 1
            summed = ((self(batch[0]) - batch[1]).square()[:, 0] * tokens).sum()
            counts = torch.stack([tokens.sum(), torch.tensor(len(tokens))]).double()
            all_tokens, all_samples = self.trainer.strategy.reduce(counts, reduce_op="sum")
            return summed / len(tokens) * all_samples / all_tokens

    for mixin in (Summed, Tokens):
        fit_both(lightning.pytorch, 3, mixin, lambda: loader(29, 7))


def test_parametrized_layers_extra_outputs_and_metrics_that_sync_in_the_step():
    class Model(Regression):
        def __init__(self):
            super().__init__()
            nn.utils.parametrizations.weight_norm(self.net[0])
            self.rows, self.in_training = (torchmetrics.SumMetric(dist_sync_on_step=True) for _ in range(2))

        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "rows": batch[2]}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert torch.equal(outputs["rows"], batch[2])
            assert self.in_training(len(batch[0])) == (1 if self.trainer.is_last_batch else 7)

        def validation_step(self, batch, batch_idx):
            assert self.rows(len(batch[0])) == len(batch[0])
            self.log("rows", self.rows)

    _, together = fit_both(lightning.pytorch, 3, Model, lambda: loader(29, 7))
    assert together.metrics["rows"] == 11


def test_batch_norm_over_images_uses_every_rank():
    class Model(Witness):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Unflatten(1, (1, 2, 2)), nn.BatchNorm2d(1), nn.Flatten(), self.net).double()

    trainer_for(lightning.pytorch, 2, split=True).fit(model := build(lightning.pytorch, Model), loader(4, 2))
    assert model.slices[0] == [[0], [1]]
