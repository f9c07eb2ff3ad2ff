"""What was on a card is there again after a resume or an undo. `make test-steps-on-cards` runs these."""

import copy
import gc
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_tune_dp import TuneReportCallback
from lightning_tune_dp._ranks.transport.digests import digest
from tests.integration.test_snapshots import attempt
from tests.models import ACCELERATOR, Regression, build, loader, trainer_for
from tests.one_device import assert_one_answer, evaluating, fitting, in_pieces

pytestmark = [pytest.mark.skipif(ACCELERATOR == "cpu", reason="needs a card"), pytest.mark.usefixtures("cluster")]


def fit(mixin, seed=0, data=None, callbacks=lambda model: []):
    pl.seed_everything(seed, verbose=False)
    model = build(pl, mixin, seed=seed)
    trainer = trainer_for(pl, None, callbacks=[TuneReportCallback(on="train_epoch_end"), *callbacks(model)])
    trainer.fit(model, data or loader(16, 8))
    return model


def after(epochs, program):
    checkpoint = None
    for _ in range(epochs):
        checkpoint = attempt(program, checkpoint, pauses=True)[2]
    return checkpoint


def finished(program, checkpoint=None, **options):
    return attempt(program, checkpoint, pauses=False, **options)[1]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
def test_a_large_tensor_has_one_digest_wherever_it_lies(dtype):
    values = torch.randint(2, (2**20 + 5,), generator=torch.Generator().manual_seed(0)).to(dtype)
    assert digest(values.cuda()) == digest(values) != digest(values.roll(1).cuda())


class InMemory:
    def __init__(self, seed):
        self.labels = torch.randperm(16, generator=torch.Generator().manual_seed(seed)).cuda()
        self.x = self.labels[:, None].double().expand(16, 4) / 16

    def __iter__(self):
        return ((x, labels[:, None].double()) for x, labels in zip(self.x.split(8), self.labels.split(8), strict=True))


def test_another_split_keeps_its_labels():
    finished(partial(fit, Regression, data=(data := InMemory(1))), after(1, partial(fit, Regression, data=InMemory(0))))
    assert data.labels.tolist() == InMemory(1).labels.tolist()


def teacher():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1)).double().eval().requires_grad_(False)


class Distilling(Regression):
    begins_in = 1

    def __init__(self):
        super().__init__()
        self.others = [teacher()]

    def loss(self, batch):
        if self.current_epoch < self.begins_in:
            return super().loss(batch)
        if self.others[0][0].weight.device != self.device:
            self.others[0].to(self.device)
        return (self(batch[0]) - self.others[0](batch[0])).square().mean()


def test_a_module_that_a_step_moves_is_not_split_by_an_undo():
    assert_one_answer(fitting(Distilling, lambda: loader(16, 8), max_epochs=2), 1, strategy=in_pieces(4))


class Scaling(Regression):
    def __init__(self):
        super().__init__()
        self.scale, self.judges, self.errors = torch.ones(2, dtype=torch.float64), [teacher()], []

    def validation_step(self, batch, batch_idx):
        self.scale = self.scale.to(self.device)
        self.errors.append(self.judges[0].to(self.device)(batch[0]))

    def on_validation_epoch_end(self):
        self.log("error", (torch.cat(self.errors) * self.scale).mean())


@pytest.mark.parametrize("samples", [4, 16])
def test_a_rank_without_a_batch_also_has_what_a_step_has_moved(samples):
    assert_one_answer(evaluating("validate", Scaling, lambda: loader(samples, 4)))


class MovesOnce(Distilling):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.others[0].to(self.device)

    def loss(self, batch):
        return Regression.loss(self, batch) + (self.others[0](batch[0]).mean() if self.current_epoch else 0)


class Keeping(Regression):
    def __init__(self):
        super().__init__()
        self.total, self.history = None, []

    def training_step(self, batch, batch_idx):
        self.total = batch[0].sum() + (0 if self.total is None else self.total)
        self.log("loss", loss := self.loss(batch))
        return loss

    def on_train_epoch_start(self):
        self.history += list(self.trainer.callback_metrics.values())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["total"] = self.total

    def on_load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]
        self.history.append(self.total)

    def on_train_end(self):
        assert {each.device for each in self.history} == {self.device}


@pytest.mark.parametrize("trial_id", ["trial", "another"])
@pytest.mark.parametrize("mixin", [MovesOnce, Keeping])
def test_a_resumed_fit_finds_its_tensors_on_the_card(mixin, trial_id):
    program = partial(fit, mixin)
    resumed = finished(program, after(2, program), trial_id=trial_id)
    torch.testing.assert_close(resumed.state_dict(), finished(program).state_dict())


class Wide(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 40_000), nn.Linear(40_000, 1)).double()

    def loss(self, batch):
        return 1e-4 * super().loss(batch)


class Average(pl.Callback):
    def __init__(self, model):
        self.net = copy.deepcopy(model.net).requires_grad_(False)

    def on_train_batch_end(self, trainer, model, *args):
        for average, weight in zip(self.net.to(model.device).parameters(), model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)


def test_an_average_of_large_weights_goes_with_the_donors():
    def program(seed):
        callbacks = fit(Wide, seed, callbacks=lambda model: [Average(model)]).trainer.callbacks
        return next(each for each in callbacks if isinstance(each, Average)).net.state_dict()

    heirs = finished(partial(program, 1), after(1, partial(program, 0)), trial_id="another")
    torch.testing.assert_close(heirs, finished(partial(program, 0)))


class WithABank(Regression):
    def __init__(self):
        super().__init__()
        self.bank, self.others = torch.ones(2**24), [nn.Embedding.from_pretrained(torch.ones(2**20, 1))]

    def on_fit_start(self):
        self.bank = self.bank.to(self.device)
        self.others[0].to(self.device)
        torch.cuda.reset_peak_memory_stats()

    def on_train_epoch_start(self):
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < self.bank.nbytes


def test_a_resume_makes_no_second_copy_on_the_card_and_stores_no_weights_that_were_only_moved():
    checkpoint = after(1, partial(fit, WithABank))
    assert sum(each.stat().st_size for each in Path(checkpoint.path).iterdir()) < 2**26 + 2**20
    gc.collect()
    assert finished(partial(fit, WithABank), checkpoint).bank.is_cuda
