"""What a step takes from outside its tensors and its model: strings, other trained tensors, the number of ranks."""

from collections import Counter

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_tune_dp import TuneDDPStrategy
from tests.models import Regression, Witness, build, loader, rows, trainer_for
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces, warnings_said
from tests.steps import Classifier, each_loss
from tests.ways import CALLS, STEP, assert_exact

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def named(name_of):
    return lambda: DataLoader([(*sample, name_of(int(sample[2]))) for sample in rows(48)], 8)


def user_of(row):
    """Only the sixth batch has one twice."""
    return f"user {41 if row == 45 else row}"


def training(criterion, data=None, **options):
    class Model(Classifier):
        def criterion(self, logits, labels, batch):
            return criterion(self, each_loss(logits, labels), batch[3])

    return fitting(Model, data or named(user_of), keep=["kept"], max_epochs=1, limit_val_batches=0, **options)


def weighted_by_user(_, losses, users):
    counts = Counter(users)
    weights = losses.new_tensor([1 / counts[each] for each in users])
    return (losses * weights).sum() / weights.sum()


def logging_their_number(model, losses, users):
    model.log("users", float(len(set(users))))
    return losses.mean()


def keeping_their_number(model, losses, users):
    model.kept.append(len(np.unique(users)))
    return losses.mean()


@pytest.mark.parametrize("criterion", [weighted_by_user, logging_their_number, keeping_their_number])
def test_strings_that_are_all_distinct_in_the_rehearsals(criterion):
    assert_exact(training(criterion), CALLS)


def test_weights_from_numpy_that_are_all_alike_in_the_rehearsals():
    def criterion(_, losses, languages):
        weights = np.array([3.0 if each == "rare" else 1.0 for each in languages])
        return (losses * torch.from_numpy(weights / weights.mean()).to(losses)).mean()

    assert_exact(training(criterion, named(lambda row: "rare" if row == 44 else "usual")), CALLS)


def test_strings_that_each_count_by_themselves_leave_the_step_divided():
    def criterion(model, losses, users):
        model.kept.extend(map(len, users))
        return (losses * losses.new_tensor([sum(each.encode()) / 500 for each in users])).mean()

    assert_exact(training(criterion), STEP)


def test_a_dataset_that_refuses_a_repeated_index():
    class Increasing(Subset):
        def __getitems__(self, indices):
            if indices != sorted(set(indices)):
                raise TypeError("Indexing elements must be in increasing order")
            return super().__getitems__(indices)

    program = fitting(Classifier, lambda: DataLoader(Increasing(rows(16), range(16)), 8), limit_val_batches=0)
    assert_exact(program, STEP)


def test_an_evaluation_in_pieces_that_counts_distinct_strings():
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            self.log("users", float(len(set(batch[3]))))
            self.log("error", self.loss(batch))

    assert_one_answer(evaluating("validate", Model, named(user_of)), strategy=in_pieces(4), tolerance=1e-6)


def test_a_head_that_the_first_samples_task_chooses():
    class Model(Classifier):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({task: nn.Linear(3, 3) for task in ("usual", "rare")}).double()

        def criterion(self, logits, labels, batch):
            return super().criterion(self.heads[batch[3][0]](logits), labels, batch)

    data = named(lambda row: "rare" if row == 44 else "usual")
    assert_one_answer(fitting(Model, data, max_epochs=1, limit_val_batches=0))
    assert_one_answer(evaluating("validate", Model, data), strategy=in_pieces(4), tolerance=1e-6)


def test_an_evaluation_in_pieces_that_pads_its_texts_in_python():
    class Model(Classifier):
        def validation_step(self, batch, batch_idx):
            longest = max(map(len, batch[3]))
            tokens = torch.tensor([list(each.ljust(longest).encode()) for each in batch[3]]).to(batch[0])
            self.log("mean", self(batch[0] * tokens.mean(1, keepdim=True) / 100).mean())

    data = named(lambda row: "a longer text" if row == 44 else "text")
    assert_one_answer(evaluating("validate", Model, data), strategy=in_pieces(4), tolerance=1e-6)


@pytest.mark.parametrize(("start", "size"), [(0, None), (4, 2)], ids=["slices", "pieces, from the fifth step"])
def test_a_tensor_that_a_hook_trains_by_itself(start, size):
    class Model(Regression):
        def on_train_start(self):
            self.shift = torch.zeros(4, dtype=torch.float64, device=self.device)

        def on_train_batch_start(self, batch, batch_idx):
            self.shift.requires_grad_(self.global_step >= start)

        def forward(self, x):
            return self.net(x + self.shift)

        def on_train_batch_end(self, *_):
            self.shift.data += self.shift.grad if self.shift.requires_grad else 0
            self.shift.grad = None

    program = fitting(Model, lambda: loader(48, 8), keep=["shift"], max_epochs=1, limit_val_batches=0)
    assert_exact(program, CALLS, strategy=in_pieces(size), because="gradient for `model.shift`")


def test_a_hook_that_reads_the_gradient_of_the_batch():
    class Model(Classifier):
        def loss(self, batch):
            batch[0].requires_grad_()
            return super().loss(batch)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.kept.append(batch[0].grad)

    assert_exact(fitting(Model, lambda: loader(48, 8), keep=["kept"], max_epochs=1, limit_val_batches=0), CALLS)


def test_an_iterator_in_a_closure_is_not_used_up_by_rehearsals():
    def program(make_trainer):
        numbers = iter(range(1, 100))

        class Model(Regression):
            def loss(self, batch):
                return super().loss(batch) / next(numbers)

        return fitting(Model, lambda: loader(48, 8), max_epochs=1, limit_val_batches=0)(make_trainer)

    assert_one_answer(program)


def test_nor_is_one_that_an_evaluation_in_pieces_draws_from():
    class Model(Regression):
        def on_validation_start(self):
            self.numbers = iter(range(1, 100))

        def loss(self, batch):
            return super().loss(batch) / next(self.numbers)

    program = evaluating("validate", Model, lambda: loader(48, 8))
    assert_one_answer(program, strategy=in_pieces(3), tolerance=1e-6, warns=["`model.numbers`"])


class ScheduledByItsDevices(Witness):
    @property
    def devices(self):
        return max(1, self.trainer.num_devices)

    def steps_on(self, count):
        return 6 // count

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps_on(self.devices))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Linearly(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, devices):
        self.devices = devices
        super().__init__(optimizer)

    def get_lr(self):
        return [each * self.devices for each in self.base_lrs]


class WithItsOwnScheduler(Regression):
    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [Linearly(optimizer, devices=self.trainer.world_size)]


class BatchedByItsDevices(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(48, 8 // self.trainer.world_size)

    test_dataloader = train_dataloader


class WarmedUpBySamples(Regression):
    def loss(self, batch):
        samples = self.global_step * 8 * self.trainer.world_size
        return super().loss(batch) * min(1, (samples + 8) / 64)

    def on_train_epoch_start(self):
        if isinstance(sampler := self.trainer.train_dataloader.sampler, torch.utils.data.DistributedSampler):
            sampler.set_epoch(self.current_epoch)

    def on_train_epoch_end(self):
        self.log("mean", self.all_gather(torch.ones((), device=self.device)).mean())


def typed_at_a_prompt(source):
    exec(source, names := {"Regression": Regression, "__name__": "__main__"})
    return names["Model"]


WITHOUT_A_SOURCE = """
class Model(Regression):
    def loss(self, batch):
        return super().loss(batch) * self.trainer.world_size
"""


@pytest.mark.parametrize(
    ("mixin", "data", "name"),
    [
        (ScheduledByItsDevices, lambda: loader(48, 8), "num_devices"),
        (WithItsOwnScheduler, lambda: loader(48, 8), "world_size"),
        (Regression, BatchedByItsDevices, "world_size"),
        (WarmedUpBySamples, lambda: loader(48, 8), "world_size"),
        (typed_at_a_prompt(WITHOUT_A_SOURCE), lambda: loader(48, 8), "world_size"),
    ],
    ids=["a schedule", "a scheduler", "a batch size", "a count of samples", "no source"],
)
def test_a_fit_that_scales_by_the_number_of_ranks_gets_one(mixin, data, name):
    program = fitting(mixin, data, max_epochs=1, limit_val_batches=0)
    assert_one_answer(program, warns=[f"one device, since its code computes with `{name}`"])


def test_so_does_that_of_a_test():
    class Model(Regression):
        def loss(self, batch):
            return super().loss(batch).sqrt()

    assert_one_answer(evaluating("test", Model, BatchedByItsDevices), warns=["`test` runs on one device"])


class AsksWhetherItIsAlone(Witness):
    def setup(self, stage):
        self.syncs = self.trainer.world_size > 1
        self.results = [None] * self.trainer.world_size
        self.workers = 8 // self.trainer.num_devices
        total = 8 * self.trainer.world_size
        print(total)

    def test_dataloader(self):
        return loader(48, 8 // self.trainer.world_size)


@pytest.mark.parametrize(("mixin", "splits"), [(ScheduledByItsDevices, False), (AsksWhetherItIsAlone, True)])
def test_other_uses_of_that_number_keep_all_ranks(mixin, splits):
    trainer = trainer_for(pl, 2, strategy=TuneDDPStrategy(split_batches=splits), max_epochs=1, limit_val_batches=0)
    with warnings_said() as said:
        trainer.fit(model := build(pl, mixin), loader(16, 8))
    assert (len(model.slices[0]), said) == (2, [])
