"""The job as a script, under `lightning-tune-dp sweep` and in a loop."""

import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks import job, searches
from lightning_tune_dp._cli.main import main

SCRIPT = str(Path(__file__).with_name("short_script.py"))


def _arguments(accelerator, trials, out, *options):
    own = ["--trials", str(trials), "--out", out, "--accelerator", accelerator, *options]
    return ["sweep", *own, SCRIPT, "--accelerator", accelerator, "--seed", "int(0, 1000)"]


def warm_trial(accelerator, trials):
    """The median gap between two trials' ends. They run one at a time, as in `searches.study`."""
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        # 3 of Ray's 4 CPUs leave no room for a second trial, and give each rank one thread.
        assert main(_arguments(accelerator, trials, out, "--devices", str(job.RANKS), "--cpus-per-device", "1.5")) == 0
        ends = sorted(json.loads(each.read_text())["ranks/reported_at"] for each in Path(out).glob("*/result.json"))
    return statistics.median(end - last for last, end in pairwise(ends))


def trial_of_optimize(accelerator, trials):
    """With its study in a file, as a sweep's is."""
    with tempfile.TemporaryDirectory() as folder:
        return searches.study(accelerator, trials, f"sqlite:///{folder}/study.db")


def _seconds_for(commands):
    start = time.perf_counter()
    for command in commands:
        subprocess.run([sys.executable, *command], check=True, capture_output=True, timeout=600)
    return time.perf_counter() - start


def whole_command(accelerator, trials):
    with tempfile.TemporaryDirectory() as out:
        return _seconds_for([["-m", "lightning_tune_dp", *_arguments(accelerator, trials, out)]])


def shell_loop(accelerator, trials):
    return _seconds_for([SCRIPT, "--accelerator", accelerator, "--seed", str(seed)] for seed in range(trials))
