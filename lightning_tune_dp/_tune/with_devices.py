"""`with_devices`, as the driver sees it."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from ray import tune

from lightning_tune_dp._log import log
from lightning_tune_dp._ranks.internals import ray_internals, tune_internals
from lightning_tune_dp._ranks.process import importing
from lightning_tune_dp._tune import capacity, reservation, tune_trial
from lightning_tune_dp._tune.packing import for_tune
from lightning_tune_dp._tune.request import Config, Request
from lightning_tune_dp._tune.trainable import Trainable

_announced: set[tuple[str, str]] = set()


def with_devices(
    trainable: Callable[..., Any],
    devices: int | Literal["auto"] | Callable[[Config], int],
    *,
    accelerator: str = "auto",
    num_nodes: int = 1,
    cpus_per_device: float = 1,
    accelerator_type: str | None = None,
    gpu_fraction: float = 1.0,
    gpu_memory_gb: float | None = None,
    max_devices: int | None = None,
) -> Callable[..., Any]:
    """Return a new trainable whose trials each get `devices` devices, with one rank on each.

    A request that the cluster can never meet ends the search with a `ValueError` as it starts. If `devices` is a
    function, only the trials that ask for too much fail.

    Args:
        trainable: The function of the config that Tune would otherwise be given. It is not modified.
        devices: Devices on each node: a number, or a function of the config. With "auto" the search chooses: several
            trials on a card while that is faster, and more cards for a trial while they stand idle.
        accelerator: "gpu", "cpu", or "auto" for GPUs if the cluster has any.
        num_nodes: The number of nodes that one trial spans.
        cpus_per_device: CPUs reserved for each rank, for its threads and its loader workers.
        accelerator_type: Ray's name for the kind of card to run on, such as "A100".
        gpu_fraction: The share of each of its cards that a trial holds. Its memory is capped at that share.
        gpu_memory_gb: The memory that each rank needs. Trials go to the cards with the most room, and wait if too
            few have this much free.
        max_devices: While devices of its node stand idle and nobody waits for them, a running `fit` borrows them, up
            to this many in all and only if that makes it faster.

    Example::

        import torch.distributed as dist
        from lightning_tune_dp import run_on_ranks, with_devices
        from ray import tune

        def train(config):  # a real one would fit a Trainer that has `strategy=TuneDDPStrategy()`
            return {"ranks": run_on_ranks(dist.get_world_size)}

        trainable = with_devices(train, lambda config: 2 if config["size"] == "large" else 1)
        results = tune.Tuner(trainable, param_space={"size": tune.grid_search(["small", "large"])}).fit()
        ranks = {result.config["size"]: result.metrics["ranks"] for result in results}  # small: 1, large: 2
    """
    if inspect.isclass(trainable) or not callable(trainable):
        raise TypeError(
            f"`with_devices` takes a function of the config, but got {trainable!r}. Write `def train(config): ...` "
            "and pass `with_devices(train, 2)`."
        )
    request = Request(
        devices, accelerator, num_nodes, cpus_per_device, accelerator_type, gpu_fraction, gpu_memory_gb, max_devices
    )
    wrapped = Trainable(trainable, request)

    def run(config: Config, **parameters: Any) -> Any:
        with tune_trial.running(wrapped, config) as function:
            return tune_trial.ending_with(function(config, **parameters))

    def run_and_yield(config: Config, **parameters: Any) -> Any:
        with tune_trial.running(wrapped, config) as function:
            yield from function(config, **parameters)

    result = run_and_yield if inspect.isgeneratorfunction(trainable) else run
    result.__name__ = getattr(getattr(trainable, "func", trainable), "__name__", type(trainable).__name__)
    return tune.with_resources(result, lambda config: _reserve(wrapped, config))  # type: ignore[no-any-return]


def _reserve(trainable: Trainable, config: Config) -> tune.PlacementGroupFactory:
    importing.refuse_to_start_others()
    if (search := tune_internals.calling_search()) is not None:
        tune_internals.mend(search)
    request = trainable.request
    try:
        plan = capacity.plan_for(request, request.devices_for(config))
    except ValueError:
        if not callable(request.devices):
            raise
        # The trial raises it again, and the search goes on.
        return tune.PlacementGroupFactory([dict(reservation.REFUSED)])
    line = plan.headline("max_concurrent_trials", ray_internals.most_concurrent_trials())
    if (trainable.search, line) not in _announced:
        _announced.add((trainable.search, line))
        (log.info if plan.trials_at_once else log.warning)(line)
    resources = tune.PlacementGroupFactory([plan.bundle] * request.num_nodes, strategy="STRICT_SPREAD")
    if request.is_automatic and search is not None:
        for_tune.seat_trials_of(search, resources, request.gpu_memory_gb)
    return resources
