"""`make soak`: a long search in which ranks are killed at random. Fails if a trial is lost or anything piles up."""

import argparse
import logging
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import lightning.pytorch as pl
import psutil
import ray
from ray import tune

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
from tests.faults import kill_self


class Killer(pl.Callback):
    def __init__(self, fate, marker):
        self.fate, self.marker = fate, marker

    def on_train_batch_start(self, trainer, *args):
        if (trainer.global_rank, trainer.global_step) == self.fate and not self.marker.exists():
            self.marker.write_text(str(time.time()))
            kill_self()


class Watcher(tune.Callback):
    def __init__(self, markers):
        self.markers, self.samples, self.noticed, self.reports = markers, [], [], {}

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.reports.setdefault(trial.trial_id, []).append(result["training_iteration"])
        if result["training_iteration"] == job.EPOCHS:
            self.samples.append(census())

    def on_trial_recover(self, iteration, trials, trial, **info):
        self.noticed.append(time.time() - float((self.markers / trial.trial_id).read_text()))


LOG_FILES = "Log files that Ray's log monitor has open"
ALLOWED_GROWTH = {"Processes": 0, "Descriptors": 5, "Memory in GB": 0.2}
"""From the first quarter of the trials to the last. One descriptor lost for each kill would be more."""
MOST_LOG_FILES = 200
"""Ray's log monitor keeps the two logs of every worker that has ever run open, and closes them all at this number."""


def census():
    """Of the driver and all below it."""
    totals = Counter()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            is_monitor = any(word.endswith("log_monitor.py") for word in process.cmdline())
            logs = sum("/worker-" in file.path for file in process.open_files()) if is_monitor else 0
            totals["Processes"] += process.status() != psutil.STATUS_ZOMBIE
            totals["Descriptors"] += process.num_fds() - logs
            totals["Memory in GB"] += process.memory_info().rss / 2**30
            totals[LOG_FILES] += logs
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--kill-share", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    doomed = chance.sample(range(options.trials), round(options.trials * options.kill_share))
    fates = {number: (chance.randrange(job.RANKS), chance.randrange(33)) for number in doomed}

    ray.init(num_cpus=job.RANKS, include_dashboard=False, log_to_driver=False, logging_level=logging.CRITICAL)
    with tempfile.TemporaryDirectory() as storage:
        markers = Path(storage)

        def train(config):
            killer = Killer(fates.get(config["number"]), markers / tune.get_context().get_trial_id())
            callbacks = [killer, TuneReportCallback()]
            trainer = pl.Trainer(max_epochs=job.EPOCHS, strategy=TuneDDPStrategy(), callbacks=callbacks, **job.QUIET)
            trainer.fit(job.Classifier(), *job.loaders())

        watcher = Watcher(markers)
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        results = tune.Tuner(
            with_devices(train, job.RANKS, accelerator="cpu"),
            param_space={"number": tune.grid_search(list(range(options.trials)))},
            # Without a limit, retries wait until the end, and Tune's loggers hold five descriptors for each till then.
            tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True, time_budget_s=30 * options.trials),
            run_config=tune.RunConfig(
                storage_path=storage, verbose=0, callbacks=[watcher], failure_config=tune.FailureConfig(max_failures=1)
            ),
        ).fit()

    whole = sum(reports == list(range(1, job.EPOCHS + 1)) for reports in watcher.reports.values())
    print(f"{whole} of {options.trials} trials reported each epoch once; {results.num_errors} failed")
    on_rank_0 = sum(rank == 0 for rank, _ in fates.values())
    print(f"{len(watcher.noticed)} kills, {on_rank_0} of them of rank 0")
    delays = f"median {statistics.median(watcher.noticed):.2f} s, most {max(watcher.noticed):.2f} s"
    print(f"From a kill until Tune has queued the retry: {delays}")
    quarter, flat = len(watcher.samples) // 4, max(sample[LOG_FILES] for sample in watcher.samples) <= MOST_LOG_FILES
    for name in (*ALLOWED_GROWTH, LOG_FILES):
        values = [sample[name] for sample in watcher.samples]
        first, last = statistics.median(values[:quarter]), statistics.median(values[-quarter:])
        print(f"{name}: {first:.3g} in the first quarter, {last:.3g} in the last")
        flat &= last - first <= ALLOWED_GROWTH.get(name, MOST_LOG_FILES)
    sys.exit(0 if flat and whole == options.trials and len(watcher.noticed) == len(fates) else 1)


if __name__ == "__main__":
    main()
