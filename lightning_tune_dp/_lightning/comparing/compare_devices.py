"""`compare_devices`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_tune_dp._lightning.comparing import comparison, recording
from lightning_tune_dp._lightning.comparing.comparison import Comparison
from lightning_tune_dp._ranks import call, local_ray
from lightning_tune_dp._tune import trial
from lightning_tune_dp._tune.request import check_count


def compare_devices(
    trainable: Callable[[Any], Any], config: Any, devices: int = 2, *, max_steps: int = 20
) -> Comparison:
    """Run `trainable(config)` on one device and on several from the same seed, and print where they first differ.

    The run on one device behaves like a plain Trainer, and ignores `micro_batch_size`. Dropout is off in both runs.

    Each run ends with the function's first fit, which is cut short and followed by a validation. It writes no logs and
    no checkpoints. Where there are too few GPUs, both runs use CPU ranks.

    Args:
        trainable: A function of the config, whose Trainer has one of this package's strategies.
        config: The argument of `trainable`. Each run gets a copy.
        devices: The number of devices in the second run.
        max_steps: How many optimizer steps to compare.

    Returns:
        A result whose `same` says whether all losses, weights and logged values agree up to rounding.

    Example::

        import lightning.pytorch as pl
        from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
        from lightning_tune_dp import TuneDDPStrategy, compare_devices
        from torch.utils.data import DataLoader

        def train(config):
            loader = DataLoader(RandomDataset(32, 64), batch_size=config["batch_size"])
            pl.Trainer(max_epochs=1, strategy=TuneDDPStrategy()).fit(BoringModel(), loader)

        comparison = compare_devices(train, {"batch_size": 16})
        assert comparison.same
    """
    if not callable(trainable):
        raise TypeError(
            f"`compare_devices` takes a function of the config, but got {trainable!r}. Write "
            "`compare_devices(train, config)`."
        )
    check_count("devices", devices)
    check_count("max_steps", max_steps)
    if devices == 1:
        raise ValueError("`compare_devices` compares one device with several, but got `devices=1`. Pass 2 or more.")
    if trial.current() is not None or call.current() is not None:
        raise RuntimeError(
            "`compare_devices` chooses the devices by itself. Call it before the search, not in a trial."
        )
    run = partial(recording.record, trainable, config, needed=devices, max_steps=max_steps)
    if not (one := run(1)).values:
        raise ValueError(
            "The function has not fitted, validated or tested with one of this package's strategies, so there is "
            "nothing to compare. Pass `strategy=TuneDDPStrategy(...)` to its Trainer, outside `run_on_ranks`."
        )
    local_ray.start()  # not in a run's folder, which Ray's processes would outlive
    several, advice = run(devices), ("", "")
    if found := comparison.differences(one, several, None):
        nudged = run(1, nudged=True)
        repeatable = comparison.is_repeatable(one, nudged)
        if found := comparison.differences(one, several, nudged) if repeatable else found:
            advice = comparison.explain(found, several, devices, repeatable=repeatable)
    result = Comparison(devices, one.device, len(one.values), found, *advice)
    print(result)
    return result
