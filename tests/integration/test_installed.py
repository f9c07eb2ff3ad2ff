"""The example scripts, searched by a wheel that is installed outside the checkout. tests/simulated runs these too."""

import shutil

import pytest

from tests import scripts
from tests.searches import run_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_cluster")]
ARGUMENTS = {
    "with_argparse.py": ["--epochs", "2", "--lr={}"],
    "with_cli.py": ["fit", "--config", "base.yaml", "--trainer.max_epochs", "2", "--model.lr", "{}"],
    "with_hydra.py": ["trainer.max_epochs=2", "model.lr={}"],
}
RATES = (0.1, 0.01)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return scripts.install_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """All three scripts train the same model on the same batches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("by_hand"))
        command = [scripts.EXAMPLES / "with_argparse.py", "--epochs", "2", "--lr"]
        return [scripts.scores_in(run_python(*command, rate))[0] for rate in RATES]


def arguments_of(name, value):
    shutil.copytree(scripts.EXAMPLES, ".", dirs_exist_ok=True)
    return [name, *(each.format(value) for each in ARGUMENTS[name])]


def test_the_wheel_is_what_runs(installed):
    code = "import lightning_tune_dp as a, hydra_plugins.tune_dp_launcher as b; print(a.__file__, b.__file__)"
    assert ["/site/" in each for each in run_python("-c", code, env=installed[1]).split()] == [True, True]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_sweep_scores_as_the_script_does_by_hand(name, installed, expected, tmp_path):
    command = [installed[0], "sweep", "--devices", "2", *arguments_of(name, f"choice{RATES}")]
    printed = run_python(*command, env=installed[1])
    trials = sorted(scripts.trials(), key=lambda each: -sum(each.params.values()))
    assert [each.value for each in trials] == pytest.approx(expected, rel=1e-4)
    assert "new process" not in printed
    for trial in trials:
        assert "DDP, 2 ranks" in (tmp_path / f"sweep/trial_{trial.number}/output.log").read_text()
        assert trial.user_attrs["checkpoint"].startswith(f"{tmp_path}/sweep/trial_{trial.number}/lightning_logs/")
    assert not {"outputs", "lightning_logs"} & {each.name for each in tmp_path.iterdir()}


def test_a_multirun_scores_as_the_script_does_by_hand(installed, expected):
    script, *arguments = arguments_of("with_hydra.py", ",".join(map(str, RATES)))
    options = ["--multirun", "hydra/launcher=tune_dp", "hydra.launcher.devices=2"]
    printed = run_python(script, *options, *arguments, env=installed[1])
    assert sorted(scripts.scores_in(printed)) == pytest.approx(sorted(expected), rel=1e-4)
    assert printed.count("DDP, 2 ranks") == 2
