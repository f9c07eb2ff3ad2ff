"""Any loader gives the samples that it gives on one device, and hooks draw the same random numbers."""

import dataclasses
import enum
import random
import threading

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, default_collate

from tests.models import Regression, Witness, build, from_every_rank, loader, rows, trainer_for
from tests.one_device import assert_one_answer, assert_warns, evaluating, fitting, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


def draw():
    return [torch.rand(()).item(), np.random.rand(), random.random()]


def test_hooks_between_the_steps_draw_one_devices_numbers_on_every_rank():
    def note(self, *args, **kwargs):
        self.drawn = [*getattr(self, "drawn", []), draw()]
        assert all(theirs == self.drawn for theirs in from_every_rank(self.drawn))

    stages = ("train", "train_epoch", "validation", "validation_epoch", "fit")
    names = ["setup", *(f"on_{stage}_{edge}" for stage in stages for edge in ("start", "end"))]
    mixin = type("Drawing", (Regression,), dict.fromkeys(names, note))
    data = (lambda: loader(13, 4, shuffle=True), lambda: [loader(7, 2, shuffle=True), loader(3, 2)])
    assert_one_answer(fitting(mixin, *data, keep=["drawn"], val_check_interval=2), 3)


def test_a_subset_that_is_drawn_anew_and_a_hook_that_reads_the_loader():
    class Subset(Dataset):
        chosen = range(12)

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return rows(40)[self.chosen[index]]

    class Model(Regression):
        def on_train_epoch_end(self):
            own = self.trainer.train_dataloader
            self.read = [torch.cat([batch[2] for batch in own]), own.batch_sampler.batch_size, len(own)]
            assert isinstance(own.sampler, RandomSampler)
            own.dataset.chosen = np.random.permutation(40)[:12].tolist()

    assert_one_answer(fitting(Model, lambda: DataLoader(Subset(), 5, shuffle=True), keep=["read"]))


class OwnIterator:
    def __init__(self):
        self.batches = list(loader(23, 5))

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position == len(self):
            raise StopIteration
        self.position += 1
        return self.batches[self.position - 1]


class Shuffling(IterableDataset):
    def __iter__(self):
        for row in np.random.permutation(23):
            x, y, number = rows(23)[row]
            yield x + torch.randn(4), y, number


class Doubling(DataLoader):
    def __iter__(self):
        return ((2 * x, y, row) for x, y, row in super().__iter__())


def without_row_7(samples):
    return None if any(row == 7 for _, _, row in samples) else default_collate(samples)


def only_some_rows(samples):
    return default_collate([sample for sample in samples if sample[2] % 5 > 1])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(23))


LOADERS = {
    "its own iterator": (OwnIterator, []),
    "a list of batches": (lambda: Replay(), []),
    "its own __iter__": (lambda: Doubling(rows(23), 5, shuffle=True), []),
    "indexed by slices": (lambda: DataLoader(rows(23), None, sampler=[slice(9), slice(9, 23)]), []),
    "indexed by batches": (
        lambda: DataLoader(rows(23), None, sampler=BatchSampler(RandomSampler(range(23)), 5, False)),
        [],
    ),
    "a stream with noise": (lambda: DataLoader(Shuffling(), 5), []),
    "the same with a worker": (lambda: DataLoader(Shuffling(), 5, num_workers=1), []),
    "dropped batches": (lambda: loader(23, 5, collate_fn=without_row_7), []),
    "dropped from a stream": (lambda: DataLoader(Stream(), 5, collate_fn=without_row_7), []),
    "filtered samples": (lambda: loader(23, 6, collate_fn=only_some_rows), []),
    "filtered from a stream": (lambda: DataLoader(Stream(), 6, collate_fn=only_some_rows), []),
    "smaller than the ranks": (lambda: loader(7, 2), ["some stay idle"]),
}


class Replay:
    def __iter__(self):
        return iter(loader(23, 5))


@pytest.mark.parametrize("kind", LOADERS)
def test_training_has_the_samples_of_one_device(kind):
    data, warns = LOADERS[kind]
    assert_one_answer(fitting(Regression, data, max_epochs=2), 3, warns=warns)


def test_evaluating_a_loader_that_is_its_own_iterator():
    assert_one_answer(evaluating("predict", Regression, OwnIterator), warns=["the loader is an iterator"])


def test_several_loaders_side_by_side():
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            return sum(map(self.loss, batch.values()))

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx), batch_size=1)

    def training(size=4):
        return {"a": loader(12, 4, shuffle=True), "b": loader(8, size, shuffle=True), "c": DataLoader(Shuffling(), 2)}

    def validation():
        return CombinedLoader({name: loader(13, 3, shuffle=True) for name in "ab"}, "min_size")

    assert_one_answer(fitting(Model, training, validation, limit_train_batches=7))
    assert_one_answer(fitting(Model, lambda: training(3), limit_train_batches=7))


class Kind(enum.Enum):
    ONLY = 1


@dataclasses.dataclass(slots=True)
class TimeFirst:
    kind: Kind
    x: torch.Tensor
    y: list


def time_first(samples):
    return TimeFirst(Kind.ONLY, torch.stack([x for x, _, _ in samples]).T, [y for _, y, _ in samples])


@pytest.mark.parametrize("dataset", [lambda: rows(23), Stream])
def test_no_axis_of_a_batch_is_guessed(dataset, caplog):
    class Model(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss((batch.x.T, torch.stack(batch.y)))

    assert_one_answer(fitting(Model, lambda: DataLoader(dataset(), 7, collate_fn=time_first)))
    assert "batch 3 or 4 for each rank, 7 for each step" in caplog.text


def test_a_loader_with_a_state_resumes_where_it_was(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def program(make_trainer):
        trainer = make_trainer(max_steps=3)
        trainer.fit(build(pl), StatefulDataLoader(rows(29), 5, shuffle=True))
        trainer.save_checkpoint(path := tmp_path / f"{trainer.world_size}.ckpt")
        data = StatefulDataLoader(rows(29), 5, shuffle=True)
        make_trainer(max_steps=9).fit(model := build(pl, Witness), data, ckpt_path=path)
        return model.steps, model.state_dict()

    assert len(assert_one_answer(program)[0]) == 6


def test_ranks_may_read_ahead_by_different_amounts():
    for slow in (0, 1):

        class Model(Regression):
            def train_dataloader(self, slow=slow):
                ahead = {"num_workers": 1, "prefetch_factor": 4} if self.global_rank != slow else {}
                return loader(29, 4, **ahead)

        assert_one_answer(fitting(Model, max_epochs=2, limit_train_batches=6))


def test_what_prepare_data_sets_reaches_every_rank():
    class Data(pl.LightningDataModule):
        def prepare_data(self):
            self.rows = rows(int(np.random.randint(10, 20)))

        def train_dataloader(self):
            return DataLoader(self.rows, 4, shuffle=True)

    class Locked(Regression):
        def prepare_data(self):
            self.lock = threading.Lock()

        def setup(self, stage):
            assert self.lock

    assert_one_answer(fitting(Regression, Data))
    with pytest.raises(AttributeError, match=r"`prepare_data` has set `model.lock`"):
        trainer_for(pl, 2).fit(build(pl, Locked), loader(4, 2))


SCALES = {"x": 1.0}
SHIFT = 0.0


class Scaling(Regression):
    offset = 0.0

    def prepare_data(self):
        global SHIFT
        SCALES["x"], SHIFT, Scaling.offset = 2.0, 1.0, 0.5
        self.net[0].weight.data.fill_(0.1)
        self.class_weights = None
        del self.lr

    def loss(self, batch):
        assert (self.class_weights, hasattr(self, "lr")) == (None, False)
        return super().loss([batch[0] * SCALES["x"] + SHIFT + self.offset, batch[1]])

    def teardown(self, stage):
        global SHIFT
        SCALES["x"], SHIFT, Scaling.offset = 1.0, 0.0, 0.0


def test_so_does_what_it_sets_in_modules_classes_and_weights():
    assert_one_answer(evaluating("validate", Scaling, lambda: loader(16, 4)))


class Augmented(Dataset):
    def __init__(self, source):
        self.source, self.generator = source, np.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, row):
        x, y, number = rows(12)[row]
        return x + (self.generator.random() if self.source == "own" else random.random()), y, number


class WithDropout(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.Dropout())


@pytest.mark.parametrize(
    ("mixin", "data"),
    [
        (WithDropout, lambda: loader(12, 4)),
        (Regression, lambda: DataLoader(Augmented("global"), 4)),
        (Regression, lambda: DataLoader(Augmented("global"), 4, num_workers=1)),
        (Regression, lambda: DataLoader(Augmented("own"), 4)),
    ],
)
def test_noise_gets_one_line_and_no_warning(mixin, data, caplog):
    assert_warns(run(fitting(mixin, data, lambda: loader(8, 2)), 2)[1])
    assert caplog.text.count("as another seed would") == 1


def test_workers_of_different_ranks_draw_different_noise():
    class Model(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.noise = from_every_rank((batch[0] - rows(12)[batch[2]][0])[0, 0].item())

    data = DataLoader(Augmented("global"), 4, num_workers=1, generator=torch.Generator().manual_seed(0))
    trainer_for(pl, 2, split=False, max_steps=1).fit(model := build(pl, Model), data)
    assert abs(model.noise[0] - model.noise[1]) > 1e-6


def test_a_sanity_check_reads_only_the_indices_that_it_uses():
    class Counting:
        drawn = 0

        def __len__(self):
            return 3_000_000

        def __iter__(self):
            for index in range(len(self)):
                self.drawn += 1
                yield index % 8

    validation = DataLoader(rows(8), 4, sampler=(sampler := Counting()))
    trainer_for(pl, 2, max_steps=1).fit(build(pl), loader(16, 4), validation)
    assert sampler.drawn == 8
