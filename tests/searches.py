"""Running searches and scripts, and waiting for things without trusting a clock."""

import json
import os
import runpy
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
from ray import tune

from tests.loopback import ROOT

DEADLINE = 200


class _Diary(tune.Callback):
    """Tune's own result.json loses rows when a trial restarts."""

    def __init__(self):
        self.folder = os.getcwd()

    def on_trial_result(self, iteration, trials, trial, result, **info):
        note(
            Path(self.folder, f"{trial.trial_id}.results"), {name: result[name] for name in result if name != "config"}
        )


def search(trainable, space=None, *, failures=0, stop=None, callbacks=(), **options):
    run = tune.RunConfig(
        name="search",
        storage_path=os.getcwd(),
        verbose=0,
        stop=stop,
        callbacks=[_Diary(), *callbacks],
        failure_config=tune.FailureConfig(max_failures=failures),
    )
    config = tune.TuneConfig(**{"reuse_actors": True, "time_budget_s": DEADLINE} | options)
    return tune.Tuner(trainable, param_space=space or {}, tune_config=config, run_config=run).fit()


def assert_no_errors(results):
    assert not results.errors, "\n".join(map(str, results.errors))


def history(result):
    return notes(f"{result.metrics['trial_id']}.results")


def threads_of_process_groups():
    """Those of gloo and the store in this process. Their ports are open for as long as they run."""
    names = []
    for task in psutil.Process().threads():
        with suppress(OSError):  # it has just ended
            names.append(Path(f"/proc/self/task/{task.id}/comm").read_text())
    return [name for name in names if "gloo" in name or "tcpstore" in name]


def wait_until(condition, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return outcome


def meet(folder, count):
    """Returns only if `count` processes are in here at the same moment."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, str(os.getpid())).touch()
    wait_until(lambda: len(os.listdir(folder)) >= count)


def first_time(marker):
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def note(path, value):
    with open(path, "a") as file:
        file.write(json.dumps(value) + "\n")


def notes(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_python(*arguments, check=True, **options):
    """Its output, with stderr mixed in."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=350, **options)
    assert (done.returncode == 0) == check, done.stdout[-6000:]
    return done.stdout


def write_script(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def run_example(name, *arguments):
    """In this process, so that it finds the tests' Ray."""
    path = str(ROOT / "examples" / name)
    with mock.patch.object(sys, "argv", [path, *map(str, arguments)]):
        runpy.run_path(path, run_name="__main__")
