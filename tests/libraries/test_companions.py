"""Hydra, Fabric, MLflow and W&B."""

import os
from pathlib import Path

import hydra
import lightning
import lightning.pytorch as pl
import optuna
import pytest
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from omegaconf import OmegaConf

from lightning_tune_dp import optimize, run_on_ranks
from tests.models import Regression, assert_same_weights, build, from_every_rank, loader, rows, trainer_for
from tests.one_device import assert_one_answer, fitting

pytestmark = pytest.mark.usefixtures("cluster")


def test_a_model_that_holds_its_hydra_config(monkeypatch):
    OmegaConf.register_new_resolver("half", lambda value: value / 2, replace=True)
    with hydra.initialize(version_base=None, job_name="seven!!"):
        whole = hydra.compose(return_hydra_config=True)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    HydraConfig.instance().set_config(whole)

    class Model(Regression):
        config = OmegaConf.create({"scale": "${half:3}", "name": "${hydra:job.name}"})

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * self.config.scale / len(self.config.name)

    assert_one_answer(fitting(Model, lambda: loader(12, 4)))


def test_fabric_inside_run_on_ranks():
    def loop(devices):
        fabric = lightning.Fabric(accelerator="cpu", devices=devices, strategy="ddp" if devices > 1 else "auto")
        fabric.launch()
        net = build(pl).net
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        for x, y, _ in fabric.setup_dataloaders(torch.utils.data.DataLoader(rows(16), 8 // devices)):
            optimizer.zero_grad()
            fabric.backward((model(x) - y).square().mean())
            optimizer.step()
        return net.state_dict(), from_every_rank((fabric.global_rank, os.getpid()))

    expected, _ = loop(1)
    for _ in range(2):
        weights, ranks = run_on_ranks(loop, 2, devices=2)
        assert_same_weights(weights, expected)
        assert [rank for rank, _ in ranks] == [0, 1]


@pytest.mark.slow
def test_mlflow_and_wandb_get_one_run_for_each_trial(tmp_path, monkeypatch):
    for name, value in {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import mlflow

    client = mlflow.MlflowClient(uri := (tmp_path / "mlruns").as_uri())
    experiment = client.create_experiment("search")

    def objective(trial):
        loggers = [MLFlowLogger("search", str(trial.number), uri), WandbLogger(str(trial.number), offline=True)]
        trainer = trainer_for(pl, 2, logger=loggers, log_every_n_steps=1)
        try:
            trainer.fit(build(pl, Regression, trial.suggest_float("lr", 0.01, 0.1)), loader(8, 2), loader(4, 2))
        finally:
            loggers[1].experiment.finish()
        return trainer.callback_metrics["val_loss"].item()

    optimize(study := optuna.create_study(), objective, 2, n_trials=2, n_jobs=1)
    runs = {int(run.info.run_name): run for run in client.search_runs([experiment])}
    assert len(client.search_runs([experiment])) == len(list(Path("wandb").glob("offline-run-*"))) == 2
    for trial in study.trials:
        assert runs[trial.number].info.status == "FINISHED"
        assert runs[trial.number].data.metrics["val_loss"] == pytest.approx(trial.value)
        assert len(client.get_metric_history(runs[trial.number].info.run_id, "val_loss")) == 3
