"""What a release of format 2 has stored goes on as it would have then.

`write` made the files in tests/stored/format_2, with that release on the import path. Never change them.
"""

import pickle
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from ray import tune
from torchmetrics import MeanAbsoluteError

from lightning_tune_dp import TuneDDPStrategy, TuneFSDPStrategy, TuneReportCallback
from tests import stored
from tests.integration.test_snapshots import attempt
from tests.models import Witness, assert_same_weights, build, loader, trainer_for

pytestmark = pytest.mark.usefixtures("cluster")
FORMAT_2 = Path(stored.__file__).parent / "format_2"
REPORTS_BEFORE = {"end": 1, "middle": 3, "default": 1}


class Stateful(Witness):
    """It has a metric in mid-epoch, a generator, and a layer that is frozen in mid-fit."""

    def __init__(self):
        super().__init__()
        self.error, self.generator = MeanAbsoluteError().set_dtype(torch.float64), torch.Generator().manual_seed(1)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 6:
            self.net[0].requires_grad_(False)

    def on_before_optimizer_step(self, optimizer):
        self.net[2].bias.grad += torch.rand((), generator=self.generator)

    def training_step(self, batch, batch_idx):
        self.error.update(self(batch[0]), batch[1])
        self.log("error", self.error, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


def fit(case, **arguments):
    pl.seed_everything(0, verbose=False)
    mixin, interval = {"end": (Witness, 1.0), "middle": (Stateful, 2), "default": (Witness, 1.0)}[case]
    strategy = TuneDDPStrategy(**arguments if case == "default" else {"split_batches": True})
    trainer = trainer_for(pl, 2, strategy=strategy, callbacks=[TuneReportCallback()], val_check_interval=interval)
    trainer.fit(model := build(pl, mixin), loader(29, 7, shuffle=True), loader(11, 3))
    return model


def write(folder):
    for case, reports in REPORTS_BEFORE.items():
        checkpoint = None
        for _ in range(reports):
            _, _, checkpoint = attempt(lambda: fit(case), checkpoint, pauses=True)  # noqa: B023
        shutil.copytree(checkpoint.path, folder / "tune" / case)
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "default_root_dir": "."}
    options |= {"logger": False, "enable_progress_bar": False}
    in_pieces = TuneDDPStrategy(split_batches=True, micro_batch_size=2)
    trainers = [
        pl.Trainer(strategy=in_pieces, callbacks=[TuneReportCallback()], **options),
        pytorch_lightning.Trainer(strategy=TuneFSDPStrategy(reshard_after_forward=False), **options),
    ]
    (folder / "trainers.pickle").write_bytes(pickle.dumps(trainers))


@pytest.mark.parametrize(("case", "steps_left"), [("end", 10), ("middle", 8)])
def test_checkpoints_resume_to_the_unbroken_weights_and_results(case, steps_left):
    checkpoint = tune.Checkpoint(str(FORMAT_2 / "tune" / case))
    assert checkpoint.get_metadata()["lightning_tune_dp"]["format"] == 2
    expected, unbroken, _ = attempt(lambda: fit(case), None, pauses=False)
    actual, model, _ = attempt(lambda: fit(case), checkpoint, pauses=False)
    assert_same_weights(model, unbroken)
    torch.testing.assert_close(actual, expected[REPORTS_BEFORE[case] :], rtol=0, atol=1e-6)
    assert model.steps == unbroken.steps[-steps_left:]


def test_a_trial_that_was_begun_with_a_batch_for_each_rank_keeps_that_through_later_pauses():
    _, unbroken, _ = attempt(lambda: fit("default", split_batches=False), None, pauses=False)
    _, _, later = attempt(lambda: fit("default"), tune.Checkpoint(str(FORMAT_2 / "tune" / "default")), pauses=True)
    _, model, _ = attempt(lambda: fit("default"), later, pauses=False)
    assert_same_weights(model, unbroken)
    assert model.steps[-3:] == unbroken.steps[-3:]


def test_pickled_trainers_train():
    ddp, fsdp = pickle.loads((FORMAT_2 / "trainers.pickle").read_bytes())
    assert ddp.strategy.micro_batch_size == 2
    for package, trainer, step in ((pl, ddp, 4), (pytorch_lightning, fsdp, 8)):
        trainer.fit(model := build(package, Witness), loader(16, 4))
        assert (len(set(model.pids)), len(model.steps[0])) == (2, step)
