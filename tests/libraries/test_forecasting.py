"""pytorch-forecasting, unpatched."""

import lightning.pytorch as pl
import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from pytorch_forecasting import NBeats, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.models.temporal_fusion_transformer.tuning import optimize_hyperparameters

from lightning_tune_dp import TuneDDPStrategy
from tests.models import QUIET

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
DAYS = np.arange(14)
TABLE = pd.concat(
    [pd.DataFrame({"shop": str(n), "day": DAYS, "sold": 9 + np.sin(DAYS + n)}) for n in range(10)], ignore_index=True
)


def dataset(**options):
    lengths = {"max_encoder_length": 6, "max_prediction_length": 3}
    return TimeSeriesDataSet(TABLE, "day", "sold", ["shop"], time_varying_unknown_reals=["sold"], **lengths, **options)


def on(ranks):
    return {"accelerator": "cpu"} | (
        {"devices": ranks, "strategy": TuneDDPStrategy(split_batches=True)} if ranks else {}
    )


def loaders():
    return dataset().to_dataloader(batch_size=16), dataset(predict_mode=True).to_dataloader(False, batch_size=4)


def sgd(parameters, lr, weight_decay):
    """In float32, Adam turns the rounding of a gradient that should be 0 into a whole step."""
    return torch.optim.SGD(parameters, lr)


@pytest.mark.parametrize(
    ("kind", "size"),
    [(TemporalFusionTransformer, {"hidden_size": 8, "attention_head_size": 1}), (NBeats, {"widths": [8, 8]})],
)
@pytest.mark.slow
def test_fit_and_every_mode_of_predict(kind, size):
    def program(ranks):
        torch.manual_seed(0)
        model = kind.from_dataset(dataset(), dropout=0.0, optimizer=sgd, learning_rate=0.01, **size)
        trainer = pl.Trainer(max_epochs=2, **QUIET, **on(ranks))
        trainer.fit(model, *loaders())
        found = [trainer.callback_metrics["val_loss"]]
        for mode in ("prediction", "quantiles", "raw", ("raw", "prediction")):
            returned = {"return_index": True, "return_x": True, "return_y": True, "return_decoder_lengths": True}
            data, options = dataset(predict_mode=True), on(ranks) | {"logger": False}
            made = model.predict(data, mode=mode, batch_size=3, trainer_kwargs=options, **returned)
            output = dict(made.output.items()) if mode == "raw" else made.output
            found += [output, made.x, made.y, made.decoder_lengths, list(map(int, made.index.shop))]
        return found

    expected = program(None)
    assert expected[-1] == list(range(10))
    torch.testing.assert_close(program(2), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_optimize_hyperparameters():
    def program(ranks):
        pl.seed_everything(0, verbose=False)
        pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=pruner)
        for rate in (0.1, 1e-5):
            study.enqueue_trial({"learning_rate": rate})
        options = {"hidden_size_range": (8, 8), "dropout_range": (0, 0), "learning_rate_range": (1e-5, 0.1)}
        options |= {"trainer_kwargs": on(ranks), "use_learning_rate_finder": False, "optimizer": sgd}
        optimize_hyperparameters(*loaders(), "models", max_epochs=2, n_trials=2, study=study, **options)
        return [(trial.state.value, trial.intermediate_values) for trial in study.trials]

    expected = program(None)
    assert [state for state, _ in expected] == [optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED]
    torch.testing.assert_close(program(2), expected, rtol=1e-3, atol=1e-3)
