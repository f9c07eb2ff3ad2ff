"""`make soak`: a long ASHA search whose processes are killed and stopped at random moments.

It fails if a trial or a result is lost, a result comes twice or has other weights than without faults, or if anything
piles up.
"""

import argparse
import io
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
from collections import Counter
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from datetime import timedelta

import lightning.pytorch as pl
import psutil
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from torch import nn
from torch.utils.data import DataLoader, Subset

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
from tests.searches import is_running
from tests.startup import lean_imports

SEEDS = 10
TIMEOUT = timedelta(seconds=5)
LOG_FILES = "Log files that Ray's log monitor has open"
ALLOWED_GROWTH = {"Processes": 0, "Descriptors": 5, "Memory in GB": 0.3}
"""From the first quarter of the trials to the last. One descriptor lost for each fault would be more."""
MOST_LOG_FILES = 200
"""Ray's log monitor keeps the two logs of every worker that has ever run open, and closes them all at this number."""


class Model(job.Classifier):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(0.1), self.net)

    def on_validation_epoch_end(self):
        total = sum(each.double().abs().sum() for each in self.parameters()).item()
        self.log_dict({"whole": total // 0.01, "fraction": total % 0.01})  # logged values are float32


def train(config):
    job.hush()
    pl.seed_everything(config["number"] % SEEDS, verbose=False)
    strategy, (data, validation) = TuneDDPStrategy(timeout=TIMEOUT), job.loaders()
    data = DataLoader(Subset(data.dataset, range(256)), job.BATCH, shuffle=True, num_workers=1, persistent_workers=True)
    options = {"max_epochs": job.EPOCHS, "limit_val_batches": 2, "num_sanity_val_steps": 0} | job.QUIET
    pl.Trainer(strategy=strategy, callbacks=[TuneReportCallback()], **options).fit(Model(), data, validation)


@dataclass
class Report:
    epoch: int
    weight: float

    @classmethod
    def of(cls, result):
        return cls(result["training_iteration"], result["whole"] * 0.01 + result["fraction"])


def are_right(reports, unharmed):
    return len(reports) <= len(unharmed) and all(
        each.epoch == right.epoch and abs(each.weight - right.weight) < 1e-8
        for each, right in zip(reports, unharmed, strict=False)
    )


class Watcher(tune.Callback):
    def __init__(self, doomed=(), chance=None):
        self.doomed, self.chance = set(doomed), chance
        self.samples, self.reports, self.victims, self.faults, self.retries = [], {}, [], Counter(), 0
        self.early_retries = 0
        self.stored = {}
        """As `reports`, but from each trial's result.json."""

    def on_trial_result(self, iteration, trials, trial, result, **info):
        number = trial.config["number"]
        self.reports.setdefault(number, []).append(Report.of(result))
        if result["training_iteration"] == 1 and number % 5 == 0:
            self.samples.append(census())
        if number in self.doomed:  # it falls in this trial, between two, or in the next
            self.doomed.remove(number)
            threading.Timer(self.chance.uniform(0, 0.6), self.strike, [psutil.Process(result["pid"])]).start()

    def strike(self, rank_0):
        whom, how = self.chance.choice(["rank 0", "rank 1", "a loader worker"]), self.chance.choice(["KILL", "STOP"])
        for _ in range(1000):  # there are no workers between two trials
            with suppress(psutil.Error, IndexError, StopIteration):
                rank_1 = next(each for each in rank_0.parent().children() if "Follower" in " ".join(each.cmdline()))
                workers = [*rank_0.children(), *rank_1.children()]
                victim = self.chance.choice({"rank 0": [rank_0], "rank 1": [rank_1]}.get(whom, workers))
                victim.send_signal(getattr(signal, f"SIG{how}"))
                self.victims.append(victim.pid)
                self.faults[f"{how} of {whom}"] += 1
                return

    def on_trial_recover(self, iteration, trials, trial, **info):
        self.retries += 1
        self.early_retries += trial.config["number"] not in self.reports


def census():
    """Of the driver and all below it, without the loaders' workers, which come and go."""
    totals = Counter()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            if process.parent().name().startswith("ray::"):
                continue
            is_monitor = any(word.endswith("log_monitor.py") for word in process.cmdline())
            logs = sum("/worker-" in file.path for file in process.open_files()) if is_monitor else 0
            totals["Processes"] += process.status() != psutil.STATUS_ZOMBIE
            totals["Descriptors"] += process.num_fds() - logs
            totals["Memory in GB"] += process.memory_info().rss / 2**30
            totals[LOG_FILES] += logs
    return totals


def search(trials, watcher, scheduler=None):
    # Without a limit, retries wait until the end, and Tune's loggers hold five descriptors for each till then.
    options = {
        "max_concurrent_trials": 1,
        "reuse_actors": True,
        "time_budget_s": 120 + 5 * trials + 60 * len(watcher.doomed),
    }
    with tempfile.TemporaryDirectory() as storage, redirect_stdout(io.StringIO()):
        results = tune.Tuner(
            with_devices(train, job.RANKS, accelerator="cpu"),
            param_space={"number": tune.grid_search(list(range(trials)))},
            tune_config=tune.TuneConfig(metric="val_loss", mode="min", scheduler=scheduler, **options),
            run_config=tune.RunConfig(
                storage_path=storage, verbose=0, callbacks=[watcher], failure_config=tune.FailureConfig(max_failures=3)
            ),
        ).fit()
        for result in results:
            for row in result.metrics_dataframe.to_dict("records"):
                watcher.stored.setdefault(row["config/number"], []).append(Report.of(row))
        return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, stretch = random.Random(options.seed), options.trials // options.faults
    doomed = [start + chance.randrange(stretch - 3) for start in range(0, stretch * options.faults, stretch)]

    os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(lean_imports.__file__)  # each fault costs a cold start
    ray.init(num_cpus=job.RANKS, include_dashboard=False, log_to_driver=False, logging_level=logging.CRITICAL)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    search(SEEDS, unharmed := Watcher())
    results = search(
        options.trials, watcher := Watcher(doomed, chance), ASHAScheduler(max_t=job.EPOCHS, reduction_factor=2)
    )

    ended = sum(bool(result.metrics.get("done")) and result.error is None for result in results)
    wrong = {
        number: reports
        for number, reports in watcher.reports.items()
        if not are_right(reports, unharmed.reports[number % SEEDS]) or reports != watcher.stored.get(number)
    }
    right, left = len(watcher.reports) - len(wrong), sum(map(is_running, watcher.victims))
    whole = sum(each[-1].epoch == job.EPOCHS for each in watcher.reports.values())
    repeated = sum(len(each) - each[-1].epoch for each in watcher.reports.values())
    print(f"{ended} of {options.trials} trials ended, {whole} of them after all epochs; {results.num_errors} failed")
    print(f"{right} reported and stored each epoch once and in order, with the weights of a run without faults")
    for number, reports in wrong.items():
        print(f"Trial {number} reported {reports}, and stored {watcher.stored.get(number)}")
        print(f"Without faults it reports {unharmed.reports[number % SEEDS]}")
    print(f"{repeated} results came twice")
    print(f"{len(watcher.victims)} faults led to {watcher.retries} retries: {dict(sorted(watcher.faults.items()))}")
    print(f"{watcher.early_retries} of the retries were of a trial that had not reported yet")
    print(f"{left} of the processes that were struck are still there")
    for error in results.errors:
        print(error)
    quarter, flat = len(watcher.samples) // 4, max(sample[LOG_FILES] for sample in watcher.samples) <= MOST_LOG_FILES
    for name in (*ALLOWED_GROWTH, LOG_FILES):
        values = [sample[name] for sample in watcher.samples]
        first, last = statistics.median(values[:quarter]), statistics.median(values[-quarter:])
        print(f"{name}: {first:.3g} in the first quarter, {last:.3g} in the last")
        flat &= last - first <= ALLOWED_GROWTH.get(name, MOST_LOG_FILES)
    is_whole = ended == right == options.trials and len(watcher.victims) == options.faults
    sys.exit(0 if flat and is_whole and not left else 1)


if __name__ == "__main__":
    main()
