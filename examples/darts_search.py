"""A search over darts LSTMs on the Mauna Loa CO2 record, with `lr_find` in each trial.

With 8 GPUs, `--devices 1` runs 8 trials at once and `--devices 2` runs 4. Needs the `darts` extra.
"""

import argparse
import os
import tempfile

import numpy as np
import statsmodels.api as sm
from darts import TimeSeries
from darts.dataprocessing.transformers import Scaler
from darts.metrics import mae
from darts.models import RNNModel
from ray import tune

from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, report, with_devices

WINDOW = 24
# Tune keeps each trial's best checkpoint, and its latest one for resuming. By default it would keep them all.
KEEP_THE_BEST = tune.CheckpointConfig(
    num_to_keep=1, checkpoint_score_attribute="val_loss", checkpoint_score_order="min"
)


def monthly_changes() -> tuple[TimeSeries, TimeSeries]:
    frame = sm.datasets.co2.load_pandas().data.resample("MS").mean().interpolate().diff().dropna()
    series = TimeSeries.from_dataframe(frame).astype(np.float32)
    train, val = series.split_before(0.8)
    scaler = Scaler().fit(train)
    return scaler.transform(train), scaler.transform(val)


def make_model(config: dict, lr: float = 1e-3, **trainer_arguments) -> RNNModel:
    return RNNModel(
        model="LSTM",
        input_chunk_length=WINDOW // 2,
        training_length=WINDOW,
        hidden_dim=config["hidden_dim"],
        n_rnn_layers=config["layers"],
        n_epochs=config["epochs"],
        optimizer_kwargs={"lr": lr},
        random_state=0,
        pl_trainer_kwargs={"enable_progress_bar": False, "enable_model_summary": False, **trainer_arguments},
    )


def train(config: dict, train_series: TimeSeries, val_series: TimeSeries) -> None:
    strategy = TuneDDPStrategy()
    finder = make_model(config, strategy=strategy).lr_find(train_series, min_lr=1e-4, max_lr=0.1, num_training=30)
    lr = finder.suggestion() or 1e-3
    model = make_model(config, lr, strategy=strategy, callbacks=[TuneReportCallback()])
    model.fit(train_series, val_series=val_series)
    report({"val_loss": model.trainer.callback_metrics["val_loss"], "lr": lr})  # so that a refit can use it


def load_best(results: tune.ResultGrid) -> tuple[RNNModel, dict]:
    """The model with the lowest validation loss of any trial in any epoch, and its config.

    The checkpoint is an ordinary Lightning file, so this works on a machine with any number of devices.
    """
    best = results.get_best_result("val_loss", "min", scope="all")  # the default compares only the last epochs
    checkpoint = best.get_best_checkpoint("val_loss", "min")  # `best.checkpoint` is the last epoch's
    model = make_model(best.config, best.metrics["lr"], accelerator="cpu")
    with checkpoint.as_directory() as directory:
        path = os.path.join(directory, "checkpoint")
        model.load_weights_from_checkpoint(file_name=path, skip_checks=True, load_encoders=False, map_location="cpu")
    return model, best.config


def main(devices: int, trials: int, epochs: int, storage: str) -> None:
    train_series, val_series = monthly_changes()
    results = tune.Tuner(
        # The series go into Ray's object store once, and not into each trial's config.
        tune.with_parameters(with_devices(train, devices), train_series=train_series, val_series=val_series),
        param_space={"hidden_dim": tune.choice([16, 32, 64]), "layers": tune.choice([1, 2]), "epochs": epochs},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", num_samples=trials, reuse_actors=True),
        run_config=tune.RunConfig(
            name="darts_search", storage_path=os.path.abspath(storage), checkpoint_config=KEEP_THE_BEST, verbose=0
        ),
    ).fit()
    model, config = load_best(results)
    forecast = model.predict(12, train_series)
    print(f"{len(results) - results.num_errors} trials finished. Best config: {config}")
    print(f"Its error over the next 12 months: {mae(val_series, forecast):.3f}")
    refitted = model.backtest(train_series.append(val_series), start=val_series.start_time(), stride=60, metric=mae)
    print(f"Its error a month ahead, trained anew every five years: {refitted:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="for each trial")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--storage", help="a folder in which to keep the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.devices, arguments.trials, arguments.epochs, arguments.storage or scratch)
