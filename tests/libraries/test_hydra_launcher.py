"""`hydra/launcher=tune_dp`: the tests that Hydra ships for launchers, and a program that trains."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from hydra.test_utils import launcher_common_tests as common

from tests import scripts
from tests.searches import notes, run_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_the_cluster")]
ONE_AT_A_TIME = "hydra.launcher.cpus_per_device=8"


@pytest.fixture
def on_the_cluster(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)


@pytest.mark.parametrize(("launcher_name", "overrides"), [("tune_dp", [ONE_AT_A_TIME])])
class TestLauncher(common.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    ("launcher_name", "overrides"),
    [("tune_dp", [ONE_AT_A_TIME, "hydra/sweeper=basic", "hydra.sweeper.max_batch_size=2"])],
)
class TestBatches(common.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["-m", "hydra/launcher=tune_dp"])])
class TestPrograms(common.IntegrationTestSuite):
    pass


PROGRAM = """
import logging, time
import hydra
from hydra.experimental.callback import Callback


class Named(Model):
    pass


class Collecting(Callback):
    def __init__(self):
        self.ended = {}

    def on_job_start(self, config, **_):
        self.number = config.hydra.job.num

    def on_job_end(self, config, job_return, **_):
        self.ended[self.number] = job_return.status.name

    def on_multirun_end(self, config, **_):
        note(ended=self.ended)


@hydra.main(version_base=None)
def main(config):
    args.lr = config.lr
    home = hydra.utils.get_original_cwd()
    open(f"{home}/met_{os.getpid()}", "w").close()
    while sum(name.startswith("met_") for name in os.listdir(home)) < config.at_once:
        time.sleep(0.05)
    if config.lr < 0:
        raise ArithmeticError("a negative rate")
    print("drawn", torch.rand(1).item(), "and by NumPy", sys.modules["numpy"].random.rand())
    trainer = fit(hydra.utils.get_class("__main__.Named")(), devices=1)
    logging.getLogger(__name__).info("ranks %d in %d", trainer.world_size, os.getpid())
    return trainer.callback_metrics["val_loss"].item()


if __name__ == "__main__":
    main()
"""
MULTIRUN = ["train.py", "-m", "hydra/launcher=tune_dp", "hydra.sweep.dir=jobs", "hydra.job.chdir=true"]


def write(before=""):
    scripts.write(before + PROGRAM)
    Path("train.py").write_text(Path("train.py").read_text().replace("parse_args()", "parse_args([])"))


def test_jobs_train_side_by_side_with_hydras_folders_logs_and_callbacks():
    write("torch.manual_seed(3)\n")
    printed = run_python(
        *MULTIRUN,
        *("hydra.launcher.devices=2", "hydra.launcher.cpus_per_device=2", "hydra.sweeper.max_batch_size=2"),
        *("+hydra.callbacks.own._target_=__main__.Collecting", "+lr=0.05,0.1,0.2", "+at_once=2"),
    )
    expected = sorted(scripts.by_hand("--lr", lr) for lr in (0.05, 0.1, 0.2))
    assert sorted(scripts.scores_in(printed)) == pytest.approx(expected, rel=1e-5)
    logs = [Path(f"jobs/{number}/train.log").read_text() for number in range(3)]
    assert [each.count("ranks 2") for each in logs] == [1, 1, 1]
    assert len(list(Path().glob("met_*"))) == 2  # the second batch has found its process warm
    assert len(list(Path("jobs").glob("*/lightning_logs/version_0/checkpoints/*.ckpt"))) == 3
    assert printed.count("is overridden") == 1
    assert printed.count(f"drawn {torch.rand(1, generator=torch.Generator().manual_seed(3)).item()}") == 3
    assert len(re.findall("^GPU available", printed, re.MULTILINE)) == 3
    assert json.loads(Path("notes.jsonl").read_text())["ended"] == dict.fromkeys("012", "COMPLETED")


def test_a_failure_is_raised_after_the_other_jobs_which_see_what_the_script_has_patched():
    write("torch.nn.functional.mse_loss = torch.nn.functional.l1_loss\nimport numpy as np\nnp.random.seed(3)\n")
    options = ["hydra.launcher.devices=2", "hydra.launcher.cpus_per_device=4", "+lr=-1,0.1", "+at_once=1"]
    printed = run_python(*MULTIRUN, *options, check=False)
    other = "Model.loss = lambda self, b: torch.nn.functional.l1_loss(self.net(b[0]), b[1])\nfit(logger=False)"
    assert scripts.scores_in(printed) == pytest.approx([scripts.by_hand(rest=other)], rel=1e-5)
    assert f"by NumPy {np.random.RandomState(3).rand()}" in printed
    assert "Error executing job with overrides: ['+lr=-1'" in printed
    assert 'raise ArithmeticError("a negative rate")' in printed


HUNGRY = """
from hydra.experimental.callback import Callback


class Noting(Callback):
    def on_job_end(self, config, job_return, **_):
        note(status=job_return.status.name)


class Model(Model):
    def training_step(self, batch):
        if len(batch[0]) > 3 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.loss(batch)
"""


def test_hydra_hears_nothing_of_a_shortage_after_which_the_job_starts_again():
    write(HUNGRY)
    printed = run_python(*MULTIRUN, "+hydra.callbacks.own._target_=__main__.Noting", "+lr=0.1", "+at_once=1")
    assert "starts again in pieces" in printed
    assert [each["status"] for each in notes("jobs/0/notes.jsonl")] == ["COMPLETED"]
    assert scripts.scores_in(printed) == pytest.approx([scripts.by_hand()], rel=1e-5)
