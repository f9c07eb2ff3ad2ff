"""State that lives on the card is undone, merged and resumed. One search serves all the tests."""

import dataclasses
import os
from functools import cache

import lightning.pytorch as pl
import pytest
import torch
from ray import tune
from torch.utils.data import default_collate

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
from lightning_tune_dp._ranks import call
from tests.integration.test_any_step import NormalizedDice
from tests.models import Regression, build, loader, trainer_for
from tests.searches import search
from tests.steps import STEPS, Classifier

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


class Cramped(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("codebook", torch.zeros(300, 100))

    def on_train_start(self):
        self.counts = [torch.zeros(2, device=self.device) for _ in range(3)]

    def training_step(self, batch, batch_idx):
        self.codebook.data[171, 37] += len(batch[0])
        self.counts[1].add_(len(batch[0]))
        if batch[0].is_cuda and batch_idx >= 2 and len(batch[0]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.loss(batch)


def undo(make_trainer):
    strategy = TuneDDPStrategy(micro_batch_size="auto")
    make_trainer(strategy=strategy, max_epochs=1).fit(model := build(pl, Cramped), loader(48, 12))
    return {"codebook": model.codebook, "count": model.counts[1]}


class Collecting(Regression):
    def on_validation_start(self):
        self.errors, self.last = [torch.ones(1, dtype=torch.float64, device=self.device)], {}

    def validation_step(self, batch, batch_idx):
        self.centre = batch[0].mean(0)
        self.errors.append((self(batch[0] - self.centre) - batch[1])[:, 0])
        self.last["loss"] = self.loss(batch)

    def on_validation_epoch_end(self):
        assert {each.device for each in (*self.errors, self.centre, self.last["loss"])} == {self.device}


def merge(make_trainer):
    make_trainer().validate(model := build(pl, Collecting), loader(29, 3), verbose=False)
    return {"errors": torch.cat(model.errors), "centre": model.centre, "loss": model.last["loss"]}


class Averaging(Regression):
    def on_train_start(self):
        self.averages = {"first layer": self.net[0].weight.detach().clone()}

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.net[0].weight - self.averages["first layer"]).square().sum()

    def on_train_epoch_end(self):
        self.averages["first layer"].lerp_(self.net[0].weight.detach(), 0.25)


def resume(make_trainer):
    make_trainer(callbacks=[TuneReportCallback()]).fit(model := build(pl, Averaging), loader(16, 8), loader(4, 2))
    return model.state_dict() | model.averages


class Collating(Regression):
    def collate(self, samples):
        return default_collate(samples)


def collate_in_a_worker(make_trainer):
    """Through the method the worker reaches weights on a card, which it must not touch."""
    model = build(pl, Collating)
    make_trainer(max_epochs=1).fit(model, loader(16, 8, collate_fn=model.collate, num_workers=1))
    return model.state_dict()


def training(mixin, **arguments):
    def program(make_trainer):
        trainer = make_trainer(strategy=TuneDDPStrategy(**arguments), max_epochs=1)
        trainer.fit(model := build(pl, mixin), loader(64, 16))
        return model.state_dict()

    return program


class ClampedCount(Classifier):
    def criterion(self, logits, labels, batch):
        labels = labels.masked_fill((batch[2] % 4 == 1) | (batch[2] // 8 == 5), -100)
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum().clamp(min=1)


class MadeFromTheLoss(Classifier):
    """That is NaN in a part without targets."""

    def criterion(self, logits, labels, batch):
        labels = labels.masked_fill((batch[2] % 4 == 1) | (batch[2] // 8 == 5), -100)
        loss = super().criterion(logits, labels, batch)
        self.kept.append(loss.detach() * (labels >= 0).sum())
        return loss

    def on_train_end(self):
        self.register_buffer("sums", torch.stack(self.kept))


class LogsWithItsCount(Classifier):
    def criterion(self, logits, labels, batch):
        is_known = (batch[2] % 4 != 1) & (batch[2] // 8 != 5)
        loss = logits[is_known].square().mean() * self.net[2].bias.exp().sum()
        self.log("loss", loss, batch_size=is_known.sum())
        return loss


class OnUnlikeCards(Regression):
    """Simulated cards are all alike, and draw on the CPU. So this stands in for both differences."""

    def on_fit_start(self):
        if this_call := call.current():
            this_call.processes[1] = dataclasses.replace(this_call.processes[1], build=(8, 6, 82))

    def training_step(self, batch, batch_idx):
        if self.device.type == "cuda":
            torch.rand((), generator=torch.cuda.default_generators[self.device.index])
        return (self(batch[0]) + 1e-3 * int(os.environ.get("RANK", 0)) - batch[1]).square().mean()


PROGRAMS = {program.__name__: program for program in (undo, merge, resume, collate_in_a_worker)} | {
    "a mean over targets": training(STEPS["RarelyIgnored"][0], micro_batch_size=3),
    "a clamped count of targets": training(ClampedCount),
    "a sum from the loss": training(MadeFromTheLoss),
    "a count as the batch size": training(LogsWithItsCount),
    "noise on unlike cards": training(OnUnlikeCards),
    "divided calls": training(NormalizedDice),
}


class Pause(tune.schedulers.FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE if trial.config["program"] == "resume" else self.CONTINUE


@cache
def on_cards():
    """The result of each program's trial, and the folder of what they have returned."""
    folder = os.getcwd()

    def train(config):
        found = PROGRAMS[config["program"]](
            lambda **options: trainer_for(pl, 2, split=True, accelerator="gpu", devices="auto", **options)
        )
        torch.save({name: value.cpu() for name, value in found.items()}, f"{folder}/{config['program']}.pt")

    space = {"program": tune.grid_search(list(PROGRAMS))}
    trainable = with_devices(train, lambda config: 1 if config["program"] == "undo" else 2)
    results = search(trainable, space, scheduler=Pause(), max_concurrent_trials=1)
    return dict(zip(PROGRAMS, results, strict=True)), folder


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_state_is_that_of_one_cpu(name):
    results, folder = on_cards()
    assert results[name].error is None
    expected = PROGRAMS[name](lambda **options: trainer_for(pl, None, **options))
    torch.testing.assert_close(torch.load(f"{folder}/{name}.pt"), dict(expected), rtol=0, atol=1e-9)
