"""Datasets, samplers and `collate_fn`s that change, or are changed, as the batches are read."""

import io
import itertools
import pickle
import sqlite3

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from tests.models import Regression, Witness, build, loader, rows, trainer_for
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


class Broken(Scaled):
    """No rehearsal of a first, second or fourth step meets the sample."""

    def __init__(self, index):
        super().__init__(80)
        self.index = index

    def __getitem__(self, index):
        return None if index == self.index else super().__getitem__(index)


def refill_from_the_front(samples):
    sound = list(filter(None, samples))
    return default_collate(sound + sound[: len(samples) - len(sound)])


def refill_from_the_end(samples):
    return default_collate([each or samples[-1] for each in samples])


def shrink_outliers(samples):
    x, y, numbers = default_collate([each or (torch.full((4,), 50.0).double(), *rows(1)[0][1:]) for each in samples])
    if x.max() > 20:
        x = x / x.max()
    return x, y, numbers


@pytest.mark.parametrize(
    ("collate", "index", "size", "workers"),
    [
        (refill_from_the_front, 57, None, 0),
        (refill_from_the_front, 57, 3, 1),
        (refill_from_the_end, 50, None, 0),
        (shrink_outliers, 64, 3, 0),
    ],
)
def test_a_collate_fn_that_mixes_samples_in_a_rare_batch(collate, index, size, workers):
    program = fitting(Regression, lambda: DataLoader(Broken(index), 10, collate_fn=collate, num_workers=workers))
    assert_one_answer(program, strategy=in_pieces(size), max_epochs=1)


@pytest.mark.parametrize(("count", "size"), [(30, 10), (46, 8)], ids=["in every batch", "in the last"])
def test_a_collate_fn_that_trims_to_an_even_size(count, size):
    def data():
        return loader(count, size, collate_fn=lambda samples: default_collate(samples[: len(samples) // 2 * 2]))

    assert_one_answer(fitting(Regression, data, max_epochs=1))


@pytest.mark.parametrize("named", [int, str])
def test_a_collate_fn_that_takes_the_task_from_the_first_sample(named):
    """One late batch has samples of both tasks."""

    class Model(Regression):
        def loss(self, batch):
            return super().loss([batch[0] * (1 + int(batch[2])), batch[1]])

    def collate(samples):
        x, y, numbers = default_collate(samples)
        return x, y, named(int(numbers[0]) // 53)

    assert_one_answer(
        fitting(Model, lambda: loader(80, 10, collate_fn=collate), max_epochs=1), 1, strategy=in_pieces(5)
    )


def test_a_collate_fn_that_drops_a_rare_sample_keeps_the_step_divided():
    def data():
        return DataLoader(
            Broken(57), 10, collate_fn=lambda samples: default_collate([each for each in samples if each])
        )

    model = build(pl, Witness)
    trainer_for(pl, 2, split=True, max_epochs=1).fit(model, data())
    assert [list(map(len, step)) for step in model.slices] == [[5, 5]] * 5 + [[5, 4]] + [[5, 5]] * 2


class EveryOther:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        return by_the_worker(samples, self.calls % 2)


def by_the_worker(samples, shift=None):
    x = torch.tensor([each["x"][:1] * 4 for each in samples]).double()
    return x + (get_worker_info().id if shift is None else shift), torch.stack([each["y"] for each in samples])


@pytest.mark.parametrize("collate", [EveryOther, lambda: by_the_worker], ids=["counts", "asks"])
def test_a_streams_collate_fn_that_needs_its_worker(collate):
    program = fitting(Regression, lambda: DataLoader(Flowing(), 8, collate_fn=collate(), num_workers=2), max_epochs=1)
    assert_one_answer(program)


class InAFile(Scaled):
    file = None

    def __init__(self, path, way):
        super().__init__()
        self.path, self.way = path, way
        if way in ("goes on", "skips a header"):
            self.file = open(path)  # noqa: SIM115
        if way == "skips a header":
            next(self.file)

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path)  # noqa: SIM115
            if self.way == "seeks":
                self.offsets = [3 * line for line in range(40)]
        if self.way == "seeks":
            self.file.seek(self.offsets[index])
        return super().__getitem__(int(self.file.readline()))


@pytest.mark.parametrize("way", ["goes on", "skips a header", "opens late", "seeks"])
def test_a_dataset_that_reads_an_open_file(way, tmp_path):
    (path := tmp_path / "rows").write_text("".join(f"{7 * line % 40:02}\n" for line in range(50)))

    class Model(Regression):
        def train_dataloader(self):
            return DataLoader(InAFile(path, way), 8)

        val_dataloader = train_dataloader

    program = fitting(Model, max_epochs=1, num_sanity_val_steps=0)
    assert_one_answer(program, warns=[] if way == "seeks" else ["loading a batch changes"])


def test_a_dataset_that_reads_a_file_at_its_first_sample_and_closes_it(tmp_path):
    (path := tmp_path / "scale").write_text("2")

    class Closing(Scaled):
        def __getitem__(self, index):
            if "scale" not in vars(self):
                with self.file:
                    self.scale = float(self.file.read())
            return super().__getitem__(index)

    class Model(Regression):
        def val_dataloader(self):
            (dataset := Closing()).file = path.open()
            return DataLoader(dataset, 8)

    assert_one_answer(fitting(Model, lambda: loader(16, 8), max_epochs=1))


def test_a_log_that_a_step_opens_is_opened_once(tmp_path):
    class Model(Regression):
        file, steps = None, 0

        def training_step(self, batch, batch_idx):
            if self.file is None:
                self.file = (tmp_path / type(self.trainer.strategy).__name__).open("x")
            self.steps += 1
            return self.loss(batch)

    assert_one_answer(fitting(Model, lambda: loader(32, 8), keep=["steps"], max_epochs=1), 1, strategy=in_pieces(4))


class Preparing(Regression, pl.LightningModule):
    def prepare_data(self, tries=2):
        self.rates = [pickle.loads(pickle.dumps(self)).lr] + (self.prepare_data(tries - 1) if tries else [])
        return self.rates


def test_a_prepare_data_that_calls_itself_and_pickles_its_model_as_for_a_pool():
    trainer = trainer_for(pl, 1, strategy=in_pieces(4)(), max_epochs=1)
    trainer.fit(model := Preparing(), loader(8, 8))
    assert model.rates == [0.05] * 3


def test_a_step_that_opens_a_handle_along_with_other_attributes():
    class Model(Regression):
        table = None

        def training_step(self, batch, batch_idx):
            if self.table is None:
                self.table, self.scale = sqlite3.connect(":memory:"), 0.5
            return self.scale * self.loss(batch)

    assert_one_answer(fitting(Model, lambda: loader(32, 8), max_epochs=1))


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


class Reshuffling(Scaled):
    def __init__(self, at):
        super().__init__()
        self.at, self.order = at, list(range(40))

    def __getitem__(self, index):
        sample = super().__getitem__(self.order[index])
        if index == self.at:
            self.order[:] = [self.order[7 * place % 40] for place in range(1, 41)]
        return sample


class WithACursor(Scaled):
    """It needs its worker, and draws a number that does not show."""

    def __getitem__(self, index):
        self.place = (self.place + 1 + int(torch.rand(()))) % 37
        return super().__getitem__(self.place)


class Naming(Scaled):
    def __getitem__(self, index):
        names = vars(self).setdefault("names", {})
        return super().__getitem__(names.setdefault(index // 2, len(names)))


def place_the_cursor(worker):
    get_worker_info().dataset.place = 5 * worker


@pytest.mark.parametrize(
    ("data", "size"),
    [
        (lambda: DataLoader(Reshuffling(39), 8), None),
        (lambda: DataLoader(Reshuffling(0), 8, sampler=range(39, -1, -1)), 3),
        (lambda: DataLoader(Reshuffling(39), 8, num_workers=1, persistent_workers=True), None),
        (lambda: DataLoader(WithACursor(), 8, num_workers=2, worker_init_fn=place_the_cursor), 3),
        (lambda: DataLoader(Naming(), 8, num_workers=1), None),
    ],
    ids=["at its last index", "at its first", "in a lasting worker", "a cursor in each worker", "a vocabulary in one"],
)
def test_a_dataset_that_rearranges_itself_as_it_is_read(data, size):
    program = fitting(Regression, data, data, max_epochs=2, num_sanity_val_steps=0)
    assert_one_answer(program, strategy=in_pieces(size), warns=["loading a batch changes"])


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


def test_a_validation_dataset_that_a_hook_changes_between_the_batches():
    class Model(Regression):
        def val_dataloader(self):
            self.held_out = Scaled()
            return DataLoader(self.held_out, 8)

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.held_out.scale = 2.0 + batch_idx

    assert_one_answer(fitting(Model, lambda: loader(16, 8), max_epochs=2), warns=["held_out.scale"])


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
