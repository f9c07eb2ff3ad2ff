"""neuralforecast, unpatched."""

import os

import numpy as np
import pytest
from neuralforecast import NeuralForecast
from neuralforecast.auto import AutoNHITS
from neuralforecast.common._base_auto import RayOptions
from neuralforecast.models import NHITS, MLPMultivariate, NBEATSx
from neuralforecast.utils import generate_series
from ray import tune

from lightning_tune_dp import TuneDDPStrategy
from tests.models import QUIET
from tests.one_device import warnings_said
from tests.ways import CALLS, ways_taken

pytestmark = pytest.mark.usefixtures("cluster")
FRAME = generate_series(5, min_length=40, max_length=40, equal_ends=True)
SMALL = {
    "input_size": 8,
    "max_steps": 6,
    "val_check_steps": 3,
    "mlp_units": 3 * [[8, 8]],
    "accelerator": "cpu",
    **QUIET,
}


@pytest.mark.parametrize("kind", [NHITS, NBEATSx])
@pytest.mark.parametrize("valid_batch_size", [2, 32])
def test_fit_and_predict(kind, valid_batch_size):
    model = kind(4, batch_size=2, valid_batch_size=valid_batch_size, strategy="tune_ddp", devices=2, **SMALL)
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(FRAME, val_size=4)
    together = forecaster.predict()[kind.__name__]
    fitted = forecaster.models[0]
    assert len(together) == 5 * 4
    assert fitted.valid_trajectories[-1] == (6, pytest.approx(fitted.metrics["valid_loss"].item(), rel=1e-5))
    fitted.trainer_kwargs |= {"strategy": "auto", "devices": 1}
    np.testing.assert_allclose(together, forecaster.predict()[kind.__name__], rtol=1e-6)


def test_the_windows_of_one_series_are_divided_and_give_one_devices_forecast():
    def forecast(**ranks):
        forecaster = NeuralForecast([NHITS(4, windows_batch_size=16, **SMALL | ranks)], freq="D")
        forecaster.fit(FRAME[:40], val_size=4)
        return forecaster.predict()["NHITS"]

    with ways_taken() as lines, warnings_said() as said:
        together = forecast(strategy="tune_ddp", devices=2)
    np.testing.assert_allclose(together, forecast(devices=1), rtol=1e-4)
    assert lines[0].startswith(CALLS)
    assert not [each for each in said if "Every rank runs" in each]


def test_a_multivariate_model_keeps_its_whole_batch():
    options = {name: value for name, value in SMALL.items() if name != "mlp_units"}
    model = MLPMultivariate(4, n_series=5, hidden_size=8, strategy="tune_ddp", devices=2, **options)
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(FRAME, val_size=4)
    together = forecaster.predict()["MLPMultivariate"]
    forecaster.models[0].trainer_kwargs |= {"strategy": "auto", "devices": 1}
    np.testing.assert_allclose(together, forecaster.predict()["MLPMultivariate"], rtol=1e-6)


@pytest.mark.slow
def test_an_auto_model_searches_on_two_ranks_and_refits(capfd):
    config = SMALL | {"learning_rate": tune.loguniform(1e-3, 1e-2), "strategy": TuneDDPStrategy(), "devices": 2}
    options = RayOptions(cpus=2, gpus=0, run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0))
    forecaster = NeuralForecast([AutoNHITS(4, config=config, num_samples=1, ray_options=options)], freq="D")
    forecaster.fit(FRAME, val_size=4)
    results = forecaster.models[0].results
    assert not results.errors
    assert results[0].metrics["training_iteration"] == 2
    assert np.isfinite(forecaster.predict()["AutoNHITS"]).sum() == 5 * 4
    assert f"Trial {results[0].metrics['trial_id']}: DDP, 2 ranks" in capfd.readouterr().err
