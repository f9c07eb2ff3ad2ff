"""`sweep` on scripts whose library builds the Trainer."""

import runpy
from pathlib import Path
from unittest import mock

import pytest

from tests.scripts import scores_in, sweep, trials
from tests.searches import write_script

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
DARTS = """
    import argparse
    import numpy as np
    from darts import TimeSeries
    from darts.models import NLinearModel

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    options = vars(parser.parse_args())
    series = TimeSeries.from_values(np.sin(np.arange(60) / 3).astype("float32"))
    model = NLinearModel(
        6, 2, n_epochs=2, batch_size=8, random_state=0, optimizer_kwargs=options,
        work_dir="saved", model_name="model", save_checkpoints=True, pl_trainer_kwargs={"enable_progress_bar": False},
    )
    model.fit(series[:40], val_series=series[40:])
    print("val_loss", model.trainer.callback_metrics["val_loss"].item())
    NLinearModel.load_from_checkpoint("model", "saved").predict(2, series)
"""
NEURALFORECAST = """
    import sys
    import numpy as np, pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    frame = pd.DataFrame({"unique_id": "a", "ds": np.arange(60), "y": np.sin(np.arange(60) / 3)})
    model = MLP(2, 6, hidden_size=8, max_steps=4, learning_rate=float(sys.argv[2]), enable_progress_bar=False)
    forecaster = NeuralForecast([model], freq=1)
    forecaster.fit(frame, val_size=10)
    print("val_loss", forecaster.models[0].metrics["valid_loss"].item())
    forecaster.predict()
"""


@pytest.mark.parametrize(
    ("source", "metric"), [(DARTS, "val_loss"), (NEURALFORECAST, "valid_loss")], ids=["darts", "nf"]
)
def test_scores_are_those_of_a_run_by_hand(source, metric, capfd, caplog, monkeypatch):
    script = Path(write_script(source)).absolute()
    assert sweep("--metric", metric, str(script), "--lr", "choice(0.1, 0.01)", devices=2) == 0
    assert "new process" not in caplog.text
    for trial in trials():
        if source is DARTS:
            assert (Path(trial.user_attrs["checkpoint"]).parents[1] / "_model.pth.tar").exists()
        (folder := script.parent / f"by_hand_{trial.number}").mkdir()
        monkeypatch.chdir(folder)
        with mock.patch("sys.argv", [script.name, "--lr", str(trial.params["lr"])]):
            runpy.run_path(str(script), run_name="__main__")
        assert trial.value == pytest.approx(scores_in(capfd.readouterr().out)[-1], rel=1e-4)
