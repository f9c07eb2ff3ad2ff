"""The examples at a small size, and the README's code. Those that need other libraries or GPUs are tested with them."""

import re
import runpy

import pytest
from matplotlib.image import imread

from lightning_tune_dp._cli import check
from lightning_tune_dp._cli.main import main
from tests.loopback import ROOT
from tests.searches import run_example, write_script

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("cluster")]


@pytest.mark.filterwarnings("default")  # the example changes the filters, and this puts them back
def test_quickstart_and_its_timeline(capfd, tmp_path):
    run_example("quickstart.py", "--trials", 1, "--storage", tmp_path)
    assert float(re.search(r"Test accuracy of its checkpoint: (\S+)", capfd.readouterr().out)[1]) > 0.9
    assert main(["timeline", str(tmp_path / "quickstart"), "-o", "timeline.png"]) == 0
    assert imread("timeline.png").std() > 0


@pytest.mark.filterwarnings("default")
@pytest.mark.slow
def test_optuna_study_and_its_timeline(capfd, tmp_path):
    run_example("optuna_study.py", "--trials", 1, "--storage", tmp_path / "runs")
    assert float(re.search(r"Accuracy: (\S+)", capfd.readouterr().out)[1]) > 0.6
    assert main(["timeline", str(tmp_path / "runs"), "-o", "timeline.png"]) == 0
    assert imread("timeline.png").std() > 0


@pytest.mark.slow
def test_plain_pytorch(capfd):
    run_example("plain_pytorch.py", "--trials", 1, "--epochs", 4)
    assert float(re.search(r"accuracy (\d\S+)", capfd.readouterr().out)[1]) > 0.8


def test_sharded_model(capfd):
    run_example("sharded_model.py", "--width", 64, "--depth", 3)
    assert "Rank 0 trained on 50% of 12,545 parameters. Now all are on cpu." in capfd.readouterr().out


@pytest.mark.slow
def test_the_readmes_code():
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    supplied = "import lightning.pytorch, tests.models as models\n"
    supplied += "Model = models.class_of(lightning.pytorch)\n"
    supplied += "class Data(lightning.pytorch.LightningDataModule):\n"
    supplied += "    train_dataloader = val_dataloader = lambda self: models.loader(8, 2)\n"
    script = write_script(
        supplied + code.replace("num_samples=16", "num_samples=1").replace("n_trials=16", "n_trials=1")
    )
    best, study = map(runpy.run_path(script, run_name="__main__").get, ("best", "study"))
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"]
    assert (best.metrics["ranks/world_size"], best.metrics["training_iteration"]) == (2, 10)


@pytest.mark.slow
def test_check_without_gpus_says_so(capfd, monkeypatch):
    monkeypatch.setattr(check, "_MOST_CPU_TRIALS", 1)
    assert main(["check"]) == 0
    output = capfd.readouterr().out
    assert "No GPU: checking CPU ranks." in output
    assert "All checks passed." in output
