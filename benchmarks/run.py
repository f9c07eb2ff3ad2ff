"""`make bench`: every arm in one run and on the same cores, as ratios of medians."""

import argparse
import contextlib
import gc
import io
import logging
import os
import statistics
import time

import ray
import torch

from benchmarks import calls, job, memory, searches
from lightning_tune_dp._ranks import pool


def medians(repeats, *arms):
    """Arms take turns, so that a slow spell of the machine falls on all of them. The first round only warms up."""
    rounds = [[arm() for arm in arms] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def show(measure, ours, other, unit="s", *, faster=False):
    ratio = f"{other / ours:.1f} times faster" if faster else f"{ours / other:.2f}"
    print(f"| {measure} | {ours:.3g} {unit} | {other:.3g} {unit} | {ratio} |", flush=True)


def search(trainable, trials, **options):
    time.sleep(2)  # for the last arm's processes to end
    with contextlib.redirect_stdout(io.StringIO()):
        return searches.run(trainable, trials, **options)


def median_of(timings, name):
    return statistics.median(getattr(timing, name) for timing in timings)


def against_ray_train(accelerator, repeats):
    rounds = [[search(arm(accelerator), 12) for arm in (searches.ours, searches.ray_train)] for _ in range(repeats)]
    for name, measure in (("trial", "A trial on reused actors"), ("search", "The whole 12-trial search")):
        show(f"{measure}, against Ray Train", *(median_of(arm, name) for arm in zip(*rounds, strict=True)), faster=True)
    show("Processes, against Ray Train", *(timing.processes for timing in rounds[0]), unit="")


def trials(accelerator, repeats):
    warm = search(searches.ours(accelerator), 20).trial
    floor = search(searches.tune_alone(), 20).trial
    stock, ours = medians(5 * repeats, lambda: calls.stock_fit(accelerator), lambda: calls.fit(accelerator))
    pool.dismiss()
    show("A trial on reused actors, against the fit under stock DDP", warm, stock)
    show("The same, against that fit plus a Tune trial that trains nothing", warm, stock + floor)
    show("The fit without Tune, against the fit under stock DDP", ours, stock)
    cold = (search(arm(accelerator), repeats + 1, reuse=False).trial for arm in (searches.ours, searches.one_device))
    show("A trial without `reuse_actors`, against one device", *cold)


def steps(accelerator, repeats):
    for name, hidden, count in (("the MLP", (128,), 150), ("10 million parameters", calls.TEN_MILLION, 6)):
        stock, *ours = medians(
            3 * repeats,
            lambda hidden=hidden, count=count: calls.stock_step(accelerator, hidden, count),
            *(
                lambda strategy=strategy, hidden=hidden, count=count: calls.step(accelerator, strategy, hidden, count)
                for strategy in ("tune_ddp", "tune_ddp_split_batches")
            ),
        )
        for option, seconds in zip(("default options", "`split_batches`"), ours, strict=True):
            show(f"A step of {name} with {option}, against stock DDP", 1000 * seconds, 1000 * stock, "ms")
    times = medians(3 * repeats, lambda: calls.predict(accelerator, job.RANKS), lambda: calls.predict(accelerator, 1))
    show("`predict` of one batch, against one device", *(1000 * seconds for seconds in times), "ms")


def rank_counts(accelerator):
    return [ranks for ranks in (2, 4, 8) if accelerator == "cpu" or ranks <= torch.cuda.device_count()]


def footprint(accelerator, repeats):
    for ranks in rank_counts(accelerator)[1:]:
        for kind in ("tensor", "NumPy"):
            gc.collect()
            copies = memory.dataset_copies(accelerator, ranks, kind)
            show(f"Memory of {ranks} ranks, against their {kind} dataset", copies, 1, "GB")
    ranks, sizes = min(4, rank_counts(accelerator)[-1]), []
    for strategy in ("tune_fsdp", "tune_ddp"):
        gc.collect()
        sizes.append(memory.model_state(accelerator, strategy, ranks))
    for what, pair in zip(("Model state", "All memory"), zip(*sizes, strict=True), strict=True):
        show(f"{what} on each of {ranks} ranks with 50 million parameters, FSDP against DDP", *pair, "GB")


def growth(accelerator, repeats):
    def launch(ranks):
        return calls.fit(accelerator, ranks=ranks, max_steps=1, limit_val_batches=0, enable_checkpointing=False)

    def cold_launch(ranks):
        pool.dismiss()
        return launch(ranks)

    counts = rank_counts(accelerator)
    for name, times in (
        ("Cold", [cold_launch(ranks) for ranks in counts]),
        ("Warm", medians(3 * repeats, *(lambda ranks=ranks: launch(ranks) for ranks in counts))),
    ):
        for ranks, seconds in list(zip(counts, times, strict=True))[1:]:
            show(f"{name} launch of {ranks} ranks, against 2", seconds, times[0])
    arms = ({}, {"hidden": (1280,)}, {"copies": 10})
    base, model, data = medians(2 * repeats, *(lambda arm=arm: calls.fit(accelerator, **arm) for arm in arms))
    show("A fit with 10 times the model", model, base)
    show("A fit with 10 times the data", data, base)
    pool.dismiss()
    many, few = (search(searches.ours(accelerator), count) for count in (120, 12))
    show("A search with 10 times the trials", many.search, few.search)
    show("One trial of that search", many.trial, few.trial)


PARTS = {part.__name__: part for part in (against_ray_train, trials, steps, footprint, growth)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--ray-train-repeats", type=int, default=1, help="of the 12-trial search, some minutes each")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"  # at its default, Ray Train would idle for seconds
    if options.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # as in a trial, which has one CPU for each rank
    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    job.hush()
    print("| Measure | Ours | The other | Ratio |\n|---|---|---|---|")
    for name in options.only:
        PARTS[name](options.accelerator, options.ray_train_repeats if name == "against_ray_train" else options.repeats)
        pool.dismiss()


if __name__ == "__main__":
    main()
