"""`devices="auto"` against `devices=1`, on one device. The steps sleep in the place of a card's work."""

import contextlib
import io
import os
import random
import tempfile
import time
from pathlib import Path

import lightning.pytorch as pl
import ray
import torch
from ray import tune
from torch.utils.data import DataLoader, Subset

from benchmarks import job
from lightning_tune_dp import TuneDDPStrategy, TuneReportCallback, with_devices
from lightning_tune_dp._ranks import pool
from tests import packing_model
from tests.packing import has_waited_for

TRIALS, STEP, STEPS_IN_AN_EPOCH = 12, 0.05, 20
_LIGHT, _MEDIUM, _HEAVY = ((0.02, 0.1), (0.3, 1.5)), ((0.2, 0.5), (1, 4)), ((0.8, 1), (4, 12))
MIXES = {
    "mostly light": [(8, *_LIGHT), (2, *_MEDIUM)],
    "even": [(1, *_LIGHT), (1, *_MEDIUM), (1, *_HEAVY)],
    "mostly heavy": [(2, *_MEDIUM), (8, *_HEAVY)],
}


class _Sleeping(job.Classifier):
    """With a `lock`, the steps of all trials take turns, and one that has had to wait takes half as long again."""

    def __init__(self, lock=None, gb=0):
        super().__init__()
        self.lock, self.gb = lock, gb

    def training_step(self, batch):
        torch.set_num_threads(1)
        _activations = torch.empty(int(self.gb * 2**30), dtype=torch.uint8, device=self.device)
        with open(self.lock or os.devnull, "a") as file:
            time.sleep(STEP * len(batch[0]) / 16 * (1.5 if self.lock and has_waited_for(file) else 1))
        return super().training_step(batch)


def _fit(epochs, callbacks, **model):
    job.hush()
    data = DataLoader(Subset(job.loaders()[0].dataset, range(16 * STEPS_IN_AN_EPOCH)), 16, shuffle=True)
    trainer = pl.Trainer(max_epochs=epochs, strategy=TuneDDPStrategy(), callbacks=callbacks, **job.QUIET)
    trainer.fit(_Sleeping(**model), data)


class _Reporting(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log("epoch_done", float(trainer.current_epoch))


def _search(trainable, space):
    time.sleep(2)  # for the last arm's processes to end
    with tempfile.TemporaryDirectory() as storage, contextlib.redirect_stdout(io.StringIO()):
        config = tune.TuneConfig(reuse_actors=True, time_budget_s=900)
        run = tune.RunConfig(storage_path=storage, verbose=0)
        start = time.perf_counter()
        results = tune.Tuner(trainable, param_space=space, tune_config=config, run_config=run).fit()
        return time.perf_counter() - start, list(results)


def _twelve(accelerator, devices, epochs, sizes=(0,) * TRIALS, **model):
    def train(config):
        _fit(epochs, [_Reporting(), TuneReportCallback(on="train_epoch_end")], gb=config["gb"], **model)

    # One device: all cores of the cluster, or the one card that is left.
    cpus, gpus = (ray.cluster_resources().get(each, 0) for each in ("CPU", "GPU"))
    others = ray.util.placement_group([{"GPU": gpus - 1}]) if accelerator == "gpu" and gpus > 1 else None
    trainable = with_devices(train, devices, accelerator=accelerator, cpus_per_device=cpus, max_devices=1)
    seconds, results = _search(trainable, {"gb": tune.grid_search(list(sizes))})
    if others:
        ray.util.remove_placement_group(others)
    return seconds, sum(not each.error and each.metrics["training_iteration"] == epochs for each in results)


def _whole(outcome):
    seconds, complete = outcome
    assert complete == TRIALS
    return seconds


def light(accelerator, devices):
    return _whole(_twelve(accelerator, devices, epochs=20))


def hindering(accelerator, devices):
    with tempfile.NamedTemporaryFile() as lock:
        return _whole(_twelve(accelerator, devices, epochs=8, lock=lock.name))


def complete_of_unequal_sizes(card_gb):
    """Two large ones do not fit on a card, and the first trials give no hint of that."""
    sizes = [0.065 * card_gb] * 4 + random.Random(0).sample([0.065 * card_gb, 0.65 * card_gb] * 4, 8)
    return _twelve("gpu", "auto", epochs=10, sizes=sizes)[1]


def simulated(mix, seed):
    """The seconds of the policy, of the bound, and of the best number of trials on a card, with that number."""

    def seconds(fixed):
        return packing_model.Simulation(packing_model.under_asha(1000, MIXES[mix], seed), 64, fixed).run().now

    bound = packing_model.bound(packing_model.under_asha(1000, MIXES[mix], seed), 64)
    return seconds(None), bound, min((seconds(fixed), fixed) for fixed in (1, 2, 3, 4, 6, 8, 12))


def simulated_with_foresight(mix, seed):
    """The seconds of the policy if the trials come longest first. The bound knows their lengths too."""
    trials = sorted(packing_model.under_asha(1000, MIXES[mix], seed), key=lambda trial: -trial.seconds)
    return packing_model.Simulation(trials, 64).run().now


def seconds_to_a_new_rank(accelerator, *, with_a_spare):
    """From the release of a device that other work has held, to the end of the first step on two ranks."""
    kind = "GPU" if accelerator == "gpu" else "CPU"
    holder = ray.util.placement_group([{kind: ray.cluster_resources()[kind] - 1}])
    ray.get(holder.ready())

    class Clock(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if not trainer.is_global_zero:
                return
            is_ready = pool.spares() == {1: True} if with_a_spare else True
            self.steps_ready = getattr(self, "steps_ready", 0) + is_ready
            if self.steps_ready == (40 if with_a_spare else 1):
                ray.util.remove_placement_group(holder)
                self.released_at = time.time()
            if trainer.world_size > 1 and not path.read_text():
                path.write_text(str(time.time() - self.released_at))
                trainer.should_stop = True

    with tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)
        _search(with_devices(lambda _: _fit(200, [Clock()]), 1, accelerator=accelerator, max_devices=2), {})
        return float(path.read_text())
