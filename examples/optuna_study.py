"""An Optuna study on scikit-learn's digits, with trials side by side and two devices for each."""

import argparse
import logging
import warnings
from functools import partial

import lightning.pytorch as pl
import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_tune_dp import OptunaPruningCallback, TuneDDPStrategy, optimize

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Classifier(pl.LightningModule):
    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.lr = trial.suggest_float("lr", 1e-3, 1e-1, log=True)
        layers, width = [], 64
        for layer in range(trial.suggest_int("layers", 1, 2)):
            inputs, width = width, trial.suggest_int(f"width_{layer}", 32, 128)
            layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.1)]
        self.net = nn.Sequential(*layers, nn.Linear(width, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def objective(trial: optuna.Trial, train_set: TensorDataset, val_set: TensorDataset) -> float:
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(
        max_epochs=6,
        strategy=TuneDDPStrategy(micro_batch_size=32),  # 1. Train on the trial's devices.
        callbacks=[OptunaPruningCallback(trial, "accuracy")],
        **QUIET,
    )
    trainer.fit(Classifier(trial), DataLoader(train_set, 64, shuffle=True), DataLoader(val_set, 64))
    return trainer.callback_metrics["accuracy"].item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2, help="for each trial")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--storage", help="a folder for `lightning-tune-dp timeline`")
    options = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)  # the trials take over these two settings
    warnings.simplefilter("ignore")

    digits = load_digits()
    dataset = TensorDataset(torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target))
    train_set, val_set = random_split(dataset, [1397, 400], torch.Generator().manual_seed(0))
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=3))
    on_digits = partial(objective, train_set=train_set, val_set=val_set)

    # 2. In place of study.optimize(on_digits, n_trials=...)
    optimize(study, on_digits, options.devices, n_trials=options.trials, storage_path=options.storage)
    print(f"Best parameters: {study.best_params}\nAccuracy: {study.best_value:.3f}")
