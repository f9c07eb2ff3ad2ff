"""`make bench`: every arm in one run and on the same cores, as ratios of medians."""

import argparse
import contextlib
import gc
import io
import itertools
import logging
import os
import statistics
import time
from functools import partial

import numpy as np
import optuna
import ray
import torch

from benchmarks import (
    calls,
    faults,
    job,
    late_imports,
    memory,
    packing,
    searches,
    sleeping,
    state,
    steps,
    sweeps,
    tails,
)
from lightning_tune_dp import optimize
from lightning_tune_dp._ranks import pool
from lightning_tune_dp._ranks.process import cards


def medians(repeats, *arms, warm_up=True):
    """Arms take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [[arm() for arm in arms] for _ in range(repeats + warm_up)]
    return [statistics.median(times) for times in zip(*rounds[warm_up:], strict=True)]


def show(measure, ours, other, unit="s", ratio=None):
    print(f"| {measure} | {ours:.3g} {unit} | {other:.3g} {unit} | {ratio or f'{ours / other:.2f}'} |", flush=True)


def search(trainable, trials, **options):
    time.sleep(2)  # for the last arm's processes to end
    with contextlib.redirect_stdout(io.StringIO()):
        return searches.run(trainable, trials, **options)


def median_of(timings, name):
    return statistics.median(getattr(timing, name) for timing in timings)


def against_ray_train(accelerator, repeats):
    rounds = [[search(arm(accelerator), 12) for arm in (searches.ours, searches.ray_train)] for _ in range(repeats)]
    for name, measure in (("trial", "A trial on reused actors"), ("search", "The whole 12-trial search")):
        ours, theirs = (median_of(arm, name) for arm in zip(*rounds, strict=True))
        each = ", ".join(f"{getattr(other, name) / getattr(own, name):.1f}" for own, other in rounds)
        show(f"{measure}, against Ray Train", ours, theirs, ratio=f"{theirs / ours:.1f} times faster ({each})")
    show("Processes, against Ray Train", *(timing.processes for timing in rounds[0]), unit="")


def trials(accelerator, repeats):
    rounds = []
    for _ in range(repeats):
        warm = search(searches.ours(accelerator), 20).trial
        rounds.append([warm, *medians(10, lambda: calls.stock_fit(accelerator), lambda: calls.fit(accelerator))])
        pool.dismiss()
    warm, stock, ours = map(statistics.median, zip(*rounds, strict=True))
    show("A trial on reused actors, against the fit under stock DDP", warm, stock)
    show("The fit without Tune, against the same", ours, stock)


def studies(accelerator, repeats):
    arms = (lambda: searches.study(accelerator, 20), lambda: search(searches.ours(accelerator), 20).trial)
    show("A trial of `optimize`, against one under Tune", *medians(repeats, *arms, warm_up=False))
    ours = sleeping.study(optimize, n_jobs=4, accelerator="cpu")
    theirs = sleeping.study(optuna.Study.optimize)
    show(
        "Sleeping trials in 4 slots, against `study.optimize`", ours, theirs, ratio=f"{theirs / ours:.2f} times faster"
    )


def sweep(accelerator, repeats):
    arms = (lambda: sweeps.warm_trial(accelerator, 20), lambda: sweeps.trial_of_optimize(accelerator, 20))
    show("A warm trial of `sweep`, against one of `optimize`", *medians(repeats, *arms, warm_up=False))


def against_a_loop(accelerator, repeats):
    arms = (lambda: sweeps.whole_command(accelerator, 12), lambda: sweeps.shell_loop(accelerator, 12))
    ray.shutdown()  # the command starts its own, and that counts
    ours, theirs = medians(repeats, *arms, warm_up=False)
    start_ray()
    show("12 short trials of `sweep`, against a shell loop", ours, theirs, ratio=f"{theirs / ours:.2f} times faster")


def cold(accelerator, repeats):
    for form, arms in {
        "": (searches.ours, searches.one_device),
        " and with its imports inside": (late_imports.ours, late_imports.one_device),
    }.items():
        rounds = [[search(arm(accelerator), 4, reuse=False) for arm in arms] for _ in range(repeats)]
        times = (median_of(arm, "trial") for arm in zip(*rounds, strict=True))
        show(f"A trial without `reuse_actors`{form}, against one device", *times)


def step(accelerator, repeats):
    in_turns("A step", accelerator, repeats, {"the MLP": ((128,), 10)}, turns=30)
    in_turns("A step", accelerator, repeats, {"10 million parameters": (job.TEN_MILLION, 5)}, turns=60, fits=1)


def other_losses(accelerator, repeats):
    in_turns("A step", accelerator, repeats, {"two towers": ((512, 512), 10)}, model="two towers", turns=30, fits=2)
    in_turns("A step", accelerator, repeats, {"GPT-2": ((64, 64), 5)}, model="GPT-2", turns=60, fits=1)


def validation(accelerator, repeats):
    in_turns("A validation", accelerator, repeats, {"the MLP": ((128,), 1)}, turns=8, validates=True)


def auto(accelerator, repeats):
    models = {"10 million parameters": (job.TEN_MILLION, 1)}
    in_turns("A step", accelerator, repeats, models, {'"auto"': {"micro_batch_size": "auto"}}, turns=64, fits=1)


def pieces(accelerator, repeats):
    models = {"10 million parameters": (job.TEN_MILLION, 1)}
    in_turns(
        "A step",
        accelerator,
        repeats,
        models,
        {"4 pieces": {"micro_batch_size": job.BATCH}},
        passes=4,
        turns=32,
        fits=1,
    )
    peaks = (memory.peak_activations(accelerator, count) for count in (8, 1))
    show("Peak activation memory with 8 pieces, against 1", *peaks, "GB")


def in_turns(what, accelerator, repeats, models, rivals=None, passes=1, model=None, fits=8, **options):
    """A fit's ratio is that of all its steps together, rehearsals included."""
    rivals = (rivals or {"default options": {}}) | {"stock DDP (the control)": None}
    timed, chance = {name: [] for name in models}, np.random.default_rng(0)
    for _ in range(repeats):  # new processes each time, or the luck of one would pass for its strategy's
        arms = [steps.Arm.remote(accelerator, steps.Setting(ours, passes, model)) for ours in (None, *rivals.values())]
        for name, (hidden, stretch) in models.items():
            time_a_fit = partial(steps.seconds_for_a_step, arms, hidden, chance, steps_in_a_turn=stretch)
            time_a_fit(**options | {"turns": 1})  # for what a process imports at its first step
            timed[name] += [time_a_fit(**options) for _ in range(fits)]
        for arm in arms:
            ray.kill(arm)
    for name, times in timed.items():
        stock, *others = 1000 * np.moveaxis(times, -1, 0)
        for rival, own in zip(rivals, others, strict=True):
            ratios = own.sum(1) / stock.sum(1)
            ratio = (
                f"{np.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}; a turn {np.median(own / stock):.3f})"
            )
            show(f"{what} of {name} with {rival}, against stock DDP", own.mean(), stock.mean(), "ms", ratio)


def predict(accelerator, repeats):
    times = medians(3 * repeats, lambda: calls.predict(accelerator, job.RANKS), lambda: calls.predict(accelerator, 1))
    show("`predict` of one batch, against one device", *(1000 * seconds for seconds in times), "ms")


def kept_state(accelerator, repeats):
    arms, (small, large) = (None, *state.OURS), state.SCALES
    for case in state.CASES:
        fits = {
            (arm, scale): partial(state.cpu_seconds, accelerator, case, scale, arm)
            for scale in state.SCALES
            for arm in arms
        }
        for arm in arms:  # the small fits are enough to warm up
            fits[arm, small]()
        seconds = dict(zip(fits, medians(repeats, *fits.values(), warm_up=False), strict=True))
        for arm in state.OURS:
            for scale in state.SCALES:
                measure = f"CPU time with {case} at size {scale}, on {arm}, against stock Lightning"
                show(measure, seconds[arm, scale], seconds[None, scale])
            growths = (seconds[each, large] / seconds[each, small] for each in (arm, None))
            show(f"Its growth from size {small} to {large}, against stock Lightning's", *growths, "times")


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


def peaks(accelerator, repeats):
    show("A rank's peak in loading a checkpoint, against its size", *memory.loading_a_checkpoint(accelerator), "GB")
    gc.collect()
    show("Rank 0's peak in `predict`, against what that returns", memory.predicting_a_gigabyte(accelerator), 1, "GB")


def scaling(accelerator, repeats):
    def launch(ranks):
        return calls.fit(accelerator, ranks=ranks, max_steps=1, limit_val_batches=0, enable_checkpointing=False)

    def cold_launch(ranks):
        pool.dismiss()
        return launch(ranks)

    counts = rank_counts(accelerator)
    for name, times in (
        ("Cold", medians(repeats, *(lambda ranks=ranks: cold_launch(ranks) for ranks in counts), warm_up=False)),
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


def long_trial(accelerator, repeats):
    for length in (20, 4):
        fixed, grown = (tails.one_long_trial(accelerator, most, length) for most in (None, tails.DEVICES))
        measure = f"One long trial among three short ones, {length} steps in an epoch, against no `max_devices`"
        show(measure, grown.seconds, fixed.seconds, ratio=f"{fixed.seconds / grown.seconds:.2f} times faster")
        show("Training stands still in its longest change, against the target", grown.longest_standstill, 1)


def new_rank(accelerator, repeats):
    cold, warm = (packing.seconds_to_a_new_rank(accelerator, with_a_spare=each) for each in (False, True))
    show("From an idle device to a rank that trains on it, with a spare against without", warm, cold)


def sharing(accelerator, repeats):
    fixed, packed = (packing.light(accelerator, devices) for devices in (1, "auto"))
    ratio = f"{fixed / packed:.2f} times faster"
    show("12 trials that hardly use their device, against `devices=1`", packed, fixed, ratio=ratio)
    fixed, packed = (packing.hindering(accelerator, devices) for devices in (1, "auto"))
    show("12 trials that slow each other down, against `devices=1`", packed, fixed)


def unequal_memory(accelerator, repeats):
    if accelerator == "gpu":
        complete = packing.complete_of_unequal_sizes(min(card.total_gb for card in cards.survey()))
        show("Complete trials whose memory differs tenfold, against all", complete, packing.TRIALS, unit="")


def policy(accelerator, repeats):
    for mix, seed in itertools.product(packing.MIXES, range(repeats)):
        ours, bound, (fixed, trials) = packing.simulated(mix, seed)
        show(f"The policy on the {mix} mix, seed {seed}, against the bound", ours, bound)
        show(f"The same, against the best fixed setting, {trials} on a card", ours, fixed)
        show("With the longest trials first, against the bound", packing.simulated_with_foresight(mix, seed), bound)


def asha(accelerator, repeats):
    fixed, grown = (tails.asha(accelerator, most) for most in (None, tails.DEVICES))
    resized = tails.asha(accelerator, None, resizing=True)
    saved = fixed.device_time - grown.device_time
    for name, idle in (("without a trial", fixed.empty), ("outside steps", fixed.outside_steps)):
        ratio = f"{saved / idle:.0%} won back"
        show(f"Device time saved under ASHA, against the fixed search's time {name}", saved, idle, ratio=ratio)
    for name, other in (("no `max_devices`", fixed), ("`ResourceChangingScheduler`", resized)):
        ratio = f"{other.seconds / grown.seconds:.2f} times faster ({grown.epochs} and {other.epochs} epochs)"
        show(f"That search, against {name}", grown.seconds, other.seconds, ratio=ratio)
    show("Training stands still in its longest change, against the target", grown.longest_standstill, 1)


def wide_model(accelerator, repeats):
    fixed, grown = (tails.wide(accelerator, most) for most in (None, 2))
    show(f"A wide model, on {grown.sizes} ranks, against no `max_devices`", grown.seconds, fixed.seconds)
    show("Training stands still in its longest change, against the target", grown.longest_standstill, 1)


def no_gain(accelerator, repeats):
    fixed, grown = (tails.same_on_any_slice(accelerator, most) for most in (None, tails.DEVICES))
    show(f"A step that cannot gain, on {grown.sizes} ranks, against no `max_devices`", grown.seconds, fixed.seconds)


def tiny_model(accelerator, repeats):
    fixed = tails.tiny(accelerator, None)
    for most in (2, tails.DEVICES):
        grown = tails.tiny(accelerator, most)
        show(
            f"A model too small to gain, on {grown.sizes} ranks, against no `max_devices`", grown.seconds, fixed.seconds
        )


def failures(accelerator, repeats):
    for name, fault in faults.FAULTS.items():
        slowest = max(faults.seconds_to_the_error(accelerator, fault))
        show(f"The longest wait for the error when rank 1 {name}, against the target", slowest, 3)


PARTS = {
    part.__name__: part
    for part in (
        against_ray_train,
        trials,
        studies,
        sweep,
        against_a_loop,
        cold,
        step,
        other_losses,
        validation,
        auto,
        pieces,
        predict,
        kept_state,
        footprint,
        peaks,
        scaling,
        long_trial,
        new_rank,
        sharing,
        unequal_memory,
        policy,
        asha,
        wide_model,
        no_gain,
        tiny_model,
        failures,
    )
}


def start_ray():
    ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--keep", help="a folder in which to leave the searches with `max_devices`, for `timeline`")
    options = parser.parse_args()
    tails.keep_in = options.keep
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"  # at its default, Ray Train would idle for seconds
    if options.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # as in a trial, which has one CPU for each rank
    start_ray()
    job.hush()
    print("| Measure | Ours | The other | Ratio |\n|---|---|---|---|")
    for name in options.only:
        PARTS[name](options.accelerator, options.repeats)
        pool.dismiss()


if __name__ == "__main__":
    main()
