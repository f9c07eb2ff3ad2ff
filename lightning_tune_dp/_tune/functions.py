"""Ranks for code that is not a Lightning Trainer."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from lightning_tune_dp._log import count
from lightning_tune_dp._ranks import call, leader, local_ray
from lightning_tune_dp._ranks.failures import errors
from lightning_tune_dp._ranks.process import environment
from lightning_tune_dp._ranks.process.layout import Layout, first_devices
from lightning_tune_dp._ranks.transport import group, own_modules
from lightning_tune_dp._tune import reporting, trial
from lightning_tune_dp._tune.request import check_count, check_timeout

if TYPE_CHECKING:
    from ray import tune

T = TypeVar("T")
_OF_HUGGING_FACES_SEARCH = (
    "Hugging Face's `hyperparameter_search` cannot prune on several ranks, and its Ray backend cannot run on them. Use "
    "`optimize`, with an objective that calls `run_on_ranks`: see docs/pytorch.md."
)


def run_on_ranks(
    function: Callable[..., T], *args: Any, devices: int | None = None, timeout: timedelta | None = None
) -> T:
    """Call `function(*args)` on every rank, as torchrun would, and return the result of rank 0.

    Each rank finds torchrun's variables set, the process group ready, and its card as the current CUDA device. Rank 0
    is the calling process and gets the arguments themselves; the others get copies. A Trainer with one of our
    strategies, built inside `function`, uses these ranks.

    Args:
        function: What to run.
        args: Its arguments.
        devices: The number of ranks outside a trial: that many GPUs, or CPU ranks where there is no GPU. By default
            all GPUs, or one CPU rank. In a trial the reservation decides.
        timeout: How long a rank waits for another before the call fails. By default 30 minutes.

    Example::

        import torch
        import torch.distributed as dist
        from lightning_tune_dp import run_on_ranks

        def add_up(value):  # runs on every rank
            total = torch.tensor(value + dist.get_rank())
            dist.all_reduce(total)
            return total.item()

        total = run_on_ranks(add_up, 10, devices=2)  # 10 + 11
    """
    if not callable(function):
        raise TypeError(f"`run_on_ranks` takes a function, but got {function!r}. Write `run_on_ranks(train, config)`.")
    if devices is not None:
        check_count("devices", devices)
    check_timeout(timeout)
    run = partial(leader.run, _call_function, timeout=timeout or group.DEFAULT_TIMEOUT)
    contents = {"run": function} | {f"args[{index}]": argument for index, argument in enumerate(args)}
    this_trial = trial.current()
    if this_trial is None:
        layout, hides_cards = _layout_outside_a_trial(devices), False
    else:
        this_trial.used_its_ranks, hides_cards = True, not this_trial.reservation.holds_gpus
        layout = this_trial.layout(gpu=this_trial.can_use_its_gpus(), devices=devices or 1)
    try:
        with environment.changed({environment.MASK: ""} if hides_cards else {}), own_modules.imported_by_each_rank():
            return run(contents, layout)  # type: ignore[no-any-return]
    except Exception as error:
        if layout.world_size > 1 and "in hyperparameter_search" in "".join(traceback.format_exception(error)):
            errors.append(error, _OF_HUGGING_FACES_SEARCH)
        raise


def _layout_outside_a_trial(devices: int | None) -> Layout:
    gpus = torch.cuda.device_count()
    if gpus and devices and devices > gpus:
        raise ValueError(
            f"`run_on_ranks(..., devices={devices})` needs {devices} GPUs, but this process sees {count(gpus, 'GPU')}. "
            f'Pass `devices={gpus}`, or set CUDA_VISIBLE_DEVICES="" for CPU ranks.'
        )
    return local_ray.layout_for(first_devices(devices or gpus or 1, gpu=gpus > 0))


@environment.put_back()
def _call_function(contents: dict[str, Any]) -> Any:
    this_call = call.current()
    assert this_call is not None
    this_call.builds_its_own_model = True
    reporting.announce("run_on_ranks")
    if this_call.device.type == "cpu":  # without it, accelerate takes CPU ranks for separate programs
        os.environ["ACCELERATE_USE_CPU"] = "true"
    _reset_accelerate()
    try:
        result = contents.pop("run")(*contents.values())
        reporting.read_meters()
        return result
    finally:
        _reset_accelerate()


def _reset_accelerate() -> None:
    """Its state is global, and would describe this call's group to the next one. It has no public way to reset."""
    if (state := sys.modules.get("accelerate.state")) is not None:
        for singleton in (state.AcceleratorState, state.PartialState, state.GradientState):
            singleton._reset_state()


def report(metrics: Mapping[str, Any], checkpoint: "tune.Checkpoint | str | os.PathLike[str] | None" = None) -> None:
    """`tune.report` for code inside `run_on_ranks`. Every rank calls it, and Tune gets one result.

    If a scheduler stops the trial, the function ends here on all ranks. The trial's own function can also call `report`
    outside `run_on_ranks`, for example with the mean score of several fits. Outside a Tune trial nothing is reported.

    Args:
        metrics: Those of rank 0 are reported, so reduce them first. Tensors of one element become numbers.
        checkpoint: A `tune.Checkpoint` or a directory. That of rank 0 is stored.

    Example::

        from lightning_tune_dp import report, run_on_ranks, with_devices
        from ray import tune

        def loop():  # runs on every rank
            for epoch in range(1, 5):
                report({"loss": 1 / epoch})

        def train(config):
            run_on_ranks(loop)

        result = tune.Tuner(with_devices(train, 2)).fit()[0]
        print(result.metrics["training_iteration"])  # 4: one result for each epoch, not one for each rank
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f'`report` takes a dict of metrics, but got {metrics!r}. Write `report({{"loss": loss}})`.')
    readings = reporting.read_meters()
    if (this_trial := trial.of_tune()) is not None:
        import ray.train
        from ray import tune  # takes a second, and only rank 0 of a trial needs it

        if not isinstance(checkpoint, ray.train.Checkpoint | None):
            checkpoint = tune.Checkpoint(os.path.abspath(checkpoint))
        plain = {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in metrics.items()}
        this_trial.models_behind_the_score = 0
        tune.report(reporting.result_of(plain, readings), checkpoint=checkpoint)
    reporting.wait_for_rank_0()
