"""Random programs, each run by a plain Trainer and on several ranks. A seed says all about one."""

import random
from dataclasses import dataclass, replace

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy
from tests import one_device, ways
from tests.models import CAN_SHARD, Regression, build, rows


class Stream(IterableDataset):
    def __init__(self, size, shuffles):
        self.size, self.shuffles = size, shuffles

    def __iter__(self):
        data = rows(self.size)
        return (data[row] for row in (torch.randperm(self.size).tolist() if self.shuffles else range(self.size)))


class SizedStream(Stream):
    def __len__(self):
        return self.size


class ShufflesAtOnce:
    """A batch sampler that draws when `iter` is called, and not at its first batch."""

    def __init__(self, size, batch):
        self.size, self.batch = size, batch

    def __len__(self):
        return -(-self.size // self.batch)

    def __iter__(self):
        order = random.sample(range(self.size), self.size)
        return iter([order[start : start + self.batch] for start in range(0, self.size, self.batch)])


class Replay:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(random.sample(self.batches, len(self.batches)))


def dropping(samples):
    return None if any(row == 2 for _, _, row in samples) else default_collate(samples)


def generator():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "in order": lambda n, b, **o: DataLoader(rows(n), b, **o),
    "shuffled": lambda n, b, **o: DataLoader(rows(n), b, shuffle=True, **o),
    "drop last": lambda n, b, **o: DataLoader(rows(n + b), b, shuffle=True, drop_last=True, **o),
    "generator": lambda n, b, **o: DataLoader(rows(n), b, shuffle=True, generator=generator(), **o),
    "weighted": lambda n, b, **o: DataLoader(rows(n), b, sampler=WeightedRandomSampler(range(1, n + 1), n), **o),
    "subset": lambda n, b, **o: DataLoader(rows(2 * n), b, sampler=SubsetRandomSampler(range(n)), **o),
    "batch sampler": lambda n, b, **o: DataLoader(rows(n), batch_sampler=ShufflesAtOnce(n, b), **o),
    "by batches": lambda n, b, **o: DataLoader(
        rows(n), None, sampler=BatchSampler(RandomSampler(range(n)), b, False), **o
    ),
    "stream": lambda n, b, **o: DataLoader(Stream(n, shuffles=False), b, **o),
    "shuffled stream": lambda n, b, **o: DataLoader(Stream(n, shuffles=True), b, **o),
    "sized stream": lambda n, b, **o: DataLoader(SizedStream(n, shuffles=True), b),
    "no DataLoader": lambda n, b, **o: Replay(list(DataLoader(rows(n), b))),
    "dropping": lambda n, b, **o: DataLoader(rows(n), b, shuffle=True, collate_fn=dropping, **o),
}
UNSIZED = {"stream", "shuffled stream", "no DataLoader"}
HARMLESS = ("some stay idle", "Every rank runs every batch")
LOSSES = {
    "mean": lambda errors, rows: errors.square().mean(),
    "sum": lambda errors, rows: errors.square().sum() / 10,
    "root": lambda errors, rows: (errors.square().mean() + 0.1).sqrt(),
    "by tokens": lambda errors, rows: (errors.square() * (rows % 3 + 1)).sum() / (rows % 3 + 1).sum(),
    "masked": lambda errors, rows: errors[rows != 9].square().sum() / (rows != 9).sum().clamp(min=1),
    "pairs": lambda errors, rows: (errors[:, None] - errors).square().mean() + errors.mean().square(),
    "mixed up": lambda errors, rows: (errors + errors[torch.randperm(len(rows))]).square().mean() / 4,
}
LOGGED = {
    "mean": lambda errors: errors.mean(),
    "sum": lambda errors: errors.sum(),
    "median": lambda errors: errors.median(),
    "root": lambda errors: errors.square().mean().sqrt(),
    "count": lambda errors: (errors > 1).sum().double(),
    "share": lambda errors: (errors > 1).double().mean(),
}
HABITS = ("ends epochs", "skips", "counts", "draws", "steps its schedule", "centres", "changes late", "is manual")


class Model(Regression):
    def __init__(self, habits, loss, logged):
        super().__init__()
        self.kinds, self.automatic_optimization = (loss, logged), "is manual" not in habits
        self.register_buffer("centre", torch.zeros((), dtype=torch.float64))
        self.habits, self.trained_on, self.outputs, self.drawn, self.count = habits, [], [], [], 0
        self.error, self.train_error = torchmetrics.MeanAbsoluteError(), torchmetrics.MeanAbsoluteError()

    def loss(self, batch):
        errors = (self(batch[0]) - batch[1])[:, 0] - self.centre
        if not self.training:
            return errors.square().mean()
        self.log("drawn", LOGGED[self.kinds[1]](errors.detach()), on_epoch=True)
        if "centres" in self.habits:
            self.centre = 0.9 * self.centre + 0.1 * errors.detach().mean()
        late = errors.abs().max() if "changes late" in self.habits and self.global_step > 2 else 0
        return LOSSES[self.kinds[0]](errors, batch[2]) + late

    def training_step(self, batch, batch_idx):
        batch, others = (batch[0], batch[1:]) if isinstance(batch[0], list | tuple) else (batch, ())
        if "skips" in self.habits and batch_idx % 3 == 1:
            return None
        self.trained_on.append(batch[2])
        self.train_error.update(self(batch[0]), batch[1])
        self.log_dict({"train_error": self.train_error}, on_step=False, on_epoch=True)
        self.log("largest", batch[1].max(), reduce_fx="max", on_epoch=True)
        loss = sum((self(each[0]).square().mean() for each in others), super().training_step(batch, batch_idx))
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        return self.optimizers().step()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        for name, part in batch.items() if isinstance(batch, dict) else [("", batch)]:
            self.outputs.append(self(part[0]))
            self.error.update(self(part[0]), part[1])
            self.log(f"val_loss{name}", self.loss(part), batch_size=len(part[0]))
            if "counts" in self.habits:
                self.count += int((part[2] == 3).sum())

    def on_validation_epoch_end(self):
        self.log_dict({"median": torch.cat(self.outputs).median(), "error": self.error.compute()})
        self.outputs.clear()
        self.error.reset()

    def on_train_epoch_end(self):
        if "draws" in self.habits:
            self.drawn.append((torch.rand(()).item(), random.random()))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)
        interval = "step" if "steps its schedule" in self.habits else "epoch"
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9), "interval": interval}]


class EndsEpochs(Model):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if 5 in (batch[0] if isinstance(batch[0], list | tuple) else batch)[2] else None


@dataclass(frozen=True)
class Data:
    kind: str
    size: int
    batch: int
    options: dict

    @classmethod
    def draw(cls, chance, kinds):
        workers = {"num_workers": 1, "persistent_workers": chance.random() < 0.5} if chance.random() < 0.08 else {}
        return cls(chance.choice(kinds), chance.randint(6, 40), chance.randint(1, 12), workers)

    def make(self):
        return LOADERS[self.kind](self.size, self.batch, **self.options)


@dataclass(frozen=True)
class Program:
    ranks: int
    sharded: bool
    training: Data
    validation: list
    zipped: str | None
    habits: list
    settings: dict
    pieces: int | str | None
    loss: str
    logged: str
    beside: Data | None

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        training = Data.draw(chance, list(LOADERS))
        validation = [Data.draw(chance, list(LOADERS)[:-1]) for _ in range(chance.choice([0, 1, 1, 1, 2]))]
        zipped = chance.choice([None, "min_size", "max_size_cycle"]) if len(validation) == 2 else None
        habits = [each for each in HABITS if chance.random() < 0.15]
        choices = {
            "accumulate_grad_batches": [2, 3],
            "gradient_clip_val": [0.1],
            "limit_train_batches": [1, 3],
            "limit_val_batches": [1, 2, 5],
            "num_sanity_val_steps": [0, 1, -1],
            "max_steps": [1, 4, 7],
            "val_check_interval": [1] if training.kind in UNSIZED else [1, 0.5],
            "check_val_every_n_epoch": [2],
            "reload_dataloaders_every_n_epochs": [1],
        }
        settings = {name: chance.choice(values) for name, values in choices.items() if chance.random() < 0.25}
        sharded = chance.random() < 0.1 and CAN_SHARD
        ranks = chance.randint(2, 4)
        pieces = chance.choice([None, None, None, 2, 3, "auto"])
        loss, logged = (chance.choice(["mean"] * 2 + list(each)) for each in (LOSSES, LOGGED))
        beside = None
        if training.kind != "dropping" and chance.random() < 0.2:
            beside = Data.draw(chance, list(LOADERS)[:-1])
            beside = replace(beside, batch=training.batch) if chance.random() < 0.5 else beside
            settings.pop("val_check_interval", None)
        for name in ("accumulate_grad_batches", "gradient_clip_val") if "is manual" in habits else ():
            settings.pop(name, None)
        return cls(ranks, sharded, training, validation, zipped, habits, settings, pieces, loss, logged, beside)

    @property
    def can_be_divided(self):
        """Whether its first batch has a slice or a piece for each rank."""
        rows = min(
            each.batch if each.size >= each.batch else 0 for each in (self.training, self.beside or self.training)
        )
        is_trained_on = "ends epochs" not in self.habits and self.training.kind not in (
            "dropping",
            "no DataLoader",
            "batch sampler",
        )
        return is_trained_on and rows >= self.ranks * (3 if self.pieces == 3 else 2)

    def __call__(self, make_trainer):
        model = build(pl, EndsEpochs if "ends epochs" in self.habits else Model, self.habits, self.loss, self.logged)
        trainer, training = make_trainer(max_epochs=2, **self.settings), self.training.make()
        training = CombinedLoader([training, self.beside.make()], "max_size_cycle") if self.beside else training
        validation = [each.make() for each in self.validation]
        if self.zipped:
            validation = CombinedLoader(dict(zip("ab", validation, strict=True)), self.zipped)
        trainer.fit(model, training, validation if self.validation else None)
        exact = {
            "steps": (trainer.global_step, trainer.current_epoch),
            "weights": model.state_dict(),
            "kept": (model.trained_on, model.drawn, model.count, torch.rand(())),
            "predictions": make_trainer().predict(model, self.validation[0].make()) if self.validation else [],
        }
        return exact, dict(trainer.callback_metrics)


def check(seed):
    program = Program.draw(seed)
    expected, _ = one_device.run(program, None)
    strategy = one_device.in_pieces(program.pieces, TuneFSDPStrategy if program.sharded else TuneDDPStrategy)
    with ways.ways_taken() as lines:
        actual, said = one_device.run(program, program.ranks, strategy)
    said = [
        text for text in said if not (text.startswith(ways.NOTHING) and (program.sharded or not program.can_be_divided))
    ]
    assert lines or not program.can_be_divided, program
    for ours, theirs, tolerance in zip(actual, expected, (1e-9, 1e-5), strict=True):  # metrics count in float32
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance, equal_nan=True, msg=lambda text: f"{program}\n{text}"
        )
    assert not [text for text in said if not any(words in text for words in HARMLESS)], program
