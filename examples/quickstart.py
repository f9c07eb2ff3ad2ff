"""An Optuna and ASHA search on scikit-learn's digits, in which every trial trains on two devices."""

import argparse
import logging
import os
import tempfile
import warnings

import lightning.pytorch as pl
import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Classifier(pl.LightningModule):
    def __init__(self, hidden: int, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.log("test_accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def hush() -> None:
    """Lightning's and Ray's remarks would bury the output."""
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "ray.train", "ray.tune", "optuna"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


class Progress(tune.Callback):
    def __init__(self, trials: int) -> None:
        self.trials, self.finished = trials, 0

    def on_trial_complete(self, **info: object) -> None:
        self.finished += 1
        end = "\n" if self.finished == self.trials else ""
        print(f"\rTrials finished: {self.finished} of {self.trials}", end=end, flush=True)


def train(config: dict, train_set: TensorDataset, val_set: TensorDataset) -> None:
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(
        max_epochs=9,
        strategy=TuneDDPStrategy(micro_batch_size=32),  # 1. Train on the trial's devices, in pieces of 32.
        callbacks=[TuneReportCallback()],  # 2. Report to Tune, with a checkpoint.
        **QUIET,
    )
    trainer.fit(Classifier(**config), DataLoader(train_set, 64, shuffle=True), DataLoader(val_set, 64))


def main(trials: int, storage: str) -> None:
    hush()
    digits = load_digits()
    dataset = TensorDataset(torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target))
    train_set, val_set, test_set = random_split(dataset, [1197, 300, 300], torch.Generator().manual_seed(0))

    # Ray's CPUs are only an allowance: with four of them, two trials run at once even on two cores.
    gpus = torch.cuda.device_count()
    cpus = max(4, gpus) if gpus >= 2 else 4
    quietly = {"logging_level": logging.ERROR, "log_to_driver": False}  # without what the trials print
    ray.init(num_cpus=cpus, include_dashboard=False, ignore_reinit_error=True, **quietly)
    trainable = with_devices(train, 2, accelerator="gpu" if gpus >= 2 else "cpu")  # 3. Two devices for each trial.

    results = tune.Tuner(
        tune.with_parameters(trainable, train_set=train_set, val_set=val_set),
        param_space={"hidden": tune.choice([32, 64, 128]), "lr": tune.loguniform(1e-3, 1e-1)},
        tune_config=tune.TuneConfig(
            metric="val_loss",
            mode="min",
            num_samples=trials,
            search_alg=OptunaSearch(seed=0),
            scheduler=ASHAScheduler(max_t=9, reduction_factor=3),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            name="quickstart", storage_path=os.path.abspath(storage), verbose=0, callbacks=[Progress(trials)]
        ),
    ).fit()

    best = results.get_best_result()
    with best.checkpoint.as_directory() as directory:
        model = Classifier.load_from_checkpoint(os.path.join(directory, "checkpoint"), map_location="cpu")
    scores = pl.Trainer(accelerator="cpu", **QUIET).test(model, DataLoader(test_set, 64), verbose=False)
    stopped = sum(result.metrics["training_iteration"] < 9 for result in results)
    print(f"{len(results)} trials, {stopped} stopped early")
    print(f"Best config: {best.config}")
    print(f"Test accuracy of its checkpoint: {scores[0]['test_accuracy']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--storage", help="a folder in which to keep the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.trials, arguments.storage or scratch)
