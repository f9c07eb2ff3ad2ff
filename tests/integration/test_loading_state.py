"""Datasets, samplers and `collate_fn`s that change, or are changed, as the batches are read."""

import io
import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from tests.models import Regression, loader, rows
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
FORMS = pytest.mark.parametrize("size", [None, 3], ids=["slices", "pieces"])
UNDIVIDED = "Every rank runs every batch"


class Scaled(Dataset):
    scale = 1.0

    def __init__(self, count=40):
        self.rows = rows(count)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y, number = self.rows[index]
        return self.scale * x, y, number


class Flowing(IterableDataset):
    def __iter__(self):
        return ({"x": x.tolist()[: 1 + number % 3], "y": y.clone()} for x, y, number in rows(40))


class WithoutLength:
    def __iter__(self):
        return iter(range(40))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("sampler", [None, WithoutLength()], ids=["with a length", "fetched ahead"])
def test_a_batch_is_loaded_with_the_settings_of_the_time_when_lightning_fetched_it(hook, sampler):
    def set_scale(self, *_):
        self.trainer.train_dataloader.dataset.scale = 2 + 0.1 * self.global_step

    model = type("Model", (Regression,), {hook: set_scale})
    assert_one_answer(fitting(model, lambda: DataLoader(Scaled(), 8, sampler=sampler), max_epochs=2))


@FORMS
def test_a_collate_fn_that_changes_a_streams_samples_in_place(size):
    def collate(samples):
        for each in samples:
            each["x"] += [1.0] + [0.0] * (3 - len(each["x"]))
            each["y"] *= 0.5
        return torch.tensor([each["x"] for each in samples]).double(), torch.stack([each["y"] for each in samples])

    program = fitting(Regression, lambda: DataLoader(Flowing(), 8, collate_fn=collate), max_epochs=1)
    assert_one_answer(program, strategy=in_pieces(size))


class Mixing:
    is_on = False

    def __call__(self, samples):
        x, y, numbers = default_collate(samples)
        return x + x.flip(0) if self.is_on else x, y, numbers


@FORMS
def test_a_collate_fn_that_a_hook_switches_to_mixing_in_mid_epoch(size):
    class Model(Regression):
        def on_train_batch_end(self, *_):
            self.trainer.train_dataloader.collate_fn.is_on = self.global_step >= 5

    program = fitting(Model, lambda: loader(64, 8, collate_fn=Mixing()), max_epochs=1)
    assert_one_answer(program, strategy=in_pieces(size))


class Counting(Scaled):
    def __init__(self):
        super().__init__()
        self.visits = np.zeros(40)

    def __getitem__(self, index):
        self.visits[index] += 1
        return super().__getitem__(index)


class Fading(Scaled):
    def __getitem__(self, index):
        x, y, number = self.rows[index]
        return x.mul_(0.9), y, number


class Iterating(Scaled):
    def __init__(self):
        super().__init__()
        self.places = itertools.cycle(range(37))

    def __getitem__(self, index):
        return super().__getitem__(next(self.places))


@pytest.mark.parametrize("kind", [Counting, Fading, Iterating])
def test_a_training_dataset_that_reading_changes(kind):
    class Model(Regression):
        def on_train_epoch_end(self):
            self.log("visits", float(np.sum(getattr(self.trainer.train_dataloader.dataset, "visits", 0))))

    assert_one_answer(fitting(Model, lambda: DataLoader(kind(), 8), max_epochs=2))


class Vocabulary:
    def __init__(self):
        self.words = {}

    def __call__(self, samples):
        x, y, numbers = default_collate(samples)
        return x + torch.tensor([[self.words.setdefault(int(each), len(self.words))] for each in numbers]), y


@pytest.mark.parametrize(
    "data", [lambda: loader(24, 4, collate_fn=Vocabulary()), lambda: DataLoader(Iterating(), 8)], ids=["words", "cycle"]
)
def test_validation_batches_that_depend_on_earlier_ones(data):
    assert_one_answer(fitting(Regression, lambda: loader(16, 8), data, max_epochs=2), warns=["loading a batch changes"])


def test_a_cache_in_a_validation_dataset_keeps_it_divided():
    class Caching(Scaled):
        def __getitem__(self, index):
            return vars(self).setdefault("cache", {}).setdefault(index, super().__getitem__(index))

    assert_one_answer(fitting(Regression, lambda: loader(16, 8), lambda: DataLoader(Caching(), 8), max_epochs=1))


class Refilling:
    def __len__(self):
        return 4

    def __iter__(self):
        batch = []
        for start in range(0, 24, 6):
            batch[:] = range(start, start + 6)
            yield batch


def test_a_validation_sampler_that_refills_one_list():
    data = lambda: loader(16, 8), lambda: DataLoader(rows(24), batch_sampler=Refilling())
    assert_one_answer(fitting(Regression, *data, max_epochs=1))


class Continuing(IterableDataset):
    place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield rows(29)[self.place % 29]


class KeepingItsIterator(DataLoader):
    def __iter__(self):
        if "endless" not in vars(self):
            self.endless = (each for _ in itertools.count() for each in DataLoader(self.dataset, 4))
        return itertools.islice(self.endless, len(self))


@pytest.mark.parametrize("data", [lambda: DataLoader(Continuing(), 4), lambda: KeepingItsIterator(rows(20), 4)])
def test_a_validation_that_is_run_again_gets_the_same_batches_from_a_loader_that_goes_on(data):
    class Model(Regression):
        running = 0.0

        def validation_step(self, batch, batch_idx):
            self.running = 0.5 * self.running + self.loss(batch).item()

    program = fitting(Model, lambda: loader(16, 8), data, keep=["running"], limit_val_batches=5, max_epochs=2)
    assert_one_answer(program, warns=[UNDIVIDED])


def test_a_validation_that_writes_labels_into_the_training_set():
    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            self.trainer.train_dataloader.dataset.tensors[1][batch[2].cpu()] = self(batch[0]).cpu()

    program = fitting(Model, lambda: loader(24, 8), lambda: loader(24, 4), num_sanity_val_steps=0)
    assert_one_answer(program, warns=[UNDIVIDED])


def test_lists_of_samples_are_weighed_by_the_first_ones_length():
    """That is Lightning's guess at the batch's size. In the first batch it is also the greatest."""

    class Model(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", torch.stack([self(each).mean() for each in batch]).mean())

    def data():
        lengths = [9, 2, 3, 2, 4, 2] * 2 + [2, 3, 5, 7, 2, 3] + [9, 2, 3, 2, 4, 2]
        return DataLoader([rows(each, seed).tensors[0] for seed, each in enumerate(lengths)], 6, collate_fn=list)

    program = fitting(Model, lambda: loader(8, 8), data, num_sanity_val_steps=0, max_epochs=1)
    assert_one_answer(program, 1, strategy=in_pieces(3))


def test_predictions_that_sample_from_a_stream_over_an_open_file():
    class Lines(IterableDataset):
        def __init__(self):
            self.file = io.StringIO("\n".join(map(str, range(30))))

        def __iter__(self):
            return ([torch.full((4,), float(line)).double()] for line in self.file)

    class Model(Regression):
        def predict_step(self, batch, batch_idx):
            return self(batch[0]) + torch.rand(())

    assert_one_answer(evaluating("predict", Model, lambda: DataLoader(Lines(), 4)), warns=["cannot be read a second"])


def test_predictions_in_pieces_keep_the_order_of_a_collate_fn_that_sorts():
    """The batches that are rehearsed are in order already."""

    def data():
        order, by_number = [*range(12), *range(17, 11, -1), *range(18, 24)], lambda sample: int(sample[2])
        return loader(24, 6, sampler=order, collate_fn=lambda samples: default_collate(sorted(samples, key=by_number)))

    assert_one_answer(evaluating("predict", Regression, data), 1, strategy=in_pieces(3))


def test_a_stream_whose_samples_cannot_leave_a_worker_before_they_are_collated():
    class Views(IterableDataset):
        def __iter__(self):
            return (memoryview(x.numpy()) for x, _, _ in rows(24))

    def collate(samples):
        return (x := torch.tensor([each.tolist() for each in samples], dtype=torch.float64)), x[:, :1]

    program = fitting(Regression, lambda: DataLoader(Views(), 8, collate_fn=collate, num_workers=1), max_epochs=1)
    assert_one_answer(program)
