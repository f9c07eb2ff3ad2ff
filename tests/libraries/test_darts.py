"""darts, unpatched."""

import os
import runpy

import numpy as np
import optuna
import pytest
import pytorch_lightning as pl
import torch
from darts.models import NHiTSModel, RNNModel, TFTModel, TiDEModel, TransformerModel
from darts.utils.callbacks import PyTorchLightningPruningCallback
from darts.utils.likelihood_models import GaussianLikelihood
from darts.utils.serialization.base import UnpicklingError
from darts.utils.timeseries_generation import linear_timeseries, sine_timeseries
from ray import tune
from torchmetrics import MeanAbsoluteError

from lightning_tune_dp import OptunaPruningCallback, TuneDDPStrategy, TuneReportCallback, report, with_devices
from tests.loopback import ROOT
from tests.marks import slow_after
from tests.searches import DEADLINE, assert_no_errors, run_example, run_python, search
from tests.ways import CALLS, STEP

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
SERIES = [sine_timeseries(start=0, length=30, value_frequency=0.05 + number / 300) for number in range(50)]
COVARIATE = linear_timeseries(start=0, length=60)
MODELS = {
    RNNModel: ({"model": "LSTM", "training_length": 8}, "future_covariates"),
    NHiTSModel: ({"output_chunk_length": 2, "layer_widths": 8, "num_stacks": 2}, "past_covariates"),
    TFTModel: (
        {"output_chunk_length": 2, "hidden_size": 4, "num_attention_heads": 1, "likelihood": None},
        "future_covariates",
    ),
    TiDEModel: ({"output_chunk_length": 2, "hidden_size": 8}, "past_covariates"),
    TransformerModel: (
        {"output_chunk_length": 2, "d_model": 4, "nhead": 1, "dim_feedforward": 8, "num_encoder_layers": 1},
        "past_covariates",
    ),
}


def make(kind=RNNModel, strategy=None, **options):
    ranks = {} if strategy is None else {"strategy": strategy, "devices": 2, "callbacks": [TuneReportCallback()]}
    shared = {"input_chunk_length": 6, "dropout": 0.0, "n_epochs": 2, "batch_size": 7, "random_state": 0}
    if kind is TFTModel:
        options["loss_fn"] = torch.nn.MSELoss()
    return kind(**shared | MODELS[kind][0] | options, pl_trainer_kwargs=QUIET | ranks)


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert one.time_index.equals(other.time_index)
        np.testing.assert_allclose(one.all_values(), other.all_values(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", slow_after(2, MODELS))
def test_fit_and_predict_equal_one_devices(kind, caplog):
    name, outcomes = MODELS[kind][1], []
    for strategy in (None, TuneDDPStrategy(split_batches=True)):
        model = make(kind, strategy, torch_metrics=MeanAbsoluteError())
        model.fit(SERIES[:2], val_series=SERIES[2:3], **{name: [COVARIATE] * 2, f"val_{name}": [COVARIATE]})
        metrics = {key: float(value) for key, value in model.trainer.callback_metrics.items()}
        forecasts = [model.predict(3, SERIES[:n], batch_size=2, **{name: [COVARIATE] * n}) for n in (1, 5, 50)]
        outcomes.append((metrics, forecasts))
    (expected_metrics, expected), (metrics, actual) = outcomes
    assert metrics == pytest.approx(expected_metrics, abs=1e-6)
    assert "batch 3 or 4 for each rank, 7 for each step" in caplog.text
    said = [each.message for each in caplog.records if (each.name, each.levelname) == ("lightning_tune_dp", "WARNING")]
    assert not said
    assert (CALLS if kind is TFTModel else STEP) in caplog.text  # it keeps its attention, for darts' explainer
    assert list(map(len, actual)) == [1, 5, 50]
    for forecasts, wanted in zip(actual, expected, strict=True):
        assert_same(forecasts, wanted)


@pytest.mark.slow
def test_dropout_and_sampling_give_one_answer_in_pieces():
    outcomes = []
    for devices in (1, 2):
        strategy = TuneDDPStrategy(micro_batch_size=3)
        options = {"input_chunk_length": 6, "output_chunk_length": 2, "hidden_size": 4, "batch_size": 11, "n_epochs": 1}
        model = TFTModel(
            **options, random_state=0, pl_trainer_kwargs=QUIET | {"strategy": strategy, "devices": devices}
        )
        model.fit(
            SERIES[:2], val_series=SERIES[2:3], future_covariates=[COVARIATE] * 2, val_future_covariates=[COVARIATE]
        )
        loss = float(model.trainer.callback_metrics["val_loss"])
        outcomes.append((loss, model.predict(3, SERIES[:13], future_covariates=[COVARIATE] * 13, num_samples=3)))
    assert outcomes[1][0] == pytest.approx(outcomes[0][0], abs=1e-9)
    assert_same(outcomes[1][1], outcomes[0][1])
    assert [each.all_values().shape for each in outcomes[0][1]] == [(3, 1, 3)] * 13  # as many samples as in a piece


def test_pieces_without_noise_give_the_plain_forecasts():
    plain, in_pieces = (make(strategy=each).fit(SERIES[:2]) for each in (None, TuneDDPStrategy(micro_batch_size=2)))
    assert_same(in_pieces.predict(3, SERIES[:13]), plain.predict(3, SERIES[:13]))


def test_lr_find_then_fit_and_backtests():
    outcomes = []
    for strategy in (None, "tune_ddp_split_batches"):
        model = make(strategy=strategy, n_epochs=1)
        rate = model.lr_find(SERIES[0], num_training=20).suggestion()
        model.fit(SERIES[0])
        history = [model.historical_forecasts(SERIES[1], start=28, retrain=True)]
        history += [
            model.historical_forecasts(SERIES[1], retrain=False, enable_optimization=fast) for fast in (True, False)
        ]
        scores = [model.backtest(SERIES[1] + 2, start=28, retrain=retrain) for retrain in (True, False)]
        outcomes.append((rate, scores, history))
    assert outcomes[1][0] == outcomes[0][0]
    assert outcomes[1][1] == pytest.approx(outcomes[0][1], abs=1e-6)
    assert_same(outcomes[1][2], outcomes[0][2])


def test_probabilistic_predict():
    model = make(strategy="tune_ddp", likelihood=GaussianLikelihood()).fit(SERIES[0])
    first, again = (model.predict(3, [SERIES[0]] * 2, num_samples=20, batch_size=1, random_state=1) for _ in range(2))
    assert [forecast.all_values().shape for forecast in first] == [(3, 1, 20)] * 2
    assert not np.allclose(first[0].all_values(), first[1].all_values())
    assert_same(again, first)
    plain = make(strategy=None, likelihood=GaussianLikelihood()).fit(SERIES[0])
    assert_same(first, plain.predict(3, [SERIES[0]] * 2, num_samples=20, batch_size=1, random_state=1))


@pytest.mark.slow
def test_saved_models_load_in_a_new_process_without_trust(tmp_path):
    for label, strategy in {"name": "tune_ddp", "instance": TuneDDPStrategy()}.items():
        model = make(strategy=strategy, save_checkpoints=True, model_name=label, work_dir=str(tmp_path))
        model.fit(SERIES[0], val_series=SERIES[1])
        model.save(f"{label}.pt")
        expected = model.predict(3)
        np.save(label, expected.values())
        assert_same([RNNModel.load_from_checkpoint(label, str(tmp_path), best=False).predict(3, SERIES[0])], [expected])
    program = """if True:
        import sys, numpy, lightning_tune_dp
        assert not {"darts", "neuralforecast", "transformers", "torch"} & set(sys.modules)
        from darts.models import RNNModel
        for label in ("name", "instance"):
            for options in (None, {"accelerator": "cpu"}):
                forecast = RNNModel.load(f"{label}.pt", pl_trainer_kwargs=options).predict(3)
                numpy.testing.assert_allclose(forecast.values(), numpy.load(f"{label}.npy"))
    """
    run_python("-c", program)


@pytest.mark.slow
def test_the_name_and_an_instance_in_a_trial():
    def train(config):
        model = make(strategy="tune_ddp" if config["by_name"] else TuneDDPStrategy())
        model.fit(SERIES[:2], val_series=SERIES[2])
        np.save(config["file"] + str(config["by_name"]), [each.values() for each in model.predict(3, SERIES[:5])])

    space = {"by_name": tune.grid_search([True, False]), "file": os.path.abspath("by name ")}
    results = search(with_devices(train, 2, cpus_per_device=4), space)
    assert_no_errors(results)
    assert [(each.metrics["ranks/world_size"], each.metrics["training_iteration"]) for each in results] == [(2, 2)] * 2
    assert np.load("by name True.npy").shape == (5, 3, 1)
    np.testing.assert_array_equal(np.load("by name True.npy"), np.load("by name False.npy"))


def test_the_example(capfd):
    run_example("darts_search.py", "--devices", 2, "--trials", 1, "--epochs", 3)
    output = capfd.readouterr().out
    assert "1 trials finished" in output
    assert float(output.split("12 months: ")[1].split()[0]) < 0.5
    assert float(output.split("five years: ")[1].split()[0]) < 0.5


def test_the_example_loads_the_best_epoch_of_the_best_trial():
    """The trial that learns is ruined in its last epoch, so the last results favour the one that does not learn."""
    example, folder = runpy.run_path(str(ROOT / "examples" / "darts_search.py")), os.getcwd()
    make_model, (series, validation) = example["make_model"], example["monthly_changes"]()

    class Ruin(pl.Callback):
        def on_validation_start(self, trainer, module):
            if trainer.current_epoch == 3 and trainer.optimizers[0].defaults["lr"] > 1e-6:
                module.V.bias.data += 10

        def on_validation_end(self, trainer, module):
            if not trainer.sanity_checking:
                torch.save(module.state_dict(), f"{folder}/{trainer.callback_metrics['val_loss'].item()}.weights")

    def train(config):
        model = make_model(config, config["lr"], strategy=TuneDDPStrategy(), callbacks=[Ruin(), TuneReportCallback()])
        model.fit(series, val_series=validation)
        report({"val_loss": model.trainer.callback_metrics["val_loss"], "lr": config["lr"]})

    results = tune.Tuner(
        with_devices(train, 1),
        param_space={"hidden_dim": 8, "layers": 1, "epochs": 4, "lr": tune.grid_search([1e-9, 1e-2])},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1, time_budget_s=DEADLINE),
        run_config=tune.RunConfig(storage_path=folder, checkpoint_config=example["KEEP_THE_BEST"], verbose=0),
    ).fit()
    assert_no_errors(results)
    assert results.get_best_result("val_loss", "min").config["lr"] == 1e-9
    model, config = example["load_best"](results)
    assert config["lr"] == 1e-2
    lowest = min(float(name.removesuffix(".weights")) for name in os.listdir() if name.endswith(".weights"))
    torch.testing.assert_close(model.model.state_dict(), torch.load(f"{lowest}.weights"), rtol=0, atol=0)


@pytest.mark.parametrize("encoders", [None, {"position": {"future": ["relative"]}}])
def test_a_model_with_the_weights_of_a_checkpoint_forecasts_and_trains_on(encoders):
    fitted = make(strategy=TuneDDPStrategy(split_batches=True), add_encoders=encoders).fit(SERIES[0])
    fitted.trainer.save_checkpoint("checkpoint", weights_only=False)
    model = make(add_encoders=encoders)
    if encoders:
        model.fit(SERIES[0], epochs=1, max_samples_per_ts=1)
    model.load_weights_from_checkpoint(file_name="checkpoint", skip_checks=True, load_encoders=False)
    assert_same([model.predict(3, SERIES[0])], [forecast := fitted.predict(3)])
    assert model.backtest(SERIES[1] + 2, start=28) == pytest.approx(fitted.backtest(SERIES[1] + 2, start=28), abs=1e-9)
    assert not np.allclose(model.fit(SERIES[0]).predict(3).values(), forecast.values())


def test_its_copy_of_optunas_pruning_callback():
    def objective(trial):
        options = QUIET | {"devices": 2, "strategy": "tune_ddp"}
        options["callbacks"] = [PyTorchLightningPruningCallback(trial, "val_loss")]
        RNNModel(6, training_length=8, pl_trainer_kwargs=options).fit(SERIES[0], val_series=SERIES[1])

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1e-9))
    study.optimize(objective, n_trials=1)
    assert (study.trials[0].state.name, list(study.trials[0].intermediate_values)) == ("PRUNED", [0])


@pytest.mark.parametrize("callback", [OptunaPruningCallback, PyTorchLightningPruningCallback])
def test_only_darts_own_pruning_callback_makes_a_saved_model_need_trust(callback):
    options = QUIET | {"devices": 2, "strategy": "tune_ddp"}
    options["callbacks"] = [callback(optuna.create_study().ask(), "val_loss")]
    saving = {"save_checkpoints": True, "model_name": "m", "work_dir": os.path.abspath("darts_logs")}
    model = RNNModel(6, training_length=8, n_epochs=1, pl_trainer_kwargs=options, **saving)
    model.fit(SERIES[0], val_series=SERIES[1]).save("whole.pt")
    model.save("clean.pt", clean=True)
    loaded = [RNNModel.load("clean.pt", pl_trainer_kwargs=QUIET)]
    for load, name in ((RNNModel.load, "whole.pt"), (RNNModel.load_from_checkpoint, "m")):
        if callback is OptunaPruningCallback:
            loaded.append(load(name))
        else:
            with pytest.raises(UnpicklingError, match=r"optuna\.trial\._trial\.Trial"):
                load(name)
            loaded.append(load(name, trusted=True))
    assert_same([each.predict(3, SERIES[0]) for each in loaded], [model.predict(3)] * 3)
