"""What `sweep` makes of its command line, and what it refuses before anything starts."""

import shlex
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from lightning_tune_dp._cli.main import main
from lightning_tune_dp._ranks.internals import hydra_internals
from lightning_tune_dp._scripts.running.own_code import OwnCode
from lightning_tune_dp._scripts.sweep import folder, ranges
from lightning_tune_dp._scripts.sweep.command import Command, Script


@pytest.fixture
def script():
    Path("train.py").write_text("raise SystemExit(7)\n")
    return Script.of_file("train.py")


@pytest.mark.parametrize(
    "text",
    [
        "loguniform(1e-4,1e-1)",
        " LogUniform ( 1E-4 , 0.1 ) ",
        "log_uniform('1e-4', \"0.1\")",
        "'loguniform(0.0001,\xa0.1,)'",
        "\u2018loguniform(1e-4,\n1e-1)\u2019",
    ],
)
def test_spelling_makes_no_difference(text):
    assert ranges.parse(text).distribution == FloatDistribution(1e-4, 0.1, log=True)


@pytest.mark.parametrize(
    ("text", "distribution", "texts"),
    [
        ("int(-1, 1e3)", IntDistribution(-1, 1000), ()),
        ("uniform(\u22121, 1)", FloatDistribution(-1, 1), ()),
        ("CHOICE(Adam, 'a, b', 1e-3, 007)", CategoricalDistribution(["Adam", "a, b", 0.001, 7]), None),
        ("choice([1, 2], [3])", CategoricalDistribution(["[1, 2]", "[3]"]), ("[1, 2]", "[3]")),
        ("choice(1, 1.0, '', it's)", CategoricalDistribution(["1", "1.0", "", "it's"]), ("1", "1.0", "", "it's")),
    ],
)
def test_ranges(text, distribution, texts):
    assert ranges.parse(text) == ranges.Range(distribution, ("Adam", "a, b", "1e-3", "007") if texts is None else texts)


@pytest.mark.parametrize("text", ["0.1", "l1(0.1)", "relu(x)", "a note (1)", "data(2).csv", "uniform", ""])
def test_other_arguments_are_no_ranges(text):
    assert ranges.parse(text) is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.py", "--lr", "loguniform(0, 1)"], "must be above 0"),
        (["train.py", "--lr", "uniform(1, 0)"], "lower one first"),
        (["train.py", "--lr=uniform(0, inf)"], "finite"),
        (["train.py", "lr=uniform(0, nan)"], "finite"),
        (["train.py", "--lr", "uniform(0,", "1)"], "not closed"),
        (["train.py", "--lr", "uniform(0,1, 0,5)"], "two numbers"),
        (["train.py", "--lr", "uniform(0, open('made', 'w'))"], "two numbers"),
        (["train.py", "--lr", "lognuiform(1, 2)"], "An example is 'loguniform"),
        (["train.py", "--n", "randint(1, 2)"], "An example is 'int"),
        (["train.py", "--n", "int(1, 2.5)"], "whole numbers"),
        (["train.py", "--n", "choice()"], "nothing to choose"),
        (["train.py", "--n", "choice(a, a)"], "twice"),
        (["train.py", *["--n", "choice(1, 2)"] * 40], "Say with --trials"),
        (["train.py", "--n", "1"], "nothing to search"),
        (["--trials", "0", "train.py"], "--trials must be 1 or more"),
        (["--timeout", "-1", "train.py"], "--timeout takes seconds"),
        (["--gpu-fraction", "2", "train.py"], "`--gpu-fraction=0.25`"),
        (["--trials", "1", "--out", "train.py", "train.py"], "Cannot write to --out"),
        (["other.py"], "no script 'other.py'"),
        (["-m", "train.inner"], "no module 'train.inner'"),
        ([], "needs a script"),
    ],
)
def test_refusals(script, capsys, arguments, message):
    assert main(["sweep", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert [each.name for each in Path().iterdir()] == ["train.py"]


def test_names_and_the_command_to_type(script):
    typed = ["fit", "--betas", "uniform(0,1)", "uniform(0,1)", "--model.lr=uniform(-1,1)", "+a.b=choice(x y, $HOME)"]
    command = Command(script, [*typed, "int(1,3)"])
    values = dict(zip(command.space, [0.5, 1.0, -1e-7, "$HOME", 2], strict=True))
    assert list(values) == ["betas", "betas_2", "model.lr", "a.b", "argument_7"]
    given = ["fit", "--betas", "0.5", "1.0", "--model.lr=-0.0000001", "+a.b=$HOME", "2"]
    assert shlex.split(command.to_type(values)) == ["python", "train.py", *given]


def test_a_module_is_found_without_importing_it():
    Path("package/inner").mkdir(parents=True)
    for name in ("__init__", "train", "inner/__main__"):
        Path(f"package/{name}.py").write_text("1 / 0")
    assert Script.of_module("package.train").file == str(Path("package/train.py").absolute())
    assert Script.of_module("package.inner").file == str(Path("package/inner/__main__.py").absolute())


def test_a_folder_goes_on_only_with_its_own_sweep(script):
    out = Path("a ?#%20 b").absolute()

    def opened(text="uniform(0, 1)", metric="loss", mode="min"):
        return folder.opened(out, Command(script, ["--lr", text]), metric, mode)

    with opened() as study:
        study.add_trial(optuna.trial.create_trial(value=1))
        with pytest.raises(ValueError, match="Another sweep is running"), opened():
            pass
    assert (out / "study.db").exists()
    with opened("Uniform(0.0,1e0)") as study:
        assert len(study.trials) == 1
    for other, message in [({"text": "uniform(0, 2)"}, "search space"), ({"metric": "a"}, "--metric")]:
        with pytest.raises(ValueError, match=message), opened(**other):
            pass
    Path("train.py").write_text("print(1)")
    with pytest.raises(ValueError, match="another script"), opened():
        pass


def test_a_folder_with_other_peoples_trials_is_left_alone(script, capsys):
    Path("sweep/trial_0").mkdir(parents=True)
    assert main(["sweep", "--trials", "1", "train.py"]) == 2
    assert "belongs to no sweep" in capsys.readouterr().err
    assert Path("sweep/trial_0").exists()


@pytest.mark.parametrize("path", ["/a b/c,d=(e)", "/it's", "/a\\b\\", "/a\\'b", "/${HOME}"])
def test_a_folder_reaches_hydra_as_text(path):
    value = OverridesParser.create().parse_override(hydra_internals.override("a", path)).value()
    assert OmegaConf.create({"a": value}).a == path


def test_hydra_finds_the_launcher_at_no_cost():
    code = "import sys; from hydra.core.plugins import Plugins; from hydra.plugins.launcher import Launcher\n"
    code += "assert 'TuneDPLauncher' in [each.__name__ for each in Plugins.instance().discover(Launcher)]\n"
    code += "assert not {'torch', 'ray', 'optuna', 'lightning_tune_dp'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("source", "is_a_factor"),
    [
        ("size = 64 // torch.cuda.device_count()", True),
        ("args.gpus = max(1, torch.cuda.device_count())\nrate *= args.gpus", True),
        ("DataLoader(data, 2 * size, num_workers=4 * torch.cuda.device_count())", False),
        ("cards: int = torch.cuda.device_count()\nn, m = cards, 1\nModel(gpus=n)\nrate * hparams.gpus", True),
        ("count = min(os.cpu_count() // max(torch.cuda.device_count(), 1), 8)", False),
        ("add_argument('--workers', default=4 * torch.cuda.device_count())", False),
        ("options = {'num_workers': 4 * torch.cuda.device_count()}", False),
        ("print(f'{size * torch.cuda.device_count()}')", False),
        ("NUM_WORKERS = 4 * torch.cuda.device_count()", False),
        ("num_workers = torch.cuda.device_count()\nrate = 0.1 * num_workers", True),
        ("size_per_worker = 64 // torch.cuda.device_count()", True),
        ("rate = scale_for_workers(0.1 * torch.cuda.device_count())", True),
        ("count = args.num_workers // torch.cuda.device_count()", False),
        ("path = folder / f'of {torch.cuda.device_count()}' / 'scores'", False),
        ("own = items[rank :: torch.cuda.device_count()]\nloss = 2 * own", False),
        ("loss = step(batch, sync=torch.cuda.device_count() > 1)\nloss = 2 * loss", False),
        ("assert size * torch.cuda.device_count() < 512", False),
        ("def main():\n    total = size * torch.cuda.device_count()\n    print(total)", False),
        ("def main():\n    total = size * torch.cuda.device_count()\n    print(total)\n    Model(total)", True),
        ("def main():\n    global total\n    total = size * torch.cuda.device_count()", True),
        ("gpus = torch.cuda.device_count()\nprint(gpus, 2 * size)", False),
    ],
)
def test_what_a_script_computes_with(source, is_a_factor, tmp_path):
    (script := tmp_path / "train.py").write_text(source)
    assert ("device_count" in OwnCode(str(script)).words().factors) == is_a_factor
