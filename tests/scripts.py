"""Scripts that know nothing of the package, and running them by hand, in a sweep, and from an installed wheel."""

import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import lightning.pytorch  # noqa: F401 (its logger keeps the stream that it finds, which must not be one test's)
import optuna

from lightning_tune_dp._cli.main import main
from tests import searches
from tests.loopback import ROOT

EXAMPLES = ROOT / "examples" / "scripts"
START = """\
import argparse, json, os, sys
import {package} as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--kind", default="")
args = parser.parse_args()


def loader(batch=6, shuffle=False):
    x = torch.linspace(-1, 1, 72, dtype=torch.float32).reshape(24, 3).sin()
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True) ** 2), batch, shuffle=shuffle)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)).float()

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch):
        self.log("test_loss", 2 * self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), args.lr)


def fit(model=None, batch=6, **options):
    trainer = pl.Trainer(**{{"max_epochs": 2, "enable_progress_bar": False, "enable_model_summary": False}} | options)
    trainer.fit(model or Model(), loader(batch, shuffle=batch == 6), loader())
    print("val_loss", trainer.callback_metrics["val_loss"].item())
    return trainer


def note(**facts):
    with open("notes.jsonl", "a") as file:
        print(json.dumps(facts | {{"pid": os.getpid(), "kind": args.kind}}), file=file)


"""


def write(rest, file="train.py", package="lightning.pytorch"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(START.format(package=package) + textwrap.dedent(rest))
    return file


def notes():
    return searches.notes("notes.jsonl")


def by_hand(*arguments, rest="fit(logger=False, enable_checkpointing=False, devices=1, accelerator='cpu')"):
    """The score of `START` under a plain Trainer."""
    file = write(rest, "by_hand/plain.py")
    with mock.patch("sys.argv", [file, *map(str, arguments)]), redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(file, run_name="__main__")
    return scores_in(printed.getvalue())[-1]


def scores_in(text):
    return [float(each) for each in re.findall(r"val_loss (\d\S*)$", text, re.MULTILINE)]


def sweep(*arguments, devices=1, at_once=1):
    """On the tests' cluster, which has 8 CPUs."""
    return main(["sweep", "--devices", str(devices), "--cpus-per-device", str(8 / devices / at_once), *arguments])


def trials(folder="sweep"):
    return optuna.load_study(study_name="sweep", storage=f"sqlite:///{folder}/study.db").trials


def states(folder="sweep"):
    return [each.state.name for each in trials(folder)]


def install_wheel(folder):
    """Returns its command, and the variables with which a process uses it, and nothing of the checkout."""
    source, site = folder / "source", folder / "site"
    for name in ("lightning_tune_dp", "hydra_plugins"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, source], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *folder.glob("*.whl")], check=True)
    others = [each for each in os.environ["PYTHONPATH"].split(os.pathsep) if each != str(ROOT)]
    return site / "bin" / "lightning-tune-dp", os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *others])}
