"""Hooks that change files on every rank are recognised, and their errors say why."""

import json
import os
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

from lightning_tune_dp._lightning.effects import unguarded_hooks
from lightning_tune_dp._lightning.effects.hooks import Hooks
from tests.models import QUIET, Regression, build, loader
from tests.one_device import fitting, run


def append(line):
    with open("log.csv", "a") as file:
        print(line, file=file)


def read():
    with open("config.json") as file:
        return json.load(file)


append_on_rank_zero = rank_zero_only(append)


def writer_among(**hooks):
    trainer = pl.Trainer(callbacks=[type("Keeper", (pl.Callback,), hooks)()], accelerator="cpu", **QUIET)
    trainer.strategy.connect(build(pl, Regression))
    return unguarded_hooks.first_among(trainer, Hooks(trainer))


@pytest.mark.parametrize("name", ["on_validation_end", "on_train_epoch_end", "on_train_end"])
@pytest.mark.parametrize(
    "hook",
    [
        lambda self, trainer, module: append(trainer.current_epoch),
        lambda self, trainer, module: torch.save(module.state_dict(), "last.pt"),
        lambda self, trainer, module: os.remove(self.earlier),
        lambda self, trainer, module: Path("score").write_text("1"),
        lambda self, trainer, module: self.frame.to_csv("predictions.csv"),
    ],
)
def test_a_hook_that_changes_files_is_named(name, hook):
    assert writer_among(**{name: hook}) == f"Keeper.{name}"


@pytest.mark.parametrize(
    "hook",
    [
        lambda self, trainer, module: trainer.is_global_zero and append(1),
        lambda self, trainer, module: append_on_rank_zero(1),
        rank_zero_only(lambda self, trainer, module: append(1)),
        lambda self, trainer, module: torch.save(1, f"{module.global_rank}.pt"),
        lambda self, trainer, module: trainer.save_checkpoint("last.ckpt"),
        lambda self, trainer, module: self.handles.remove(read()),
    ],
)
def test_one_that_minds_its_rank_or_only_reads_is_not(hook):
    assert writer_among(on_train_epoch_end=hook) == ""


def test_nor_is_one_that_has_run_before_a_fit_could_grow():
    assert writer_among(on_train_start=lambda self, trainer, module: append(1)) == ""


@pytest.mark.usefixtures("cluster")
def test_ranks_that_meet_in_a_file_are_told_why_and_a_missing_checkpoint_is_not(tmp_path):
    class Making(Regression):
        def on_train_epoch_end(self):
            os.mkdir(tmp_path / "plots")

    with pytest.raises(FileExistsError) as raised:
        run(fitting(Making, lambda: loader(8, 4)), 2)
    assert "Every rank runs `on_train_epoch_end`" in str(raised.getrepr(style="native"))
    with pytest.raises(FileNotFoundError) as raised:
        run(lambda make: make().fit(build(pl, Making), loader(8, 4), ckpt_path=tmp_path / "none.ckpt"), 2)
    assert "Every rank runs" not in str(raised.getrepr(style="native"))


class WritesToItsOpenFile(pl.Callback):
    def on_predict_start(self, *_):
        self.file = open("log.csv", "w")  # noqa: SIM115

    def on_predict_batch_end(self, trainer, module, outputs, batch, *_):
        self.file.writelines(f"{row}\n" for row in batch[2].tolist())

    def on_predict_end(self, *_):
        self.file.close()


class AppendsItsRows(pl.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        time.sleep(0.2 * (indices[0] == 0))  # another rank would come first
        for row in indices:
            append(row)


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("writer", [WritesToItsOpenFile, AppendsItsRows])
def test_a_file_of_predictions_has_all_rows_in_order(writer):
    run(lambda make_trainer: make_trainer(callbacks=[writer()]).predict(build(pl), loader(23, 4)), 2)
    assert Path("log.csv").read_text().split() == list(map(str, range(23)))
