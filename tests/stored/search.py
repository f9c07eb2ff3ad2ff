"""Leaves a search unfinished in the current folder, with the release that is on the import path, or finishes one.

The checkpoints in format_1/tune are those of its two trials: one from the end of an epoch, and one from its middle.
"""

import os
import sys

import lightning.pytorch as pl
from ray import tune

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
from tests.models import QUIET, build, loader

OPTIONS = {"end": {"max_epochs": 3}, "middle": {"max_epochs": 3, "val_check_interval": 2}}


class Break(pl.Callback):
    def on_train_batch_start(self, trainer, *args):
        if os.environ.get("BREAK_OFF") and trainer.global_step == 8:
            raise RuntimeError("broken off")


def train(config):
    callbacks, strategy = [TuneReportCallback(), Break()], TuneDDPStrategy(split_batches=True)
    trainer = pl.Trainer(strategy=strategy, callbacks=callbacks, **QUIET, **OPTIONS[config["case"]])
    trainer.fit(build(pl), loader(29, 7), loader(11, 3))


if __name__ == "__main__":
    trainable = with_devices(train, 2, accelerator="cpu")
    if sys.argv[1] == "leave":
        os.environ["BREAK_OFF"] = "1"
        run = tune.RunConfig(name="search", storage_path=os.getcwd(), verbose=0)
        tune.Tuner(trainable, param_space={"case": tune.grid_search(list(OPTIONS))}, run_config=run).fit()
    else:
        for result in tune.Tuner.restore(os.path.abspath("search"), trainable, resume_errored=True).fit():
            print(result.config, result.error, result.metrics["training_iteration"], result.metrics["val_loss"])
